"""Presents a tensor's memory as bytes that MPI can send from and receive into.

A view is a `memoryview` of a raw address, which is fast to make and owns nothing. A `Loan` pairs a
view with the storages that keep its memory alive, and can tell if one has been resized. The
receiver turns bytes back into a tensor with the help of `DTYPES`, the dtypes by name.

This file has no state and no lock.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Iterable, Sequence

import torch
import xxhash

# The most bytes for one MPI message. Open MPI refuses counts of 2**31 and over.
PIECE_BYTES = 1 << 30

_view_of_memory = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_address_of = torch.UntypedStorage.data_ptr
_WRITABLE = 0x200  # PyBUF_WRITE
NO_BYTES = memoryview(b"")
# One view of the whole address space: `MEMORY[a - 1]` is the byte at address `a`, since a view
# cannot start at 0. Slicing it takes a quarter of the time of making a view through ctypes.
MEMORY: memoryview = _view_of_memory(1, sys.maxsize, _WRITABLE)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# Every dtype by its name, except the quantized ones, whose bytes mean nothing without a scale.
DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not dtype_name(dtype).startswith("q")
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def memory_at(address: int, size: int) -> memoryview:
    """Return a view of raw memory. It owns nothing: the caller must keep the memory alive.

    `Tensor.numpy()` would be slower, refuses bfloat16, and makes the storage unresizable for good.
    """
    if address:
        return MEMORY[address - 1 : address - 1 + size]
    if size:
        raise ValueError("a tensor has no memory: its storage has been freed")
    return memoryview(bytearray())


@functools.lru_cache(1024)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides that torch gives a new tensor of this shape."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements lie from the first of a non-empty tensor to its last, inclusive."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_freed(tensor: torch.Tensor) -> bool:
    """Return whether a strided tensor has lost its memory, as FSDP's parameters do between uses."""
    # A freed storage has the address 0, so the tensor's address is just its offset.
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is on the host, and its bytes are its values in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a contiguous tensor. They are valid only while its storage lives."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


def host_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a new contiguous CPU tensor, or raise a MemoryError that gives its size."""
    try:
        return torch.empty(shape, dtype=dtype, device="cpu")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError(f"cannot allocate {math.prod(shape) * dtype.itemsize:,} bytes") from error


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError, which only its text tells from others.
    is_host = type(error) is RuntimeError and "can't allocate memory" in str(error)
    return is_host or isinstance(error, MemoryError | torch.OutOfMemoryError)


def pieces(buffer: memoryview, piece_bytes: int = PIECE_BYTES) -> list[memoryview]:
    """Cut a buffer of bytes into parts that every MPI can send."""
    return [buffer[at : at + piece_bytes] for at in range(0, len(buffer), piece_bytes)]


class Loan:
    """Memory that is lent to MPI, and the storages that keep it alive.

    Holding the tensor would not be enough, since a tensor can be given another storage, as
    `Module.to` does. Nothing can stop the program from resizing a storage, which frees its memory.
    So a loan notes the storages' addresses, and `is_intact` tells whether they are still the same.
    """

    __slots__ = ("_addresses", "_digest", "_is_intact", "storages", "view")

    def __init__(self, view: memoryview, storages: Sequence[torch.UntypedStorage] = ()) -> None:
        """If there are no `storages`, the view itself must own its memory."""
        self.view = view
        self.storages = storages
        self._addresses = [*map(_address_of, storages)]
        self._is_intact = True
        self._digest: int | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Loan:
        """Lend the bytes of a contiguous tensor."""
        storage = tensor.untyped_storage()
        return cls(bytes_of(tensor), [storage])

    @classmethod
    def behind(cls, tensor: torch.Tensor) -> Loan:
        """Hold and watch the storage of a tensor with any strides. The loan's view is empty."""
        return cls(NO_BYTES, [tensor.untyped_storage()])

    def is_intact(self) -> bool:
        """Return whether no storage has been resized.

        Once it has returned False it always does, even if a storage gets its old address back.
        """
        self._is_intact &= self._addresses == [*map(_address_of, self.storages)]
        return self._is_intact

    def seal(self) -> None:
        """Note a hash of the content: its owner has stopped waiting, and may now write to it."""
        if self._digest is None and self.is_intact():
            self._digest = xxhash.xxh3_64_intdigest(self.view)

    def is_unchanged(self) -> bool:
        """Return whether the loan is intact and, if it was sealed, still has the same content."""
        return self.is_intact() and (
            self._digest is None or self._digest == xxhash.xxh3_64_intdigest(self.view)
        )


def check_intact(loans: Iterable[Loan]) -> None:
    if not all(map(Loan.is_intact, loans)):
        raise resized()


def resized() -> BufferError:
    """Return the error for a loan that is no longer intact."""
    return BufferError(
        "a tensor's storage was resized or freed while the operation used it. Wait for the "
        "operation first."
    )
