"""Carries out the rounds of `_protocol/schedule.py` on memory, a window of the data at a time.

In a team of up to `RADIX` ranks every block goes straight from and to its place. In a larger one,
ranks relay blocks, which are first packed in the schedule's order to make one message a peer.
"""

from __future__ import annotations

import itertools
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import xxhash

from mpirpc._memory.views import pieces
from mpirpc._protocol.schedule import Round, Schedule, Tree, owners, within_hosts

RADIX = 8
# A window has this much of each rank's block, so that it is still in the cache when it is added.
# At 64 MiB that takes a third of the time of MPI's own reduction.
SLICE_BYTES = 1 << 20
WINDOW_BYTES = 16 << 20  # in a large team, steps shrink to fit in this
HOST_AWARE_BYTES = 512 << 10  # beyond, fewer bytes between hosts are worth one more round

Messages = Sequence[tuple[int, memoryview]]  # with their peers
Copies = Sequence[tuple[memoryview, memoryview]]  # into, and from
Blocks = Callable[[range], memoryview]  # the memory of consecutive blocks


class ReducerProtocol(Protocol):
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


class Transport(Protocol):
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


class RoundCollectives:
    """Collectives in which every rank takes part in every round. Lists of blocks are by rank.

    The transport owns this object, so it is passed to each method. Storing it would make a cycle of
    references.
    """

    def __init__(self, rank: int, size: int, scratch: Scratch, first: tuple[int, ...] = ()) -> None:
        """`first` has the radices of the first rounds."""
        self.relays = size > (*first, RADIX)[0]
        self._rank, self._size, self._scratch = rank, size, scratch
        self._schedule = Schedule(rank, size, RADIX, first)
        self._owners = owners(size, RADIX, first)
        self._by_hosts: RoundCollectives | None = None

    def for_length(self, transport: Transport, length: int) -> RoundCollectives:
        """The rounds for this many bytes. The first call for many has the ranks compare hosts."""
        if length <= HOST_AWARE_BYTES or self._size < 3:
            return self
        if self._by_hosts is None:
            joined = self._scratch.take("hosts", 8 * self._size)
            mine = memoryview(xxhash.xxh3_64_digest(socket.gethostname().encode()))
            self.all_gather(transport, mine, pieces(joined, 8))
            first = within_hosts(joined.cast("Q"), RADIX)
            self._by_hosts = RoundCollectives(self._rank, self._size, self._scratch, first)
        return self._by_hosts

    def reduce(
        self, transport: Transport, buffer: memoryview, reducer: ReducerProtocol, root: int | None
    ) -> None:
        """Only the buffer of `root` changes. With None, every rank's does."""
        schedule = self._schedule
        spreading = schedule.all_gather if root is None else schedule.gather(root)
        for window in pieces(buffer, self._slice_bytes(reducer) * self._size):
            edges = self._edges(window, reducer.itemsize)
            held = results = cut(window, edges)
            if root not in (None, self._rank):
                results = cut(self._scratch.take("packed", len(window)), edges)
            self._reduce(transport, held, edges, results(schedule.kept[-1]), reducer)
            move(transport, spreading, results)

    def reduce_scatter(
        self,
        transport: Transport,
        blocks: Sequence[memoryview],
        into: memoryview,
        reducer: ReducerProtocol,
    ) -> None:
        """Reduce every rank's block for this rank. `into` may be one of the blocks."""
        width = self._slice_bytes(reducer)
        for at in range(0, max(map(len, blocks)), width):
            parts = [blocks[owner][at : at + width] for owner in self._owners]
            edges, held = [0, *itertools.accumulate(map(len, parts))], _apart(parts)
            if self.relays:
                packed, places = self._scratch.split("packed", map(len, parts))
                transport.swap((), (), list(zip(places, parts, strict=True)))
                held = cut(packed, edges)
            self._reduce(transport, held, edges, into[at : at + width], reducer)

    def all_gather(
        self, transport: Transport, mine: memoryview, blocks: Sequence[memoryview]
    ) -> None:
        """It always packs, which only a team that relays needs."""
        width = slice_bytes_for(self._size)
        for at in range(0, max(map(len, blocks)), width):
            parts = [blocks[owner][at : at + width] for owner in self._owners]
            packed, places = self._scratch.split("packed", map(len, parts))
            transport.swap((), (), [(places[self._schedule.block], mine[at : at + width])])
            edges = [0, *itertools.accumulate(map(len, parts))]
            move(transport, self._schedule.all_gather, cut(packed, edges))
            transport.swap((), (), list(zip(parts, places, strict=True)))

    def broadcast(self, transport: Transport, buffer: memoryview, root: int) -> None:
        """A scatter and an all-gather, in which no rank sends more than twice the buffer."""
        rounds = self._schedule.scatter(root) + [
            Round([m for m in sends if m.peer != root], [] if self._rank == root else receives)
            for sends, receives in self._schedule.all_gather
        ]
        for window in pieces(buffer, slice_bytes_for(self._size) * self._size):
            move(transport, rounds, cut(window, self._edges(window, 64)))

    def _edges(self, window: memoryview, itemsize: int) -> range:
        length = -(-len(window) // (itemsize * self._size)) * itemsize
        return range(0, length * (self._size + 1), length)

    def _reduce(
        self,
        transport: Transport,
        held: Blocks,
        edges: Sequence[int],
        into: memoryview,
        reducer: ReducerProtocol,
    ) -> None:
        """The reduce-scatter of one window. Partial results lie in scratch memory."""
        schedule, is_first = self._schedule, True
        for (sends, receives), kept in zip(schedule.reduce_scatter, schedule.kept, strict=True):
            mine, is_last = held(kept), len(kept) == 1
            _, rows = self._scratch.split("received", [len(mine)] * len(receives))
            transport.swap(
                [(peer, held(blocks)) for peer, blocks in sends],
                [(peer, row) for (peer, _), row in zip(receives, rows, strict=True)],
            )
            if self.relays:
                transport.check_received()
            if is_first and not is_last:
                partial = self._scratch.take("partial", len(mine) * reducer.widening)
                held = cut(partial, edges, kept.start, reducer.widening)
            if mine:
                total = into if is_last else held(kept)
                reducer.fold(total, [mine, *rows], self._size, is_first, is_last)
            is_first = False

    def _slice_bytes(self, reducer: ReducerProtocol) -> int:
        return slice_bytes_for(self._size * (reducer.widening if self.relays else 1))


def slice_bytes_for(blocks: int) -> int:
    """How much of each of so many blocks a window takes. Every element's size divides it."""
    return min(SLICE_BYTES, max(WINDOW_BYTES // blocks // 64, 1) * 64)


def move(transport: Transport, rounds: Sequence[Round], held: Blocks) -> None:
    """Rounds in which blocks only change place."""
    has_received = False
    for sends, receives in rounds:
        if has_received and sends:
            transport.check_received()
        transport.swap(
            [(peer, held(blocks)) for peer, blocks in sends],
            [(peer, held(blocks)) for peer, blocks in receives],
        )
        has_received |= bool(receives)


def cut(buffer: memoryview, edges: Sequence[int], first: int = 0, scale: int = 1) -> Blocks:
    """The blocks from `first` on, side by side. Those past the buffer's end are short or empty."""
    base = edges[first]
    return lambda blocks: buffer[
        (edges[blocks.start] - base) * scale : (edges[blocks.stop] - base) * scale
    ]


def _apart(parts: Sequence[memoryview]) -> Blocks:
    """For rounds whose messages have one block each."""
    return lambda blocks: parts[blocks.start]


# For gather and scatter. Only the root pays for more peers, and all pay for one more round.
TREE_RADIX = 64
# Relaying a larger block would copy it more, and save the root few messages.
RELAYED_BYTES = 128 << 10


class TreeCollectives:
    """Only the root has a list of blocks, which is by rank."""

    def __init__(self, rank: int, size: int, scratch: Scratch) -> None:
        self.relays = size > TREE_RADIX
        self._rank, self._size, self._scratch = rank, size, scratch
        self._binary, self._wide = Tree(rank, size, 2), Tree(rank, size, TREE_RADIX)

    def broadcast(self, transport: Transport, buffer: memoryview, root: int) -> None:
        """The fewest messages, but the root sends the whole buffer to each of its children."""
        rounds = self._binary.scatter(root)
        parent = [message for each in rounds for message in each.receives]
        children = [message for each in rounds for message in each.sends]
        move(transport, [Round([], parent), Round(children, [])], lambda _: buffer)

    def is_relayed(self, block: memoryview) -> bool:
        """Whether `gather` and `scatter` move this block. The caller moves the others."""
        return self.relays and len(block) <= RELAYED_BYTES

    def gather(
        self, transport: Transport, mine: memoryview, blocks: Sequence[memoryview], root: int
    ) -> None:
        if self.relays:
            self._relay(
                transport, self._wide.gather(root), [(self._rank, mine)], [*enumerate(blocks)]
            )

    def scatter(
        self, transport: Transport, blocks: Sequence[memoryview], mine: memoryview, root: int
    ) -> None:
        if self.relays:
            self._relay(
                transport, self._wide.scatter(root), [*enumerate(blocks)], [(self._rank, mine)]
            )

    def _relay(
        self, transport: Transport, rounds: Sequence[Round], given: Messages, due: Messages
    ) -> None:
        """Move the small ones of the blocks `given` here, and fill those `due` here, by owner.

        Only the two ends of a block's path know its length, so the lengths take the paths first.
        """
        size, width = self._size, slice_bytes_for(self._size)
        room = self._scratch.take("lengths", 8 * size)
        lengths = np.frombuffer(room, np.int64)
        lengths[:] = 0
        for owner, block in given:
            lengths[owner] = len(block)
        move(transport, rounds, cut(room, range(0, 8 * (size + 1), 8)))
        for owner, block in due:
            if (length := lengths[owner]) != len(block):
                raise BufferError(
                    f"the ranks disagree on a size: for rank {owner} of the group, {length:,} "
                    f"bytes were sent and {len(block):,} expected"
                )
        lengths[lengths > RELAYED_BYTES] = 0
        for at in range(0, lengths.max(), width):
            edges = [0, *(lengths - at).clip(0, width).cumsum().tolist()]
            held = cut(self._scratch.take("packed", edges[-1]), edges)
            transport.swap((), (), self._paired(held, given, at, width))
            move(transport, rounds, held)
            transport.swap((), (), [pair[::-1] for pair in self._paired(held, due, at, width)])

    def _paired(self, held: Blocks, blocks: Messages, at: int, width: int) -> Copies:
        """A window of each relayed block, after its place among those `held`."""
        return [
            (held(range(owner, owner + 1)), block[at : at + width])
            for owner, block in blocks
            if self.is_relayed(block)
        ]
