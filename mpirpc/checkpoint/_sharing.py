"""Reads the tensors that every rank wants whole only once, and passes them on over MPI.

The bytes are cut into batches, in the same way on every rank. In each round a few readers read one
batch each and broadcast it. A rank that fails goes on with the broadcasts, and raises at the end.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from mpirpc._memory import quarantine, views
from mpirpc._memory.views import DTYPES
from mpirpc._mpi.teams.team import Team
from mpirpc._state.participants import TeamBroken
from mpirpc._state.source import Read, Source
from mpirpc._state.tensors import convert
from mpirpc.checkpoint._format.safetensors import DataFile
from mpirpc.sharding.internal import Box, boxes_between, cells_in

BATCH_BYTES = 4 << 20
MOST_READERS = 8  # so many read faster than a broadcast can send
LEAST_BYTES = 1 << 20
_ALIGNMENT = 16  # suits every dtype
_OPERATION = "checkpoint.load"


def host() -> str:
    return os.uname().nodename


def pays(hosts: int, nbytes: int) -> bool:
    """Whether to share the reads. Within one host, the page cache does that faster than MPI."""
    return hosts > 1 and nbytes >= LEAST_BYTES


class _Piece(NamedTuple):
    """Some bytes of one cell of a tensor, and where they lie in their batch."""

    file: int
    read: Read
    cell: Box
    first: int
    nbytes: int
    at: int

    def in_place(self) -> memoryview | None:
        """Return the tensor's memory for these bytes, or None if they need a copy or a cast."""
        stored, box, into = self.read
        target = self.cell.view(into, box)
        if target.dtype != DTYPES[stored.dtype] or not views.is_plain_memory(target):
            return None
        return views.bytes_of(target)[self.first : self.first + self.nbytes]


def _batches(reads: Sequence[Read]) -> Iterator[list[_Piece]]:
    cells = [
        (n, read, cell) for read in reads for cell, n in cells_in(read.stored.layout, read.box)
    ]
    batch: list[_Piece] = []
    used = 0
    for number, read, cell in sorted(cells, key=lambda each: each[0]):
        total = cell.volume * DTYPES[read.stored.dtype].itemsize
        for first in range(0, total, BATCH_BYTES):
            nbytes = min(BATCH_BYTES, total - first)
            if used + nbytes > BATCH_BYTES:
                yield batch
                batch, used = [], 0
            batch.append(_Piece(number, read, cell, first, nbytes, used))
            used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
    if batch:
        yield batch


class SharedReads:
    """Every rank of the team makes one from reads of the same tensors, in the same order."""

    def __init__(self, source: Source, team: Team, reads: Sequence[Read]) -> None:
        self._source, self._team = source, team
        batches = list(_batches(reads))
        count = min(team.size, MOST_READERS, len(batches))
        self._readers = [turn * team.size // count for turn in range(count)]
        # Each reader gets consecutive batches, so that it opens few files and reads them in order.
        ends = [turn * len(batches) // count for turn in range(count + 1)]
        self._stretches = [batches[ends[turn] : ends[turn + 1]] for turn in range(count)]
        self._scratch = [views.host_tensor([BATCH_BYTES], torch.uint8) for _ in self._readers]
        self._error: Exception | None = None
        self._overflows: list[Read] = []

    def check(self) -> None:
        """Check what this rank will read, as `Source.locate` does."""
        for reader, stretch in zip(self._readers, self._stretches, strict=True):
            if reader == self._team.rank:
                for piece in (piece for batch in stretch for piece in batch):
                    stored = piece.read.stored
                    with self._source.file(piece.file, [stored.name]) as file:
                        file.check(stored.name, stored.dtype, piece.cell)

    def fill(self) -> list[Read]:
        """Do the reads. Return those whose values were too large for their memory's dtype."""
        try:
            with torch.inference_mode():  # in which any tensor may be written to
                for turn in range(max(map(len, self._stretches))):
                    every = zip(self._readers, self._stretches, self._scratch, strict=True)
                    self._round([(r, s[turn], scratch) for r, s, scratch in every if turn < len(s)])
        except BaseException as error:
            raise TeamBroken from error
        if self._error is not None:
            raise self._error
        return self._overflows

    def _round(self, work: list[tuple[int, list[_Piece], torch.Tensor]]) -> None:
        buffers, staged = [], []
        for reader, batch, scratch in work:
            buffer = batch[0].in_place() if len(batch) == 1 else None
            if buffer is None:
                buffer = views.bytes_of(scratch)[: batch[-1].at + batch[-1].nbytes]
                staged.append((batch, scratch))
            buffers.append((buffer, reader))
            if reader == self._team.rank:
                with self._keeping_error():
                    self._read(batch, buffer)
        self._team.enter(_OPERATION)
        requests = []
        try:
            for buffer, reader in buffers:
                requests.append(self._team.comm.Ibcast(buffer, reader))
            self._team.wait(requests, _OPERATION)
        except BaseException:
            quarantine.leak((requests, work))  # MPI may still write there
            raise
        with self._keeping_error():
            for batch, scratch in staged:
                self._unpack(batch, scratch)

    @contextlib.contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def _read(self, batch: list[_Piece], buffer: memoryview) -> None:
        for number, read, _, first, nbytes, at in batch:
            with self._source.file(number, [read.stored.name]) as file:
                assert isinstance(file, DataFile)
                file.read_bytes(read.stored.name, first, buffer[at : at + nbytes])

    def _unpack(self, batch: list[_Piece], scratch: torch.Tensor) -> None:
        data = views.bytes_of(scratch)
        for piece in batch:
            _, read, cell, first, nbytes, at = piece
            if (place := piece.in_place()) is not None:
                place[:] = data[at : at + nbytes]
                continue
            values = scratch[at : at + nbytes].view(DTYPES[read.stored.dtype])
            target, start = cell.view(read.into, read.box), first // values.itemsize
            for box in boxes_between(cell.sizes, start, start + len(values)):
                part, values = values[: box.volume].view(box.sizes), values[box.volume :]
                if not convert(box.view(target, Box.whole(cell.sizes)), part):
                    self._overflows.append(read)
