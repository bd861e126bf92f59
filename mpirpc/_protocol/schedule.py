"""Who sends which blocks to whom in a collective, in a logarithmic number of rounds.

Each rank owns one block. In each round of a reduce-scatter, a set of ranks splits into up to
`radix` parts, and every rank hands each other part's blocks to one rank of that part. The parts
then go on apart, until each is one rank. The other collectives take the same paths, or some of
them, in either direction. Up to `radix` ranks, that is one round of direct exchange.

A part takes every `radix`-th rank. So the first round, which moves the most, is between
neighbouring ranks. The first rounds may have radices of their own, to keep them within hosts.

Blocks are numbered by their place in `owners`, where those of a part lie side by side.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class BlockMessage(NamedTuple):
    peer: int
    blocks: range


class Round(NamedTuple):
    """One rank's messages. Two ranks have at most one in each direction."""

    sends: Sequence[BlockMessage]
    receives: Sequence[BlockMessage]


class _Partition(NamedTuple):
    parts: list[range]  # of ranks
    blocks: list[range]  # those of each part
    mine: int  # this rank's part


def within_hosts(hosts: Sequence[int], radix: int) -> tuple[int, ...]:
    """The radices of first rounds that stay within hosts, given each rank's host.

    There are none unless each host but the last has the same number of consecutive ranks.
    """
    *runs, last = (len(list(run)) for _, run in itertools.groupby(hosts))
    if len(set(runs)) != 1 or last > runs[0]:
        return ()
    radices, left = [], runs[0]
    while (factor := next(each for each in range(radix, 0, -1) if not left % each)) > 1:
        radices.append(factor)
        left //= factor
    return tuple(radices)


@functools.lru_cache(maxsize=16)
def owners(size: int, radix: int, first: tuple[int, ...] = ()) -> tuple[int, ...]:
    """The rank that owns each block."""
    parts, radices = [range(size)], iter(first)
    while len(parts) < size:
        count = next(radices, radix)
        parts = [part for ranks in parts for part in _parts(ranks, count)]
    return tuple(part[0] for part in parts)


class Schedule:
    """One rank's rounds. Ranks differ in how many they have, but each has at least one."""

    def __init__(self, rank: int, size: int, radix: int, first: tuple[int, ...] = ()) -> None:
        self.rank, self.size = rank, size
        self._partitions: list[_Partition] = []
        ranks, start, radices = range(size), 0, iter(first)
        while len(ranks) > 1 or not self._partitions:
            count = next(radices, radix)
            parts, blocks, mine = _parts(ranks, count), [], ranks.index(rank) % count
            for part in parts:
                blocks.append(range(start, start := start + len(part)))
            self._partitions.append(_Partition(parts, blocks, mine))
            ranks, start = parts[mine], blocks[mine].start
        self.block = start  # this rank's own
        # The blocks of which this rank holds a partial result after each round of reduce-scatter.
        self.kept = [partition.blocks[partition.mine] for partition in self._partitions]
        self.reduce_scatter = [self._round(partition) for partition in self._partitions]
        self.all_gather = _backwards(self.reduce_scatter)

    def scatter(self, root: int) -> list[Round]:
        """A rank receives once, unless it is the root, and then passes on what is not its own."""
        rounds, holder = [], root
        for (parts, blocks, mine), whole in zip(self._partitions, self.reduce_scatter, strict=True):
            if holder == self.rank:
                rounds.append(Round(whole.sends, []))
            elif holder not in parts[mine]:
                sender = holder
                its_part = next(at for at, part in enumerate(parts) if sender in part)
                holder = _counterpart(parts, its_part, parts[its_part].index(sender), mine)
                if holder == self.rank:
                    rounds.append(Round([], [BlockMessage(sender, blocks[mine])]))
        return rounds

    def gather(self, root: int) -> list[Round]:
        return _backwards(self.scatter(root))

    def _round(self, partition: _Partition) -> Round:
        parts, blocks, mine = partition
        row = parts[mine].index(self.rank)
        # From the part after this one, so that all do not send to the first at once.
        others = [*range(mine + 1, len(parts)), *range(mine)]
        sends = [
            BlockMessage(_counterpart(parts, mine, row, other), blocks[other]) for other in others
        ]
        receives = [
            BlockMessage(parts[other][its_row], blocks[mine])
            for other in sorted(others)
            for its_row in sorted({row, len(parts[mine])})
            if its_row < len(parts[other])
            and _counterpart(parts, other, its_row, mine) == self.rank
        ]
        return Round(sends, receives)


class Tree:
    """The paths of a scatter in which a part's ranks are consecutive, so that few leave a host.

    That is a `Schedule` with ranks and blocks changing places. Each rank's block has its number.
    """

    def __init__(self, rank: int, size: int, radix: int) -> None:
        self._owners = owners(size, radix)
        self._rank_of = sorted(range(size), key=self._owners.__getitem__)
        self._schedule = Schedule(self._owners[rank], size, radix)

    def scatter(self, root: int) -> list[Round]:
        return [
            Round(
                *(
                    [BlockMessage(self._rank_of[peer], blocks) for peer, blocks in side]
                    for side in it
                )
            )
            for it in self._schedule.scatter(self._owners[root])
        ]

    def gather(self, root: int) -> list[Round]:
        return _backwards(self.scatter(root))


def _parts(ranks: range, radix: int) -> list[range]:
    return [ranks[first::radix] for first in range(min(radix, len(ranks)))]


def _counterpart(parts: list[range], part: int, row: int, other: int) -> int:
    """To whom the rank `parts[part][row]` sends in another part.

    The last rank of a longer part has nobody in its row. Those ranks spread over the other rows.
    """
    ranks = parts[other]
    return ranks[row if row < len(ranks) else part % len(ranks)]


def _backwards(rounds: Sequence[Round]) -> list[Round]:
    return [Round(each.receives, each.sends) for each in reversed(rounds)]
