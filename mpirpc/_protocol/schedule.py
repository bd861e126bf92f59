"""Who sends which blocks to whom in a collective, in a logarithmic number of rounds.

The data is cut into blocks, and each rank owns one. In each round of a reduce-scatter, a set of
ranks splits into up to `radix` parts. Every rank keeps the blocks of its own part, and hands those
of each other part to one rank there. The parts then go on separately, until each is a single rank.
With four ranks and a radix of 2:

    round 1   parts {0, 2} and {1, 3}      0 <-> 1 and 2 <-> 3 swap half of the blocks
    round 2   parts {0} {2} and {1} {3}    0 <-> 2 and 1 <-> 3 swap one block

With up to `radix` ranks, that is a single round of direct exchange. An all-gather is the same
rounds backwards. A scatter and a gather take only those paths that lead from or to the root.

A part takes every `radix`-th rank. So the first round, which moves the most data, is between
neighbouring ranks. The first rounds may have radices of their own, to keep them within hosts.

Blocks are not numbered by rank, but by their place in `owners`. In that order the blocks of any
part lie side by side, and so fit in one message.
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
    """One rank's messages in one round. It has at most one to and one from each peer."""

    sends: Sequence[BlockMessage]
    receives: Sequence[BlockMessage]


class _Partition(NamedTuple):
    """How one round splits the set of ranks that this rank is in."""

    parts: list[range]  # the ranks of each part
    blocks: list[range]  # the blocks that each part owns
    mine: int  # the index of this rank's part


def within_hosts(hosts: Sequence[int], radix: int) -> tuple[int, ...]:
    """Return the radices of first rounds that stay within hosts, given each rank's host.

    The result is empty unless each host but the last has the same number of consecutive ranks.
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
    """Return the rank that owns each block. `first` has the radices of the first rounds."""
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
        self.block = start  # the number of this rank's own block
        # The blocks of which this rank holds a partial result after each round of reduce-scatter.
        self.kept = [partition.blocks[partition.mine] for partition in self._partitions]
        self.reduce_scatter = [self._round(partition) for partition in self._partitions]
        self.all_gather = _backwards(self.reduce_scatter)

    def scatter(self, root: int) -> list[Round]:
        """Return this rank's rounds: unless it is the root it receives once, and then it sends."""
        rounds, holder = [], root  # the rank that has the blocks of our current set of ranks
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
        """Return this rank's messages in one round of a reduce-scatter."""
        parts, blocks, mine = partition
        row = parts[mine].index(self.rank)
        # Start from the part after this one, so that not all send to the first part at once.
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
    """The paths of a scatter in which each part's ranks are consecutive, so that few leave a host.

    In a `Schedule`, a part has consecutive blocks and scattered ranks. So this is a `Schedule` in
    which ranks and blocks have changed places. Here each rank owns the block with its own number.
    """

    def __init__(self, rank: int, size: int, radix: int) -> None:
        self._owners = owners(size, radix)
        self._rank_of = sorted(range(size), key=self._owners.__getitem__)
        self._schedule = Schedule(self._owners[rank], size, radix)

    def scatter(self, root: int) -> list[Round]:
        def translated(messages: Sequence[BlockMessage]) -> list[BlockMessage]:
            return [BlockMessage(self._rank_of[peer], blocks) for peer, blocks in messages]

        rounds = self._schedule.scatter(self._owners[root])
        return [Round(translated(sends), translated(receives)) for sends, receives in rounds]

    def gather(self, root: int) -> list[Round]:
        return _backwards(self.scatter(root))


def _parts(ranks: range, radix: int) -> list[range]:
    return [ranks[first::radix] for first in range(min(radix, len(ranks)))]


def _counterpart(parts: list[range], part: int, row: int, other: int) -> int:
    """Return the rank of part `other` to which the rank `parts[part][row]` sends.

    That is normally the rank in the same row. The last rank of a longer part has nobody in its row,
    and such ranks are spread over the other rows.
    """
    ranks = parts[other]
    return ranks[row if row < len(ranks) else part % len(ranks)]


def _backwards(rounds: Sequence[Round]) -> list[Round]:
    return [Round(each.receives, each.sends) for each in reversed(rounds)]
