"""Runs the collectives of `_protocol/schedule.py` on memory: by rounds, or along a tree.

The data is cut into one block for each rank. In each round a rank exchanges blocks with a few
peers, and waits for that to finish. `RoundCollectives` has the algorithms in which every rank is
busy in every round. `TreeCollectives` has those that fan out from a root, or in to it.

Large data goes through the rounds one window at a time. A window holds a slice of every block,
which bounds the scratch memory and keeps the data in the cache while it is reduced.

In a team of up to `RADIX` ranks there is one round, and every block goes straight from and to its
place. In a larger team, ranks relay each other's blocks. The blocks are then first packed in the
schedule's order, so that a round needs only one message for each peer.

There is no lock: `collectives.py` calls this from one thread at a time.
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

RADIX = 8  # a round splits the ranks into up to this many parts
# A window has this much of each rank's block, so that the data is still in the cache when it is
# reduced. A reduction of 64 MiB then takes a third of the time of MPI's own.
SLICE_BYTES = 1 << 20
WINDOW_BYTES = 16 << 20  # in a large team, slices shrink so that a window fits in this
# Above this size, sending fewer bytes between hosts is worth one more round.
HOST_AWARE_BYTES = 512 << 10

# The tree of gather and scatter is wide, since only the root pays for more peers, while every rank
# pays for one more round.
TREE_RADIX = 64
# Only blocks up to this size take that tree. Relaying a larger one would cost more in copies than
# it saves the root in messages.
RELAYED_BYTES = 128 << 10

Messages = Sequence[tuple[int, memoryview]]  # each is a peer and a buffer
Copies = Sequence[tuple[memoryview, memoryview]]  # each is a target and a source
Blocks = Callable[[range], memoryview]  # gives the memory of a run of consecutive blocks


class ReducerProtocol(Protocol):
    """The arithmetic of a reduction. `distributed/_reductions.py` implements it."""

    itemsize: int
    widening: int  # the size of a partial result, in multiples of `itemsize`
    native: tuple[str, str] | None  # the names of MPI's datatype and operation, if it has them

    def fold(
        self,
        into: memoryview,
        parts: Sequence[memoryview],
        ranks: int,
        is_first: bool = True,
        is_last: bool = True,
    ) -> None:
        """Reduce `parts` into `into`, which may be the first of them, in a team of `ranks`.

        The parts are the ranks' own elements if `is_first`, and otherwise partial results. The
        output is the final result if `is_last`, and otherwise a partial one.
        """

    def finish_native(self, total: memoryview, ranks: int) -> None:
        """Finish, in place, the result of MPI's own operation. A mean, for one, is divided here."""


class Transport(Protocol):
    """What moves the messages of a round. `Collectives` implements it."""

    def swap(self, sends: Messages, receives: Messages, copies: Copies = ()) -> None:
        """Send, receive and copy all of these, and wait. Empty messages are left out."""

    def check_received(self) -> None:
        """Raise if a sender may have changed what has arrived, which must then go no further."""


class Scratch:
    """Named buffers that are reused. Taking a name again ends the previous use of its buffer."""

    def __init__(self) -> None:
        self._rooms: dict[str, memoryview] = {}

    def take(self, name: str, length: int) -> memoryview:
        room = self._rooms.get(name)
        if room is None or len(room) < length:
            room = self._rooms[name] = np.empty(length, np.uint8).data
        return room[:length]

    def split(self, name: str, lengths: Iterable[int]) -> tuple[memoryview, list[memoryview]]:
        """Take a buffer, and return it with its consecutive parts of these lengths."""
        edges = [0, *itertools.accumulate(lengths)]
        whole = self.take(name, edges[-1])
        return whole, [whole[start:end] for start, end in itertools.pairwise(edges)]


