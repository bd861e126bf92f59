"""Packs a message's tensors that are on a GPU at either end into buffers, and unpacks them.

Tensors are grouped into blocks as on the CPU (`dense.py`), so tied views stay tied. Small blocks
are then joined into one buffer, since each copy to or from a GPU has a high fixed cost.

The sender reads the tensors on its current stream: after the work that it has queued, and before
any that it queues later. The host does not wait for that; the message does, in
`_calls/gpu_queue.py`. On arrival the tensors are complete, so any stream may read them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mpirpc._memory.gpu import notes, streams
from mpirpc._memory.gpu.buffers import GpuLoan, Shortage, bytes_on, new_bytes, pinned, room_on
from mpirpc._memory.views import DTYPES, Loan, bytes_of, host_tensor
from mpirpc._mpi.transfer import staged
from mpirpc._protocol.wire import Buffer, GpuLayout, TensorRecord
from mpirpc.rpc._serialization import dense
from mpirpc.rpc._serialization.encoder import GpuTensor

_SMALL_BYTES = 256 << 10  # blocks up to this size are joined, to go as one copy
_JOINED_BYTES = 16 << 20  # the most in one joined buffer, which the receiver briefly holds twice


class GpuPayload:
    """The GPU tensors of one message.

    Call `start_inline` to send them inside the message, or `start_beside` to send them as a flow.
    After that, the payload may be sent to any number of workers.
    """

    def __init__(self, tensors: Sequence[GpuTensor]) -> None:
        self.ends: list[staged.Ends] = []  # each buffer's device here and on the receiver
        self.inline: list[memoryview] = []  # the buffers' bytes, valid once `is_ready` is True
        self.loans: list[Loan] = []
        self._buffers: list[Buffer] = []
        # The blocks of each buffer, until they are copied.
        self._contents: list[list[torch.Tensor]] = []
        self._marks: list[streams.Mark] = []  # the ends of the copies that may still be running
        self._hosts: list[torch.Tensor] = []  # keeps the memory of `inline` alive
        groups = defaultdict(list)
        for at, (tensor, target) in enumerate(tensors):
            groups[tensor.device, target or "cpu"].append(at)
        records: dict[int, TensorRecord] = {}
        first = 0
        for (source, target), members in groups.items():
            described, blocks = _blocks_of([tensors[at][0] for at in members], source)
            for at, (block, *rest) in zip(members, described, strict=True):
                records[at] = (first + block, *rest)  # type: ignore[assignment]
            sizes = [*map(torch.Tensor.numel, blocks)]
            for run in _runs(sizes):
                self._buffers.append((target, [first + n for n in run], [sizes[n] for n in run]))
                self._contents.append([blocks[number] for number in run])
                self.ends.append((str(source), target))
            first += len(blocks)
        self._records = [records[at] for at in range(len(tensors))]
        self.size = sum(sum(sizes) for _, _, sizes in self._buffers)

    def describe(self) -> GpuLayout:
        """Return the description of these tensors for the envelope."""
        # A size above 0 tells the receiver that the buffers are beside the message, even empty
        # ones.
        return max(self.size, 1) if self.loans else 0, self._buffers, self._records

    def joined(self) -> Iterator[torch.Tensor]:
        """Yield each buffer as a tensor of bytes, on its own device. This is not for sending."""
        for blocks in self._contents:
            yield _joined(blocks, must_copy=False)

    def start_inline(self) -> None:
        """Start copying the buffers to host memory, from which they are joined to the body."""
        contents, self._contents = self._contents, []
        for blocks in contents:
            joined = _joined(blocks, must_copy=blocks[0].is_cpu)
            if not joined.is_cpu:
                device = joined.device
                joined = pinned(joined.shape, torch.uint8, device).copy_(joined, non_blocking=True)
                self._marks.append(streams.mark(device))
            self._hosts.append(joined)
            self.inline.append(bytes_of(joined))

    def is_ready(self) -> bool:
        while self._marks and self._marks[-1].has_passed():
            self._marks.pop()
        return not self._marks

    def start_beside(self, copy: bool) -> bool:
        """Fill `loans`. Return True if any is the program's own memory, which `copy` forbids.

        A tensor on a GPU is copied even without `copy`. The copy costs little there, and later work
        on the stream could change the original during the send. If the GPU has no room for the
        copy, it goes to pinned memory.
        """
        contents, self._contents, is_borrowed = self._contents, [], False
        for at, blocks in enumerate(contents):
            device = blocks[0].device
            if blocks[0].is_cpu:
                joined = _joined(blocks, must_copy=copy)
                is_borrowed |= joined is blocks[0]
                self.loans.append(Loan.of(joined))
                continue
            staged.prepare(device)
            try:
                joined = _joined(blocks, must_copy=True)
            except Shortage:
                joined = _joined_on_host(blocks)
                self.ends[at] = "cpu", self.ends[at][1]
            self._marks.append(mark := streams.mark(device))
            self.loans.append(Loan.of(joined) if joined.is_cpu else GpuLoan(joined, mark))
        return is_borrowed


def _blocks_of(
    tensors: list[torch.Tensor], device: torch.device
) -> tuple[list[TensorRecord], list[torch.Tensor]]:
    """Return the records of tensors on one device, and their blocks as tensors of bytes.

    This can use `dense.describe` for a GPU too, because that only compares addresses, and never
    reads the memory.
    """
    if device.type != "cpu":
        # They may belong to another stream, which must not reuse their memory while we read it.
        streams.claim(tensors)
    views: list[memoryview] = []
    with room_on(device, sum(tensor.nbytes for tensor in tensors)):
        records = dense.describe(tensors, views)
        blocks: dict[int, torch.Tensor] = {}
        for tensor, (number, _, _, _, offset) in zip(tensors, records, strict=True):
            if number in blocks:
                continue
            storage, size = tensor.untyped_storage(), len(views[number])
            start = (int(tensor.storage_offset()) - offset) * tensor.itemsize if size else 0
            # A block reaches past one storage if two storages overlap, as DLPack allows.
            if start < 0 or start + size > storage.nbytes():
                return _blocks_of([each.clone() for each in tensors], device)
            blocks[number] = bytes_on(storage, start, size)
    return records, [blocks[number] for number in range(len(views))]


def _runs(sizes: list[int]) -> Iterator[list[int]]:
    """Yield, for each buffer, the numbers of the blocks that go into it."""
    small: list[int] = []
    total = 0
    for number, size in enumerate(sizes):
        if size > _SMALL_BYTES:
            yield [number]
            continue
        if total + size > _JOINED_BYTES:
            yield small
            small, total = [], 0
        small.append(number)
        total += size
    if small:
        yield small


def _joined(blocks: list[torch.Tensor], must_copy: bool) -> torch.Tensor:
    if len(blocks) == 1 and not must_copy:
        return blocks[0]
    with room_on(blocks[0].device, sum(map(torch.Tensor.numel, blocks))):
        return blocks[0].clone() if len(blocks) == 1 else torch.cat(blocks)


def _joined_on_host(blocks: list[torch.Tensor]) -> torch.Tensor:
    """Start to copy a GPU's blocks into one pinned buffer. This needs no memory on the GPU."""
    sizes = [*map(torch.Tensor.numel, blocks)]
    joined = pinned((sum(sizes),), torch.uint8, blocks[0].device)
    for part, block in zip(joined.split(sizes), blocks, strict=True):
        part.copy_(block, non_blocking=True)
    return joined


