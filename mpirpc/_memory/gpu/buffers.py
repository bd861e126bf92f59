"""Allocates bytes on a GPU and pinned bytes on the host, with errors that say what ran out.

It also has the loan of a GPU's memory, and the ring: the pinned slots through which large buffers
pass on their way to and from MPI. Only the ring has a lock.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence

import torch

from mpirpc._memory.gpu.streams import Mark, end_detour, mark
from mpirpc._memory.views import Loan, bytes_of, host_tensor, is_out_of_memory, span_of

SLOT_BYTES = 2 << 20
_SLOTS = 32
_SLAB_BYTES = 256 << 20  # the most in one slab of `pinned_together`, unless one tensor needs more
_ALIGNMENT = 256


class Shortage(MemoryError):
    """A GPU, or pinned memory, has no room. The text reads well after "rank 3 has"."""


@contextlib.contextmanager
def room_on(device: torch.device, size: int | None = None) -> Iterator[None]:
    """Turn a lack of memory in the block into a Shortage.

    `size` is what the block allocates on the device, or None if it only opens a context there.
    """
    try:
        yield
    except RuntimeError as error:
        if not _is_shortage(error):
            raise
        what = "a context and its streams" if size is None else f"{size:,} bytes"
        raise Shortage(f"no room for {what} on {device}") from error


def pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return new host memory that the device can copy to and from without blocking the host."""
    try:
        with torch.accelerator.device_index(device.index), torch.inference_mode(False):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError as error:
        if not _is_shortage(error):
            raise
        size = math.prod(shape) * dtype.itemsize
        raise Shortage(f"no room for {size:,} bytes of pinned memory for {device}") from error


def pinned_together(
    kinds: Sequence[tuple[Sequence[int], torch.dtype]], device: torch.device
) -> list[torch.Tensor]:
    """Return a pinned tensor for each shape and dtype.

    torch rounds each pinned allocation up to a power of two, so a state could take nearly twice its
    size. These tensors are cut from slabs whose sizes are powers of two, the largest tensor first.
    """
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
    left = sum(size + -size % _ALIGNMENT for size in sizes)
    rests: list[tuple[torch.UntypedStorage, int]] = []  # slabs with room, and where it begins
    made = {}
    with torch.inference_mode(False):
        for at in sorted(range(len(kinds)), key=sizes.__getitem__, reverse=True):
            (shape, dtype), size = kinds[at], sizes[at]
            padded = size + -size % _ALIGNMENT
            rest = next((it for it in rests if it[1] + size <= it[0].nbytes()), None)
            if rest is None:
                fills = min(1 << max(left.bit_length() - 1, 0), _SLAB_BYTES)
                whole = size if left == padded else max(1 << (size - 1).bit_length(), fills)
                slab, start = pinned((whole,), torch.uint8, device).untyped_storage(), 0
            else:
                rests.remove(rest)
                slab, start = rest
            if start + padded < slab.nbytes():
                rests.append((slab, start + padded))
            made[at] = bytes_on(slab, start, size).view(dtype).view(tuple(shape))
            left -= padded
    return [made[at] for at in range(len(kinds))]


def _is_shortage(error: RuntimeError) -> bool:
    # Only torch's own allocator has a class for this error. The driver's differ only in their text.
    return is_out_of_memory(error) or "out of memory" in str(error)


def new_bytes(size: int, device: torch.device) -> torch.Tensor:
    with room_on(device, size):
        return torch.empty(size, dtype=torch.uint8, device=device)


def bytes_on(storage: torch.UntypedStorage, start: int, size: int) -> torch.Tensor:
    """Return part of a storage as a tensor of bytes, with no copy."""
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, start, (size,), (1,))


def download(into: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Do `into.copy_(tensor)` from a GPU to the host, even if the GPU is full.

    To copy a strided tensor, torch first makes it contiguous on the GPU. If there is no room for
    that, this copies all the bytes that the tensor spans, and picks out its elements on the host.
    """
    try:
        with room_on(tensor.device, tensor.nbytes):
            return into.copy_(tensor)
    except Shortage:
        if type(tensor) is not torch.Tensor:
            raise
    shape, strides, itemsize = tensor.shape, tensor.stride(), tensor.itemsize
    span = span_of(shape, strides)
    start = int(tensor.storage_offset()) * itemsize
    spanned = host_tensor((span * itemsize,), torch.uint8)
    spanned.copy_(bytes_on(tensor.untyped_storage(), start, span * itemsize))
    values = spanned.view(tensor.dtype).as_strided(shape, strides)
    into.copy_(values.conj() if tensor.is_conj() else values)
    return into.neg_() if tensor.is_neg() else into


class GpuLoan(Loan):
    """Bytes on a GPU, which may be touched only once the mark `ready` has passed.

    The view holds the GPU's addresses, so the host must never read it.
    """

    __slots__ = ("ready", "tensor")

    def __init__(self, tensor: torch.Tensor, ready: Mark) -> None:
        super().__init__(bytes_of(tensor), [tensor.untyped_storage()])
        self.tensor, self.ready = tensor, ready

    @classmethod
    def of(cls, tensor: torch.Tensor) -> GpuLoan:
        """Lend the bytes of a contiguous tensor, after the work now in this thread's stream."""
        end_detour()  # which cannot see what is done with a loan
        start = int(tensor.storage_offset()) * tensor.itemsize
        return cls(bytes_on(tensor.untyped_storage(), start, tensor.nbytes), mark(tensor.device))

    def seal(self) -> None:
        """Do nothing. Only RPC seals its loans, and on a GPU it lends only copies of its own."""


class Ring:
    """The pinned slots through which large buffers pass. All flows of the process share them.

    `_lock` guards `_count`, the number of slots that are free or in use. Taking and giving back a
    slot are single operations on a list, and need no lock.
    """

    def __init__(self) -> None:
        self._free: list[torch.Tensor] = []
        self._count = 0
        self._lock = threading.RLock()

    def fill(self, device: torch.device) -> None:
        """Allocate any missing slots.

        Call this before each message, while a Shortage can still fail just that message.
        """
        with self._lock:
            while self._count < _SLOTS:
                self._free.append(pinned((SLOT_BYTES,), torch.uint8, device))
                self._count += 1

    def take(self) -> torch.Tensor | None:
        """Return a free slot, or None if all are in use."""
        try:
            return self._free.pop()
        except IndexError:
            return None

    def give_back(self, slot: torch.Tensor) -> None:
        self._free.append(slot)

    def write_off(self, slots: int) -> None:
        """Forget slots that MPI may touch for ever, as after a lost rank. `fill` replaces them."""
        with self._lock:
            self._count -= slots


ring = Ring()
