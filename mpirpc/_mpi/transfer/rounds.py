"""Carries out the rounds of `_protocol/schedule.py` on memory, a window of the data at a time.

In a team of up to `RADIX` ranks every block goes straight from and to its place. In a larger one,
ranks relay blocks, which are first packed in the schedule's order to make one message a peer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from mpirpc._memory.views import pieces
from mpirpc._protocol.schedule import Round, Schedule, owners

RADIX = 8
# A window has this much of each rank's block, so that it is still in the cache when it is added.
# At 64 MiB that takes a third of the time of MPI's own reduction.
STEP_BYTES = 1 << 20
WINDOW_BYTES = 16 << 20  # in a large team, steps shrink to fit in this
# In a gather or a scatter, relaying a larger block would copy it more and save few messages.
RELAYED_BYTES = 128 << 10

Messages = Sequence[tuple[int, memoryview]]  # with their peers
Copies = Sequence[tuple[memoryview, memoryview]]  # into, and from
_Blocks = Callable[[range], memoryview]


class Reducer(Protocol):
    itemsize: int
    widening: int  # how many times the size of an element its partial result has
    native: tuple[str, str] | None  # the names of MPI's datatype and operation, if it has them

    def fold(
        self,
        into: memoryview,
        parts: Sequence[memoryview],
        ranks: int,
        is_first: bool = True,
        is_last: bool = True,
    ) -> None:
        """Reduce elements if `is_first`, or else partial results, of a team of `ranks`.

        Gives the result if `is_last`, or else a partial one. `into` may be the first part.
        """

    def finish_native(self, total: memoryview, ranks: int) -> None:
        """Turn the result of the native operation into the wanted one."""


class Link(Protocol):
    def swap(self, sends: Messages, receives: Messages, copies: Copies = ()) -> None:
        """Move all of these, and wait. Empty ones are left out."""

    def check_received(self) -> None:
        """Raise if a sender may have changed what has arrived, which must then go no further."""


class Scratch:
    """Memory that is reused. Asking for it again ends the last use of that name."""

    def __init__(self) -> None:
        self._rooms: dict[str, memoryview] = {}

    def take(self, name: str, length: int) -> memoryview:
        room = self._rooms.get(name)
        if room is None or len(room) < length:
            room = self._rooms[name] = np.empty(length, np.uint8).data
        return room[:length]

    def split(self, name: str, lengths: Iterable[int]) -> tuple[memoryview, list[memoryview]]:
        """Memory, and its consecutive parts of these lengths."""
        edges = [0, *itertools.accumulate(lengths)]
        whole = self.take(name, edges[-1])
        return whole, [whole[start:end] for start, end in itertools.pairwise(edges)]


class Rounds:
    """Lists of blocks are by rank. The link is passed in each call, to avoid a cycle with it."""

    def __init__(self, rank: int, size: int, scratch: Scratch) -> None:
        self.relays = size > RADIX
        self._rank, self._size, self._scratch = rank, size, scratch
        self._schedule, self._owners = Schedule(rank, size, RADIX), owners(size, RADIX)
        self._place_of = np.argsort(self._owners).tolist()

    def step(self, widening: int = 1) -> int:
        """How much of each block a window takes. Every element's size divides it."""
        share = WINDOW_BYTES // self._size // (widening if self.relays else 1)
        return min(STEP_BYTES, max(share // 64, 1) * 64)

    def reduce(self, link: Link, buffer: memoryview, reducer: Reducer, root: int | None) -> None:
        """Only the buffer of `root` changes. With None, every rank's does."""
        schedule, size, itemsize = self._schedule, self._size, reducer.itemsize
        spreading = schedule.all_gather if root is None else schedule.gather(root)
        for window in pieces(buffer, self.step(reducer.widening) * size):
            length = -(-len(window) // (itemsize * size)) * itemsize
            edges = range(0, length * (size + 1), length)
            held = results = _cut(window, edges)
            if root not in (None, self._rank):
                results = _cut(self._scratch.take("packed", len(window)), edges)
            self._reduce(link, held, edges, results(schedule.kept[-1]), reducer)
            self._move(link, spreading, results)

    def reduce_scatter(
        self, link: Link, blocks: Sequence[memoryview], into: memoryview, reducer: Reducer
    ) -> None:
        """Reduce every rank's block for this rank. `into` may be one of the blocks."""
        step = self.step(reducer.widening)
        for at in range(0, max(map(len, blocks)), step):
            parts = [blocks[owner][at : at + step] for owner in self._owners]
            edges, held = [0, *itertools.accumulate(map(len, parts))], _apart(parts)
            if self.relays:
                packed, places = self._scratch.split("packed", map(len, parts))
                link.swap((), (), list(zip(places, parts, strict=True)))
                held = _cut(packed, edges)
            self._reduce(link, held, edges, into[at : at + step], reducer)

    def all_gather(self, link: Link, mine: memoryview, blocks: Sequence[memoryview]) -> None:
        """For a team that relays."""
        step = self.step()
        for at in range(0, max(map(len, blocks)), step):
            parts = [blocks[owner][at : at + step] for owner in self._owners]
            packed, places = self._scratch.split("packed", map(len, parts))
            link.swap((), (), [(places[self._schedule.block], mine[at : at + step])])
            edges = [0, *itertools.accumulate(map(len, parts))]
            self._move(link, self._schedule.all_gather, _cut(packed, edges))
            link.swap((), (), list(zip(parts, places, strict=True)))

    def gather(self, link: Link, mine: memoryview, blocks: Sequence[memoryview], root: int) -> None:
        """For a team that relays. Only `root` has blocks. It leaves out those not `is_relayed`."""
        self._relay(link, self._schedule.gather(root), [(self._rank, mine)], [*enumerate(blocks)])

    def scatter(
        self, link: Link, blocks: Sequence[memoryview], mine: memoryview, root: int
    ) -> None:
        """The reverse of `gather`."""
        self._relay(link, self._schedule.scatter(root), [*enumerate(blocks)], [(self._rank, mine)])

    def is_relayed(self, block: memoryview) -> bool:
        """Whether `gather` and `scatter` move this block."""
        return self.relays and len(block) <= RELAYED_BYTES

    def _relay(self, link: Link, rounds: Sequence[Round], given: Messages, due: Messages) -> None:
        """Move the small ones of the blocks `given` here, and fill those `due` here, by owner.

        Only the two ends of a block's path know its length, so the lengths take the paths first.
        """
        size, step, place_of = self._size, self.step(), self._place_of
        room = self._scratch.take("lengths", 8 * size)
        lengths = np.frombuffer(room, np.int64)
        lengths[:] = 0
        for owner, block in given:
            lengths[place_of[owner]] = len(block)
        self._move(link, rounds, _cut(room, range(0, 8 * (size + 1), 8)))
        for owner, block in due:
            if (length := lengths[place_of[owner]]) != len(block):
                raise BufferError(
                    f"the ranks disagree on a size: for rank {owner} of the group, {length:,} "
                    f"bytes were sent and {len(block):,} expected"
                )
        lengths[lengths > RELAYED_BYTES] = 0
        for at in range(0, lengths.max(), step):
            edges = [0, *(lengths - at).clip(0, step).cumsum().tolist()]
            held = _cut(self._scratch.take("packed", edges[-1]), edges)
            link.swap((), (), self._paired(held, given, at, step))
            self._move(link, rounds, held)
            link.swap((), (), [pair[::-1] for pair in self._paired(held, due, at, step)])

    def _paired(self, held: _Blocks, blocks: Messages, at: int, step: int) -> Copies:
        """A window of each relayed block, after its place among those `held`."""
        return [
            (held(range(place := self._place_of[owner], place + 1)), block[at : at + step])
            for owner, block in blocks
            if len(block) <= RELAYED_BYTES
        ]

    def _reduce(
        self, link: Link, held: _Blocks, edges: Sequence[int], into: memoryview, reducer: Reducer
    ) -> None:
        """The reduce-scatter of one window. Partial results lie in scratch memory."""
        schedule, is_first = self._schedule, True
        for (sends, receives), kept in zip(schedule.reduce_scatter, schedule.kept, strict=True):
            mine, is_last = held(kept), len(kept) == 1
            _, rows = self._scratch.split("received", [len(mine)] * len(receives))
            link.swap(
                [(peer, held(blocks)) for peer, blocks in sends],
                [(peer, row) for (peer, _), row in zip(receives, rows, strict=True)],
            )
            if self.relays:
                link.check_received()
            if is_first and not is_last:
                partial = self._scratch.take("partial", len(mine) * reducer.widening)
                held = _cut(partial, edges, kept.start, reducer.widening)
            if mine:
                total = into if is_last else held(kept)
                reducer.fold(total, [mine, *rows], self._size, is_first, is_last)
            is_first = False

    def _move(self, link: Link, rounds: Sequence[Round], held: _Blocks) -> None:
        for sends, receives in rounds:
            link.swap(
                [(peer, held(blocks)) for peer, blocks in sends],
                [(peer, held(blocks)) for peer, blocks in receives],
            )
            if self.relays and receives:
                link.check_received()


def _cut(buffer: memoryview, edges: Sequence[int], first: int = 0, scale: int = 1) -> _Blocks:
    """The blocks from `first` on, side by side. Those past the buffer's end are short or empty."""
    base = edges[first]
    return lambda blocks: buffer[
        (edges[blocks.start] - base) * scale : (edges[blocks.stop] - base) * scale
    ]


def _apart(parts: Sequence[memoryview]) -> _Blocks:
    """For rounds whose messages have one block each."""
    return lambda blocks: parts[blocks.start]
