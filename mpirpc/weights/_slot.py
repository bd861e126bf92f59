"""A *slot*: the memory in which a publishing rank keeps its cells of one version.

The cells that came from the CPU lie in one segment, followed by a table of where each starts. A
reader on the same host maps that segment, and needs no message for those cells. The cells that came
from a GPU lie in pinned memory, so messages always carry them.

A pull copies straight from the segment into its model. A pin is not enough for that: it can expire
halfway through the copy, and the model would be left with a mixture of two versions. So the reader
also *holds* the segment. It takes the hold while it has the pin, and writes to its model only after
it has learned that the pin lasted until then. The publisher never writes to a held segment, and
does not wait for one either: it takes other memory.

A reader maps a segment anew for each fetch, which huge pages make cheap. If it kept the mapping, an
idle reader would keep alive the memory of a publisher that has closed or died.
"""

from __future__ import annotations

import math
import operator
import pickle
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mpirpc._memory.gpu import buffers
from mpirpc._memory.segments import Location, Segment
from mpirpc._memory.views import DTYPES, host_tensor, row_major
from mpirpc._state.tensors import fits
from mpirpc.sharding.internal import Shape

CellKey = tuple[str, Shape]  # a tensor's name, and the cell's corner
# A piece of a cell: a tensor's name, the cell's corner, the piece's offsets in the cell, its sizes,
# and the dtype that the reader wants it in.
Wanted = tuple[str, Shape, Shape, Shape, str]
_Table = dict[CellKey, tuple[int, Shape, str]]  # each cell's first byte, shape and dtype

_ALIGNMENT = 64


class CellForm(NamedTuple):
    key: CellKey
    shape: Shape
    dtype: str
    gpu: torch.device | None  # where the cell comes from, unless that is the CPU


class SlotAddress(NamedTuple):
    """What a reader on the same host needs to open a slot."""

    location: Location
    size: int
    table_start: int


class Slot:
    """A publishing rank's memory for cells of these forms. It serves version after version."""

    def __init__(self, forms: Sequence[CellForm]) -> None:
        table: _Table = {}
        end = 0
        for key, shape, dtype, gpu in forms:
            if gpu is None:
                table[key] = end, shape, dtype
                end += _aligned(math.prod(shape) * DTYPES[dtype].itemsize)
        pickled = pickle.dumps(table)
        segment = Segment(end + _aligned(len(pickled)))
        segment.write(end, memoryview(pickled))
        mapped = MappedSlot(segment, segment.writable_view(), table)
        self.forms, self.is_held = forms, segment.is_held
        self.address = segment.location and SlotAddress(segment.location, segment.size, end)
        self.cells = {key: mapped.view(key, (), shape) for key, (_, shape, _) in table.items()}
        for device in {form.gpu for form in forms if form.gpu is not None}:
            own = [form for form in forms if form.gpu == device]
            pinned = buffers.pinned_together([(it.shape, DTYPES[it.dtype]) for it in own], device)
            self.cells.update(zip((form.key for form in own), pinned, strict=True))


class MappedSlot:
    """The cells in a slot's segment. On a reader, this object holds the segment while it lives."""

    def __init__(self, segment: Segment, memory: memoryview, table: _Table) -> None:
        self._segment, self.table = segment, table
        dtypes = {dtype for _, _, dtype in table.values()}
        self._flat = {dtype: torch.frombuffer(memory, dtype=DTYPES[dtype]) for dtype in dtypes}

    @classmethod
    def open(cls, address: SlotAddress | None) -> MappedSlot | None:
        """Hold and map a publishing rank's slot. Return None if that cannot be done here."""
        segment = address and Segment.open(address.location, address.size)
        if address is None or segment is None or not segment.hold():
            return None
        try:
            memory = segment.view()
        except MemoryError:
            return None
        return cls(segment, memory, pickle.loads(memory[address.table_start :]))

    def view(self, key: CellKey, offsets: Shape, sizes: Shape) -> torch.Tensor:
        """Return a box of a cell, with no copy."""
        start, shape, dtype = self.table[key]
        flat, strides = self._flat[dtype], row_major(shape)
        first = start // flat.itemsize + sum(map(operator.mul, offsets, strides))
        return flat.as_strided(sizes, strides, first)


def check_cast(name: str, tensor: torch.Tensor, dtype: str) -> None:
    if not fits(tensor, DTYPES[dtype]):
        raise ValueError(f"{name!r} has values that overflow {dtype}")


def packed(piece: torch.Tensor, dtype: str, must_copy: bool = False) -> torch.Tensor:
    """Return a piece as a contiguous tensor of this dtype."""
    if must_copy or piece.dtype != DTYPES[dtype] or not piece.is_contiguous():
        return host_tensor(piece.shape, DTYPES[dtype]).copy_(piece)
    return piece


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
