"""Writes and reads one safetensors file, with a checksum for every block of every tensor."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from mpirpc._memory import views
from mpirpc._memory.views import DTYPES
from mpirpc._state import gc_pause
from mpirpc._state.tensors import convert, pieces_of
from mpirpc._state.values import to_json
from mpirpc.checkpoint._format.io import InputFile, parsing, start_flushing, write_at
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, Shape, boxes_between, span

BLOCK_BYTES = 1 << 20
FLUSH_BYTES = 16 << 20
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors library
CHECKSUMS = "mpirpc.checksums"
PER_RANK = "mpirpc.per_rank"
SHARDING = "DCP_SHARDING_INFO"  # what torch's HuggingFaceStorageReader looks for

CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
# Format 1 is older than these codes, and stores such tensors as bytes. Other programs' files and
# exports use them.
_NEWER_CODES = {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",  # torch counts pairs along the last dimension
}
_DTYPE_OF_CODE = {code: dtype for dtype, code in (CODES | _NEWER_CODES).items() if dtype in DTYPES}
_DIGITS = 16  # of a checksum, in hexadecimal


class PendingWrite(NamedTuple):
    """A box of a tensor, on its way into a file."""

    name: str
    dtype: str
    box: Box
    tensor: Callable[[], torch.Tensor]
    may_change: bool = True  # False for a private copy, which is hashed only once


class Seal(NamedTuple):
    """What the manifest records of a file. The header holds the checksums of the rest."""

    size: int
    header_checksum: str


class HeaderEntry(NamedTuple):
    code: str
    shape: Shape
    start: int
    nbytes: int


def _form(dtype: str, shape: Shape, is_ours: bool) -> tuple[str, Shape]:
    """Return the code and shape to store. A dtype with no code is bytes, in one more dimension."""
    if dtype in CODES:
        return CODES[dtype], shape
    code = None if is_ours else _NEWER_CODES.get(dtype)
    if code is None or (code == "F4" and not shape):
        return "U8", (*shape, DTYPES[dtype].itemsize)
    return code, (*shape[:-1], 2 * shape[-1]) if code == "F4" else shape


def dtype_and_shape(entry: HeaderEntry) -> tuple[str, Shape] | None:
    """Return torch's dtype and shape for an entry, or None if torch has no such tensor."""
    dtype, shape = _DTYPE_OF_CODE.get(entry.code), shape_from(entry.shape)
    if entry.code == "F4":
        if not shape or shape[-1] % 2:
            return None
        shape = (*shape[:-1], shape[-1] // 2)
    return None if dtype is None else (dtype, shape)


class _Header:
    """A header whose length is known from the start, so the data can be written before it."""

    @gc_pause.paused()
    def __init__(
        self, writes: Sequence[PendingWrite], metadata: Mapping[str, str], is_ours: bool
    ) -> None:
        self.checksums: dict[str, str] = {}
        entries, offsets, end = {}, {}, 0
        for name, dtype, box, *_ in writes:
            code, shape = _form(dtype, box.sizes, is_ours)
            nbytes = box.volume * DTYPES[dtype].itemsize
            entries[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end + nbytes]}
            offsets[name] = {"saved_offsets": box.offsets + (0,) * (len(shape) - len(box.sizes))}
            self.checksums[name] = "0" * _DIGITS * -(-nbytes // BLOCK_BYTES)
            end += nbytes
        self._entries = entries
        self._metadata = {"format": "pt", SHARDING: to_json(offsets), **metadata}

    @gc_pause.paused()
    def to_bytes(self) -> bytes:
        metadata = {**self._metadata, CHECKSUMS: to_json(self.checksums)}
        text = to_json({"__metadata__": metadata, **self._entries})
        padded = text.encode().ljust(-(-len(text) // 8) * 8)
        return len(padded).to_bytes(8, "little") + padded


def write(
    path: str, writes: Iterable[PendingWrite], metadata: Mapping[str, str], is_ours: bool = True
) -> Seal:
    """Write a new file, straight from the tensors' memory, and flush it to the disk."""
    # Tensors with the widest dtype come first, which keeps every tensor aligned.
    writes = sorted(writes, key=lambda pending: -DTYPES[pending.dtype].itemsize)
    header = _Header(writes, metadata, is_ours)
    position = flushing = len(header.to_bytes())
    if position > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"the header of {path} would pass the limit of {MAX_HEADER_BYTES:,} bytes. Keep large "
            "PerRank values in tensors, or save on more ranks."
        )
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            for pending in writes:
                sums = []
                for block in pieces_of(pending.tensor(), BLOCK_BYTES):
                    sums.append(_write_block(descriptor, block, position, pending.may_change))
                    position += len(block)
                    if position - flushing >= FLUSH_BYTES:
                        start_flushing(descriptor, flushing, position)
                        flushing = position
                header.checksums[pending.name] = "".join(sums)
            final = header.to_bytes()
            write_at(descriptor, final, 0)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from error
    return Seal(position, xxhash.xxh3_64_hexdigest(final))


def _write_block(descriptor: int, block: memoryview, position: int, may_change: bool) -> str:
    """Return the checksum of the bytes that were written, even if the tensor changes meanwhile."""
    checksum = _checksum(block)
    write_at(descriptor, block, position)
    if not may_change or _checksum(block) == checksum:
        return checksum
    return _write_block(descriptor, memoryview(bytes(block)), position, False)


def _checksum(block: memoryview) -> str:
    digest = xxhash.xxh3_64()
    digest.update(block)  # which lets go of the GIL, so that training goes on
    return digest.hexdigest()


class DataFile:
    """An open file. With a seal, every byte that is read from it is checked."""

    def __init__(
        self, file: InputFile, seal: Seal | None, block_bytes: int, offset: int = 0
    ) -> None:
        self.path = file.path
        self._file = file
        self._block_bytes = block_bytes
        try:
            self._read_header(seal, offset)
        except BaseException:
            file.close()
            raise

    def close(self) -> None:
        self._file.close()

    def _read_header(self, seal: Seal | None, offset: int) -> None:
        size = self._file.size
        if seal and size != seal.size:
            state = "truncated" if size < seal.size else "too long"
            raise DamagedCheckpointError(f"{self.path} is {state}: {size} bytes, not {seal.size}")
        length = int.from_bytes(self._file.read(offset, 8), "little")
        if length > MAX_HEADER_BYTES:
            raise DamagedCheckpointError(f"{self.path} does not start with a safetensors header")
        data, start = self._file.read(offset, 8 + length), offset + 8 + length
        if seal and xxhash.xxh3_64_hexdigest(data) != seal.header_checksum:
            raise DamagedCheckpointError(f"{self.path} has a wrong checksum in its header")
        with parsing(f"the header of {self.path}"), gc_pause.paused():
            header = json.loads(data[8:])
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            self._checksums = dict(json.loads(self.metadata[CHECKSUMS])) if seal else None
            self.entries: dict[str, HeaderEntry] = {}
            for name, entry in header.items():
                first, end = sizes(entry["data_offsets"])
                if not first <= end <= size - start:
                    raise DamagedCheckpointError(f"{self.path} is truncated, within {name!r}")
                shape = sizes(entry["shape"])
                self.entries[name] = HeaderEntry(
                    str(entry["dtype"]), shape, start + first, end - first
                )

    def check(self, name: str, dtype: str, cell: Box) -> None:
        """Raise unless the file holds this cell of a tensor."""
        entry = self.entries.get(name)
        form = _form(dtype, cell.sizes, is_ours=self._checksums is not None)
        expected = (*form, cell.volume * DTYPES[dtype].itemsize)
        if entry is None or (entry.code, entry.shape, entry.nbytes) != expected:
            raise DamagedCheckpointError(f"{self.path} does not hold {cell} of {name!r}")

    def read(self, name: str, dtype: str, cell: Box, region: Box, into: torch.Tensor) -> bool:
        """Copy a region of a cell into a tensor of its size, reading only the blocks it touches."""
        saved, region = DTYPES[dtype], region.within(cell)
        first, end = span(region, cell.sizes)
        if end - first == region.volume and into.dtype == saved and views.is_plain_memory(into):
            self.read_bytes(name, first * saved.itemsize, views.bytes_of(into))
            return True
        count, fits = self._block_bytes // saved.itemsize, True
        scratch = torch.empty(min(count, cell.volume), dtype=saved, device="cpu")
        for block in range(first // count, -(-end // count)):
            filled, copies = 0, []
            for box in boxes_between(
                cell.sizes, block * count, min((block + 1) * count, cell.volume)
            ):
                if common := box.overlap(region):
                    source = scratch[filled : filled + box.volume].view(box.sizes)
                    copies.append((common.view(into, region), common.view(source, box)))
                filled += box.volume
            if copies:
                self._read_block(name, block, views.bytes_of(scratch[:filled]))
            for target, source in copies:
                fits &= convert(target, source)
        return fits

    def read_bytes(self, name: str, first: int, into: memoryview) -> None:
        size, end, nbytes = self._block_bytes, first + len(into), self.entries[name].nbytes
        for block in range(first // size, -(-end // size)):
            start, stop = block * size, min((block + 1) * size, nbytes)
            if first <= start and stop <= end:
                self._read_block(name, block, into[start - first : stop - first])
            else:
                scratch = memoryview(bytearray(stop - start))
                self._read_block(name, block, scratch)
                low, high = max(start, first), min(stop, end)
                into[low - first : high - first] = scratch[low - start : high - start]

    def _read_block(self, name: str, block: int, into: memoryview) -> None:
        self._file.read_into(into, self.entries[name].start + block * self._block_bytes)
        if self._checksums is not None:
            expected = str(self._checksums.get(name))[block * _DIGITS : (block + 1) * _DIGITS]
            if xxhash.xxh3_64_hexdigest(into) != expected:
                raise DamagedCheckpointError(
                    f"{self.path} has a wrong checksum in block {block} of the tensor {name!r}"
                )

    def scan(self, name: str) -> Iterator[int]:
        """Check all of an entry, yielding the size of each block."""
        nbytes = self.entries[name].nbytes
        scratch = memoryview(bytearray(min(nbytes, self._block_bytes)))
        for block, start in enumerate(range(0, nbytes, self._block_bytes)):
            self._read_block(name, block, scratch[: nbytes - start])
            yield min(nbytes - start, self._block_bytes)


def sizes(numbers: Sequence[int]) -> Shape:
    """Return a list of offsets or sizes from a file, after checking that torch could use it."""
    if not isinstance(numbers, list | tuple) or len(numbers) > 64:
        raise ValueError("expected a list of at most 64 numbers")
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError(f"expected whole numbers, not {numbers}")
    return tuple(numbers)


def shape_from(numbers: Sequence[int]) -> Shape:
    shape = sizes(numbers)
    if math.prod(size or 1 for size in shape) >= 2**59:
        raise ValueError(f"no tensor has the shape {numbers}")
    return shape