class RoundCollectives:
    """Collectives in which every rank takes part in every round. Lists of blocks are by rank.

    The transport owns this object, so it is passed to each method. Storing it would make a cycle of
    references.
    """

    def __init__(self, rank: int, size: int, scratch: Scratch, first: tuple[int, ...] = ()) -> None:
        """`first` gives the first rounds radices of their own, to keep them within hosts."""
        self.relays = size > (*first, RADIX)[0]
        self._rank, self._size, self._scratch = rank, size, scratch
        self._schedule = Schedule(rank, size, RADIX, first)
        self._owners = owners(size, RADIX, first)
        self._by_hosts: RoundCollectives | None = None

    def for_length(self, transport: Transport, length: int) -> RoundCollectives:
        """Return the rounds to use for `length` bytes: these, or ones that begin within hosts.

        The first call for a large length is collective: the ranks tell each other their hosts.
        """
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
        """Reduce into the buffer of `root`, or into every rank's if `root` is None.

        That is a reduce-scatter, followed by a gather or an all-gather.
        """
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
        """Fill a block for each rank. This always packs, so use it only where ranks must relay."""
        width = slice_bytes_for(self._size)
        for at in range(0, max(map(len, blocks)), width):
            parts = [blocks[owner][at : at + width] for owner in self._owners]
            packed, places = self._scratch.split("packed", map(len, parts))
            transport.swap((), (), [(places[self._schedule.block], mine[at : at + width])])
            edges = [0, *itertools.accumulate(map(len, parts))]
            move(transport, self._schedule.all_gather, cut(packed, edges))
            transport.swap((), (), list(zip(parts, places, strict=True)))

    def broadcast(self, transport: Transport, buffer: memoryview, root: int) -> None:
        """Broadcast as a scatter and an all-gather. No rank sends more than twice the buffer."""
        rounds = self._schedule.scatter(root) + [
            Round([m for m in sends if m.peer != root], [] if self._rank == root else receives)
            for sends, receives in self._schedule.all_gather
        ]
        for window in pieces(buffer, slice_bytes_for(self._size) * self._size):
            move(transport, rounds, cut(window, self._edges(window, 64)))

    def _edges(self, window: memoryview, itemsize: int) -> range:
        """Return the offsets that cut a window into one block of whole elements for each rank."""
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
        """Reduce-scatter one window, and leave this rank's block of the result in `into`.

        Partial results lie in scratch memory, so `held` is only read.
        """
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
    """Return how many bytes of each of so many blocks go in a window.

    The result is a multiple of 64, so that a slice never splits an element.
    """
    return min(SLICE_BYTES, max(WINDOW_BYTES // blocks // 64, 1) * 64)


def move(transport: Transport, rounds: Sequence[Round], held: Blocks) -> None:
    """Run rounds in which blocks are passed on but not reduced."""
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
    """Return the `Blocks` of a buffer that holds the blocks from number `first` on, side by side.

    `edges` has the offset of every block, and `scale` multiplies them all. A block that reaches
    past the buffer's end comes out short or empty.
    """
    base = edges[first]
    return lambda blocks: buffer[
        (edges[blocks.start] - base) * scale : (edges[blocks.stop] - base) * scale
    ]


def _apart(parts: Sequence[memoryview]) -> Blocks:
    """Return the `Blocks` of separate buffers. It serves only messages of one block each."""
    return lambda blocks: parts[blocks.start]


class TreeCollectives:
    """Collectives that follow a tree from a root. Only the root has a list of blocks, by rank."""

    def __init__(self, rank: int, size: int, scratch: Scratch) -> None:
        self.relays = size > TREE_RADIX
        self._rank, self._size, self._scratch = rank, size, scratch
        self._binary, self._wide = Tree(rank, size, 2), Tree(rank, size, TREE_RADIX)

    def broadcast(self, transport: Transport, buffer: memoryview, root: int) -> None:
        """Broadcast in the fewest messages. A rank sends the whole buffer to each child."""
        rounds = self._binary.scatter(root)
        parent = [message for each in rounds for message in each.receives]
        children = [message for each in rounds for message in each.sends]
        move(transport, [Round([], parent), Round(children, [])], lambda _: buffer)

    def is_relayed(self, block: memoryview) -> bool:
        """Return whether `gather` and `scatter` move this block. The caller moves the others."""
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
        """Send the relayed ones of this rank's `given` blocks, and fill those of its `due` blocks.

        Each block comes with the number of its owner. Only the two ends of a block's path know its
        length, but the ranks in between need it too. So all lengths travel the same paths first.
        """
        size, width = self._size, slice_bytes_for(self._size)
        room = self._scratch.take("lengths", 8 * size)
        lengths = np.frombuffer(room, np.int64)
        lengths[:] = 0
        for owner, block in given:
            lengths[owner] = len(block)
        move(transport, rounds, cut(room, range(0, 8 * (size + 1), 8)))
        lengths[lengths > RELAYED_BYTES] = 0
        for at in range(0, lengths.max(), width):
            edges = [0, *(lengths - at).clip(0, width).cumsum().tolist()]
            held = cut(self._scratch.take("packed", edges[-1]), edges)
            transport.swap((), (), self._paired(held, given, at, width))
            move(transport, rounds, held)
            transport.swap((), (), [pair[::-1] for pair in self._paired(held, due, at, width)])

    def _paired(self, held: Blocks, blocks: Messages, at: int, width: int) -> Copies:
        """Pair a slice of each relayed block with its place in `held`, as (place, slice)."""
        return [
            (held(range(owner, owner + 1)), block[at : at + width])
            for owner, block in blocks
            if self.is_relayed(block)
        ]
