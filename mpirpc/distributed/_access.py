"""Gives MPI the memory of an operation's tensors, through a copy where it cannot use their own.

MPI needs contiguous bytes, and usually on the host. A tensor that is strided, on a GPU, or a
subclass is copied to such memory before the operation, and results are copied back by `finish`.

There is no lock: a `TensorAccess` serves one operation, and one thread at a time.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from mpirpc._memory.gpu import buffers, streams
from mpirpc._memory.gpu.buffers import GpuLoan, Shortage
from mpirpc._memory.pool import StoragePool
from mpirpc._memory.views import Loan, bytes_of, host_tensor, is_freed, resized
from mpirpc._mpi.transfer.failures import Refusal, is_interruption
from mpirpc._mpi.transfer.routes import gives_pointers
from mpirpc.errors import LimitError

_PLAIN = (torch.Tensor, torch.nn.Parameter)  # a subclass may be a wrapper with no memory
_NO_STREAM = contextlib.nullcontext()
# The most pinned memory for one operation. torch rounds each allocation up to a power of two, and
# never gives it back to the system.
_PINNED_BYTES = 256 << 20

# For copies that get no pinned memory. This pool keeps nothing, but it asks for huge pages, and so
# has fewer page faults than torch's allocator.
_pageable = StoragePool(capacity=0)


class NoRoom(Refusal, LimitError):
    """A GPU had no room for a result. That fails one call on one rank, and spares the group."""


def _is_direct(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's bytes are its values, in row-major order."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


class TensorAccess:
    """One operation's tensors. It is made on the caller's thread, and used on the one that runs it.

    An asynchronous operation may run long after its call, when the program has given a tensor other
    memory or another shape. So this holds an alias of each tensor as it was at the call, and all
    methods work on the aliases.
    """

    _gives_pointers = False
    _pinned_bytes = 0

    def __init__(self, operation: str, tensors: Sequence[torch.Tensor]) -> None:
        self.device: torch.device | None = None  # the accelerator, if any tensor is on one
        self.lent: list[Loan] = []  # the program's memory that the operation needs at present
        self._kept = list(tensors)
        self._as_called: dict[int, tuple[torch.Tensor, Loan]] = {}  # by the tensor's id
        # The tensors that `finish` must fill, each with the memory that holds its result.
        self._write_back: list[tuple[torch.Tensor, torch.Tensor]] = []
        for tensor in tensors:
            if id(tensor) in self._as_called:
                continue
            _check(operation, tensor)
            if type(tensor) in _PLAIN and tensor.layout is torch.strided:
                # `data` is an alias whose changes autograd does not count, as with gloo.
                self._as_called[id(tensor)] = tensor.data, (loan := Loan.behind(tensor))
                self.lent.append(loan)
            if not tensor.is_cpu:
                if self.device not in (None, tensor.device):
                    raise ValueError(
                        f"{operation}: tensors are on both {self.device} and {tensor.device}"
                    )
                self.device = tensor.device
        if self.device is not None and self.device.type != streams.KIND:
            self.device = None  # it has no streams, so its copies block
        if self.device is not None:
            streams.end_detour()
            self._ready = streams.mark(self.device)
            self._gives_pointers = gives_pointers()

    def after_stream(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which to run the operation, if its tensors are on a GPU.

        Entering waits for the GPU work that was queued before the call. Inside, copies use a stream
        of ours, so that they run beside the program's later work. Leaving waits for those copies.
        """
        return _NO_STREAM if self.device is None else self._on_side_stream()

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        with streams.on(stream := self._stream_when_ready()):
            try:
                yield
            finally:
                streams.Mark(stream).hold_host()

    def _stream_when_ready(self) -> torch.Stream:
        self._ready.hold_host()
        # A sparse result is new memory, which must belong to the stream that will use it.
        if any(tensor.is_sparse for tensor in self._kept):
            return self._ready.stream
        return streams.own_stream(self._ready.stream.device, "backend")

    def as_called(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor with the memory and shape that it had at the call, and watch that.

        The methods below call this themselves. A tensor that was not in the call is returned as it
        is.
        """
        if (found := self._as_called.get(id(tensor))) is None:
            return tensor
        alias, loan = found
        if not loan.is_intact():
            raise resized()
        self.lent.append(loan)
        return alias

    def read(self, tensor: torch.Tensor, *, host: bool = False) -> memoryview:
        """Return the bytes of the tensor's values.

        They may be a GPU's memory if MPI takes such pointers. Pass `host` if anything but a send or
        a receive of MPI's will touch them.
        """
        tensor = self.as_called(tensor)
        return bytes_of(tensor if self._usable(tensor, host) else self.copy(tensor))

    def write(self, tensor: torch.Tensor, *, host: bool = False) -> memoryview:
        """Return memory whose content becomes the tensor's values, at the latest in `finish`."""
        alias = self.as_called(tensor)
        if self._usable(alias, host):
            return bytes_of(alias)
        self._write_back.append((tensor, self.allocate(alias.shape, alias)))
        return bytes_of(self._write_back[-1][1])

    def update(self, tensor: torch.Tensor, *, host: bool = False) -> memoryview:
        """Like `write`, but the memory starts with the tensor's present values."""
        alias = self.as_called(tensor)
        if self._usable(alias, host):
            return bytes_of(alias)
        self._write_back.append((tensor, self.copy(alias)))
        return bytes_of(self._write_back[-1][1])

    def lend(self, tensor: torch.Tensor, is_written: bool) -> GpuLoan:
        """Like `read`, or `update` if `is_written`, for a tensor that stays on its GPU.

        Call it on the caller's thread, since any copy goes on the current stream.
        """
        alias = self.as_called(tensor)
        if _is_direct(alias):
            return GpuLoan.of(alias)
        with buffers.room_on(alias.device, alias.nbytes), torch.inference_mode():
            block = torch.empty(alias.shape, dtype=alias.dtype, device=alias.device).copy_(alias)
        if is_written:
            self._write_back.append((tensor, block))
        return GpuLoan.of(block)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a contiguous copy of the tensor in host memory."""
        tensor = self.as_called(tensor)
        with torch.inference_mode():
            room = self.allocate(tensor.shape, tensor)
            return room.copy_(tensor) if tensor.is_cpu else buffers.download(room, tensor)

    def allocate(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        """Return host memory with the dtype of `like`, which lives as long as this object."""
        if self.device is None or like.is_cpu:
            self._kept.append(host_tensor(shape, like.dtype))
        else:
            self._kept.append(self._room_for_gpu(shape, like.dtype, self.device))
        return self._kept[-1]

    def _room_for_gpu(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Prefer pinned memory, but make do with pageable: other ranks are waiting for this one."""
        size = math.prod(shape) * dtype.itemsize
        if self._pinned_bytes + size <= _PINNED_BYTES:
            with contextlib.suppress(Shortage):
                room = buffers.pinned(shape, dtype, device)
                self._pinned_bytes += size
                return room
        return buffers.bytes_on(_pageable.take(size), 0, size).view(dtype).view(shape)

    @property
    def has_results(self) -> bool:
        """Whether `finish` has anything to do."""
        return bool(self._write_back)

    def finish(self, title: str) -> None:
        """Copy the results into the tensors that MPI could not write to directly.

        All messages have been exchanged by now, so an error here leaves the group usable.
        """
        try:
            for tensor, staged in self._write_back:
                with torch.inference_mode():
                    if (alias := self.as_called(tensor)).is_cpu:
                        alias.copy_(staged)
                        continue
                    with buffers.room_on(alias.device, alias.nbytes):
                        alias.copy_(staged, non_blocking=self.device is not None)
        except Shortage as error:
            raise NoRoom(f"{title} cannot store its result: it has {error}") from None
        except RuntimeError as error:
            if is_interruption(error):
                raise
            raise Refusal(f"{title} cannot store its result: {error}") from error

    def _usable(self, tensor: torch.Tensor, host: bool) -> bool:
        """Return whether MPI can be given the tensor's own memory."""
        reachable = tensor.is_cpu or (not host and self._gives_pointers)
        return reachable and _is_direct(tensor)


def _check(operation: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"{operation} takes no meta, quantized or nested tensor")
    if tensor.layout is not torch.strided:
        if operation != "all_reduce" or not tensor.is_sparse:
            raise ValueError(f"{operation} takes dense tensors, not {tensor.layout}")
    elif type(tensor) in _PLAIN and is_freed(tensor):
        raise ValueError(f"{operation} got a tensor whose storage has been freed")
