"""Lays an encoded value out in one segment of memory, and reads it from there. `put` uses this.

    | large block | large block | ... | buffer from a GPU | ... | body |

These are the parts that a message would carry. To read the value, `FlatValue.message` makes up that
message from a private view of the segment, so large tensors and arrays lie in the view itself.

A `FlatValue` does not change once it is made, so there is no lock.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mpirpc._memory.gpu.buffers import room_on
from mpirpc._memory.segments import Segment
from mpirpc._memory.views import Loan, bytes_of
from mpirpc._protocol import wire
from mpirpc._protocol.wire import DeviceMap, Envelope, Message
from mpirpc.rpc._serialization.gpu_payload import GpuPayload
from mpirpc.rpc._serialization.parts import Encoded, Parts

_ALIGNMENT = 64  # as torch aligns its own memory
_STAGED_BYTES = 64 << 20  # the most that is on its way from a GPU to the segment


class Layout(NamedTuple):
    size: int
    spans: Sequence[tuple[int, int]]  # the start and the size of each part
    envelope: Envelope
    devices: Sequence[str]  # for each buffer from a GPU, the device that it was on


class FlatValue:
    def __init__(self, segment: Segment, layout: Layout, rrefs: Sequence[Any]) -> None:
        self.segment, self.layout = segment, layout
        self.rrefs = rrefs  # those in the value

    def message(self, source: int, device_map: DeviceMap) -> Message:
        """Return a message for `codec.decode`. Tensors from unmapped GPUs are to be on the CPU."""
        view, (_, spans, envelope, devices) = self.segment.view(), self.layout
        message = object.__new__(Message)
        message.kind, message.source, message.rrefs = wire.RESULT, source, self.rrefs
        message.body = view[spans[-1][0] :]
        blocks = [_tensor_on(view, *span) for span in spans[:-1]]
        if envelope.gpu_layout is not None:
            size, buffers, records = envelope.gpu_layout
            targets = [device_map.get(device, "cpu") for device in devices]
            for at, target in enumerate(targets, len(blocks) - len(targets)):
                with room_on(torch.device(target), blocks[at].numel()):
                    blocks[at] = blocks[at].to(target)
            buffers = [(target, *it[1:]) for target, it in zip(targets, buffers, strict=True)]
            envelope = envelope._replace(gpu_layout=(size, buffers, records))
        message.envelope, message.buffers = envelope, [it.untyped_storage() for it in blocks]
        return message


def _tensor_on(view: memoryview, start: int, size: int) -> torch.Tensor:
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(view, dtype=torch.uint8, count=size, offset=start)


def flatten(encoded: Encoded) -> FlatValue:
    """Copy a value that `Codec.encode` has encoded. Raise MemoryError if it does not fit."""
    body, parts = encoded[0], encoded[1] or Parts([], ())
    on_gpu = GpuPayload(parts.gpu_tensors)
    _, buffers, records = on_gpu.describe()
    sizes = [*(len(it.view) for it in parts.loans), *(sum(it[2]) for it in buffers), len(body)]
    spans, end = [], 0
    for size in sizes:
        spans.append((start := end + -end % _ALIGNMENT, size))
        end = start + size
    segment, starts = Segment(end), (start for start, _ in spans)
    for loan in parts.loans:
        _write_loan(segment, next(starts), loan)
    for buffer in on_gpu.joined():
        start = next(starts)
        for at in range(0, buffer.numel(), _STAGED_BYTES):
            staged = buffer[at : at + _STAGED_BYTES].cpu()
            segment.write(start + at, bytes_of(staged))
    segment.write(next(starts), memoryview(body))
    gpu_layout = (max(on_gpu.size, 1), buffers, records) if buffers else None
    envelope = Envelope(tensors=parts.tensors, blocks=parts.blocks, gpu_layout=gpu_layout)
    layout = Layout(end, spans, envelope, [device for device, _ in on_gpu.ends])
    return FlatValue(segment, layout, parts.rrefs)


def _write_loan(segment: Segment, start: int, loan: Loan) -> None:
    if loan.is_intact():
        segment.write(start, loan.view)
    if not loan.is_intact():
        raise ValueError("a tensor was resized while it was being copied")
