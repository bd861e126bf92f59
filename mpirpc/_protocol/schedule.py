"""Who sends which blocks to whom in a collective, in a logarithmic number of rounds.

Each rank owns one block. In each round of a reduce-scatter, a set of ranks splits into up to
`radix` parts, and every rank hands each other part's blocks to one rank of that part. The parts
then go on apart, until each is one rank. The other collectives take the same paths, or some of
them, in either direction. Up to `radix` ranks, that is one round of direct exchange.

A part takes every `radix`-th rank. So the first round, which moves the most, is between
neighbouring ranks, and those usually share a host.

Blocks are numbered by their place in `owners`, where those of a part lie side by side.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple


class Message(NamedTuple):
    peer: int
    blocks: range


class Round(NamedTuple):
    """One rank's messages. Two ranks have at most one in each direction."""

    sends: Sequence[Message]
    receives: Sequence[Message]


class _Split(NamedTuple):
    parts: list[range]  # of ranks
    blocks: list[range]  # those of each part
    mine: int  # this rank's part


@functools.lru_cache(maxsize=16)
def owners(size: int, radix: int) -> tuple[int, ...]:
    """The rank that owns each block."""

    def of(ranks: range) -> list[int]:
        if len(ranks) <= radix:
            return list(ranks)
        return [rank for part in _parts(ranks, radix) for rank in of(part)]

    return tuple(of(range(size)))


class Schedule:
    """One rank's rounds. Ranks differ in how many they have, but each has at least one."""

    def __init__(self, rank: int, size: int, radix: int) -> None:
        self.rank, self.size, self.radix = rank, size, radix
        self._splits: list[_Split] = []
        ranks, start = range(size), 0
        while len(ranks) > 1 or not self._splits:
            parts, blocks, mine = _parts(ranks, radix), [], ranks.index(rank) % radix
            for part in parts:
                blocks.append(range(start, start := start + len(part)))
            self._splits.append(_Split(parts, blocks, mine))
            ranks, start = parts[mine], blocks[mine].start
        self.block = start  # this rank's own
        # The blocks of which this rank holds a partial result after each round of reduce-scatter.
        self.kept = [split.blocks[split.mine] for split in self._splits]
        self.reduce_scatter = [self._round(split) for split in self._splits]
        self.all_gather = _backwards(self.reduce_scatter)

    def scatter(self, root: int) -> list[Round]:
        """A rank receives once, unless it is the root, and then passes on what is not its own."""
        rounds, holder = [], root
        for (parts, blocks, mine), whole in zip(self._splits, self.reduce_scatter, strict=True):
            if holder == self.rank:
                rounds.append(Round(whole.sends, []))
            elif holder not in parts[mine]:
                sender = holder
                its_part = next(at for at, part in enumerate(parts) if sender in part)
                holder = _counterpart(parts, its_part, parts[its_part].index(sender), mine)
                if holder == self.rank:
                    rounds.append(Round([], [Message(sender, blocks[mine])]))
        return rounds

    def gather(self, root: int) -> list[Round]:
        return _backwards(self.scatter(root))

    def _round(self, split: _Split) -> Round:
        parts, blocks, mine = split
        row = parts[mine].index(self.rank)
        # From the part after this one, so that all do not send to the first at once.
        others = [*range(mine + 1, len(parts)), *range(mine)]
        sends = [Message(_counterpart(parts, mine, row, other), blocks[other]) for other in others]
        receives = [
            Message(parts[other][its_row], blocks[mine])
            for other in sorted(others)
            for its_row in sorted({row, len(parts[mine])})
            if its_row < len(parts[other])
            and _counterpart(parts, other, its_row, mine) == self.rank
        ]
        return Round(sends, receives)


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