def unpack(
    layout: GpuLayout, body: memoryview, storages: list[torch.UntypedStorage]
) -> tuple[list[torch.Tensor], list[torch.Tensor], int]:
    """Rebuild a message's GPU tensors from the end of its body, or the end of `storages`.

    The storages that it uses are removed from the list. Return the tensors, those of their blocks
    that are on a GPU, and the offset at which the rest of the body ends.
    """
    is_beside, buffers, records = layout
    blocks: dict[int, torch.Tensor] = {}
    end, marks, kept = len(body), [], []
    for target, numbers, sizes in reversed(buffers):
        device, size = torch.device(target), sum(sizes)
        if is_beside:
            joined = bytes_on(storages.pop(), 0, size)
        else:
            is_for_host = target == "cpu"
            joined = (
                host_tensor((size,), torch.uint8)
                if is_for_host
                else pinned((size,), torch.uint8, device)
            )
            bytes_of(joined)[:] = body[end - size : end]
            end -= size
        if target == "cpu" or (is_beside and len(sizes) == 1):
            parts = _split(joined, sizes)
        else:
            with streams.on(stream := streams.own_stream(device, "unpack")):
                if joined.is_cpu:
                    joined = new_bytes(size, device).copy_(joined, non_blocking=True)
                parts = _split(joined, sizes)
            marks.append(streams.Mark(stream))
            kept.append(joined)  # until the copies out of it have ended
        blocks.update(zip(numbers, parts, strict=True))
    for mark in marks:
        mark.hold_host()
    on_gpu = [block for block in blocks.values() if not block.is_cpu]
    streams.claim(on_gpu)
    tensors = [_tensor_on(blocks[record[0]], record) for record in records]
    notes.note_arrival(tensors)
    return tensors, on_gpu, end


def _split(joined: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    """Copy each block out of a buffer, so that keeping or saving one does not keep them all."""
    if len(sizes) == 1:
        return [joined]
    with room_on(joined.device, joined.numel()):
        parts = [joined.new_empty(size) for size in sizes]
    if filled := [part for part in parts if part.numel()]:
        torch.split_with_sizes_copy(joined, [*filter(None, sizes)], out=filled)
    return parts


def _tensor_on(block: torch.Tensor, record: TensorRecord) -> torch.Tensor:
    _, name, shape, strides, offset = record
    tensor: Any = block.new_empty(0, dtype=DTYPES[name])
    return tensor.set_(block.untyped_storage(), offset, shape, strides)
