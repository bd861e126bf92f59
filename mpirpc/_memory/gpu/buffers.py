"""Bytes on a GPU and pinned bytes on the host, with errors that say what was short."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence

import torch

from mpirpc._memory.gpu.streams import Mark, mark
from mpirpc._memory.views import Loan, bytes_of, host_tensor, is_out_of_memory

SLOT_BYTES = 2 << 20
_SLOTS = 32


class Shortage(MemoryError):
    """Its text reads well after "has"."""


@contextlib.contextmanager
def room_on(device: torch.device, size: int | None = None) -> Iterator[None]:
    """For a block that allocates on the device, which may first need room for a context."""
    try:
        yield
    except RuntimeError as error:
        if not _is_shortage(error):
            raise
        what = "a context and its streams" if size is None else f"{size:,} bytes"
        raise Shortage(f"no room for {what} on {device}") from error


def pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that the device can copy to and from while the host goes on."""
    try:
        with torch.accelerator.device_index(device.index), torch.inference_mode(False):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError as error:
        if not _is_shortage(error):
            raise
        size = math.prod(shape) * dtype.itemsize
        raise Shortage(f"no room for {size:,} bytes of pinned memory for {device}") from error


def _is_shortage(error: RuntimeError) -> bool:
    # Only torch's own allocator has a class of error. The driver's come as text.
    return is_out_of_memory(error) or "out of memory" in str(error)


def new_bytes(size: int, device: torch.device) -> torch.Tensor:
    with room_on(device, size):
        return torch.empty(size, dtype=torch.uint8, device=device)


def bytes_on(storage: torch.UntypedStorage, start: int, size: int) -> torch.Tensor:
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, start, (size,), (1,))


def download(into: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`into.copy_(tensor)`, also if the GPU has no room to make the tensor contiguous."""
    try:
        with room_on(tensor.device, tensor.nbytes):
            return into.copy_(tensor)
    except Shortage:
        if type(tensor) is not torch.Tensor:
            raise
    shape, strides, itemsize = tensor.shape, tensor.stride(), tensor.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    start = int(tensor.storage_offset()) * itemsize
    spanned = host_tensor((span * itemsize,), torch.uint8)
    spanned.copy_(bytes_on(tensor.untyped_storage(), start, span * itemsize))
    values = spanned.view(tensor.dtype).as_strided(shape, strides)
    into.copy_(values.conj() if tensor.is_conj() else values)
    return into.neg_() if tensor.is_neg() else into


class GpuLoan(Loan):
    """Bytes on a GPU, which may be touched once `ready` has passed. Its view is only addresses."""

    __slots__ = ("_is_copy", "ready", "tensor")

    def __init__(self, tensor: torch.Tensor, ready: Mark, is_copy: bool = False) -> None:
        super().__init__(bytes_of(tensor), [tensor.untyped_storage()])
        self.tensor, self.ready, self._is_copy = tensor, ready, is_copy

    @classmethod
    def of(cls, tensor: torch.Tensor) -> GpuLoan:
        """The bytes of a contiguous tensor, after the work on this thread's current stream."""
        start = int(tensor.storage_offset()) * tensor.itemsize
        return cls(bytes_on(tensor.untyped_storage(), start, tensor.nbytes), mark(tensor.device))

    def seal(self) -> None:
        """The host cannot tell later whether the content has changed, so assume it."""
        self._is_intact &= self._is_copy


class Ring:
    """The pinned slots through which large buffers pass. `_lock` guards their number."""

    def __init__(self) -> None:
        self._free: list[torch.Tensor] = []
        self._count = 0
        self._lock = threading.RLock()

    def fill(self, device: torch.device) -> None:
        """Call this before each message, while a Shortage can still fail just that one."""
        with self._lock:
            while self._count < _SLOTS:
                self._free.append(pinned((SLOT_BYTES,), torch.uint8, device))
                self._count += 1

    def take(self) -> torch.Tensor | None:
        try:
            return self._free.pop()
        except IndexError:
            return None

    def give_back(self, slot: torch.Tensor) -> None:
        self._free.append(slot)

    def write_off(self, slots: int) -> None:
        """MPI may touch these for ever, as after a lost rank. `fill` replaces them."""
        with self._lock:
            self._count -= slots


ring = Ring()
