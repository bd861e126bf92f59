"""Collectives with a root, whose data takes a tree of `_protocol/schedule.py`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mpirpc._mpi.transfer.rounds import Blocks, Copies, Link, Messages, Scratch, cut, move, step_of
from mpirpc._protocol.schedule import Round, Tree

# For gather and scatter. Only the root pays for more peers, and all pay for one more round.
RADIX = 64
# Relaying a larger block would copy it more, and save the root few messages.
RELAYED_BYTES = 128 << 10


class Trees:
    """Only the root has a list of blocks, which is by rank."""

    def __init__(self, rank: int, size: int, scratch: Scratch) -> None:
        self.relays = size > RADIX
        self._rank, self._size, self._scratch = rank, size, scratch
        self._binary, self._wide = Tree(rank, size, 2), Tree(rank, size, RADIX)

    def broadcast(self, link: Link, buffer: memoryview, root: int) -> None:
        """The fewest messages, but the root sends the whole buffer to each of its children."""
        rounds = self._binary.scatter(root)
        parent = [message for each in rounds for message in each.receives]
        children = [message for each in rounds for message in each.sends]
        move(link, [Round([], parent), Round(children, [])], lambda _: buffer)

    def is_relayed(self, block: memoryview) -> bool:
        """Whether `gather` and `scatter` move this block. The caller moves the others."""
        return self.relays and len(block) <= RELAYED_BYTES

    def gather(self, link: Link, mine: memoryview, blocks: Sequence[memoryview], root: int) -> None:
        if self.relays:
            self._relay(link, self._wide.gather(root), [(self._rank, mine)], [*enumerate(blocks)])

    def scatter(
        self, link: Link, blocks: Sequence[memoryview], mine: memoryview, root: int
    ) -> None:
        if self.relays:
            self._relay(link, self._wide.scatter(root), [*enumerate(blocks)], [(self._rank, mine)])

    def _relay(self, link: Link, rounds: Sequence[Round], given: Messages, due: Messages) -> None:
        """Move the small ones of the blocks `given` here, and fill those `due` here, by owner.

        Only the two ends of a block's path know its length, so the lengths take the paths first.
        """
        size, step = self._size, step_of(self._size)
        room = self._scratch.take("lengths", 8 * size)
        lengths = np.frombuffer(room, np.int64)
        lengths[:] = 0
        for owner, block in given:
            lengths[owner] = len(block)
        move(link, rounds, cut(room, range(0, 8 * (size + 1), 8)))
        for owner, block in due:
            if (length := lengths[owner]) != len(block):
                raise BufferError(
                    f"the ranks disagree on a size: for rank {owner} of the group, {length:,} "
                    f"bytes were sent and {len(block):,} expected"
                )
        lengths[lengths > RELAYED_BYTES] = 0
        for at in range(0, lengths.max(), step):
            edges = [0, *(lengths - at).clip(0, step).cumsum().tolist()]
            held = cut(self._scratch.take("packed", edges[-1]), edges)
            link.swap((), (), self._paired(held, given, at, step))
            move(link, rounds, held)
            link.swap((), (), [pair[::-1] for pair in self._paired(held, due, at, step)])

    def _paired(self, held: Blocks, blocks: Messages, at: int, step: int) -> Copies:
        """A window of each relayed block, after its place among those `held`."""
        return [
            (held(range(owner, owner + 1)), block[at : at + step])
            for owner, block in blocks
            if self.is_relayed(block)
        ]
