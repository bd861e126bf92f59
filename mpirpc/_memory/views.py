"""Tensor memory as buffers that MPI can send from and receive into, and torch's dtypes by name."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Iterable, Sequence

import torch
import xxhash


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# Not the quantized ones, whose bytes mean nothing without a scale.
DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not dtype_name(dtype).startswith("q")
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


# Open MPI refuses counts of 2**31 and over.
PIECE_BYTES = 1 << 30

_view_of_memory = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_address_of = torch.UntypedStorage.data_ptr
_WRITABLE = 0x200
NO_BYTES = memoryview(b"")
# Every address but 0, at the index before it. A slice takes a quarter of the time of a call through
# ctypes.
MEMORY: memoryview = _view_of_memory(1, sys.maxsize, _WRITABLE)


def memory_at(address: int, size: int) -> memoryview:
    """A view of raw memory. It owns nothing: the caller keeps the memory alive.

    `Tensor.numpy()` would be slower, refuses bfloat16, and makes the storage unresizable for good.
    """
    if address:
        return MEMORY[address - 1 : address - 1 + size]
    if size:
        raise ValueError("a tensor has no memory: its storage has been freed")
    return memoryview(bytearray())


@functools.lru_cache(1024)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides that torch gives a new tensor."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether a strided tensor has lost its memory, as FSDP's parameters do between uses."""
    # Its address is then just its offset.
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's bytes on the host are its values, in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, valid while the caller keeps the tensor alive."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


def host_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """New contiguous memory, or a MemoryError that gives the size."""
    try:
        return torch.empty(shape, dtype=dtype, device="cpu")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError(f"cannot allocate {math.prod(shape) * dtype.itemsize:,} bytes") from error


def is_out_of_memory(error: BaseException) -> bool:
    # torch's allocator for the host has no class of error.
    is_host = type(error) is RuntimeError and "can't allocate memory" in str(error)
    return is_host or isinstance(error, MemoryError | torch.OutOfMemoryError)


def pieces(buffer: memoryview, piece_bytes: int = PIECE_BYTES) -> list[memoryview]:
    """Cut a buffer of bytes into parts that every MPI can send."""
    return [buffer[at : at + piece_bytes] for at in range(0, len(buffer), piece_bytes)]


class Loan:
    """Memory that is lent to MPI, and what keeps it alive.

    It holds storages, since a tensor can be given another one, as `Module.to` does. Nothing can
    stop a storage from being resized, which frees its memory, but `is_intact` then says so.
    """

    __slots__ = ("_addresses", "_digest", "_is_intact", "storages", "view")

    def __init__(self, view: memoryview, storages: Sequence[torch.UntypedStorage] = ()) -> None:
        """Without `storages`, the view itself owns its memory."""
        self.view = view
        self.storages = storages
        self._addresses = [*map(_address_of, storages)]
        self._is_intact = True
        self._digest: int | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Loan:
        """The bytes of a contiguous tensor."""
        storage = tensor.untyped_storage()
        return cls(bytes_of(tensor), [storage])

    @classmethod
    def behind(cls, tensor: torch.Tensor) -> Loan:
        """No bytes, only a hold on the storage of a tensor with any strides."""
        return cls(NO_BYTES, [tensor.untyped_storage()])

    def is_intact(self) -> bool:
        """Once false it stays so, even if the storage gets its old address back."""
        self._is_intact &= self._addresses == [*map(_address_of, self.storages)]
        return self._is_intact

    def seal(self) -> None:
        """Note the content, since its owner has stopped waiting and may now write to it."""
        if self._digest is None and self.is_intact():
            self._digest = xxhash.xxh3_64_intdigest(self.view)

    def is_unchanged(self) -> bool:
        """Whether it is intact and, if it was sealed, holds what it held then."""
        return self.is_intact() and (
            self._digest is None or self._digest == xxhash.xxh3_64_intdigest(self.view)
        )


def check_intact(loans: Iterable[Loan]) -> None:
    if not all(map(Loan.is_intact, loans)):
        raise resized()


def resized() -> BufferError:
    return BufferError(
        "a tensor's storage was resized or freed while the operation used it. Wait for the "
        "operation first."
    )
