"""Decides from whom each rank gets a value of `put`, so that no host sends it more than four times.

The value's owner keeps this object. A rank whose host has the value gets it there. Otherwise one
rank of the host *imports* it from another host, while the host's other ranks wait. Each host that
has the value makes four *offers*, and each import uses up the oldest offer. So the hosts form a
tree in the order of their asking, and a host that never asks has no part in it.

An import that fails gives its offer back. If the hosts that have offers left are all lost, the
owner's host makes another. So only failures make a host send more than four times.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import NamedTuple

OFFERS = 4


class Move(NamedTuple):
    """An order for a rank to get the value from the source, another rank."""

    rank: int
    source: int


class Spread:
    """Each method returns the moves to start. Report a move's end with `arrive` or `drop`."""

    def __init__(self, owner: int, host: str) -> None:
        self._owners_host = host
        self._hosts = {owner: host}  # of each rank that has the value, or has asked for it
        self._holders = {host: [owner]}  # by host, the ranks that have it
        self._waiting: dict[str, list[int]] = {}  # by host, those that have asked and have no move
        self._unserved: OrderedDict[str, None] = OrderedDict()  # the hosts that need an import
        self._imports: dict[str, tuple[int, str]] = {}  # by host: its rank, and the sending host
        self._offers = deque([host] * OFFERS)

    def ask(self, rank: int, host: str) -> list[Move]:
        """A rank wants the value. Asking again changes nothing, unless it has been dropped."""
        if rank in self._hosts:
            return []
        self._hosts[rank] = host
        self._waiting.setdefault(host, []).append(rank)
        return self._advance(host)

    def arrive(self, rank: int) -> list[Move]:
        """A rank has got the value."""
        host = self._hosts[rank]
        self._holders.setdefault(host, []).append(rank)
        if self._end_import(rank, host) is not None:
            self._offers += [host] * OFFERS
        return self._advance(host)

    def drop(self, rank: int) -> list[Move]:
        """Forget a rank whose move has failed, or that has the value and is lost."""
        if (host := self._hosts.pop(rank, None)) is None:
            return []
        if rank in self._holders.get(host, ()):
            self._holders[host].remove(rank)
        if (sender := self._end_import(rank, host)) is not None:
            self._offers.appendleft(sender)
        return self._advance(host)

    def _end_import(self, rank: int, host: str) -> str | None:
        """If the rank was importing the value, return the host that was sending it."""
        if host in self._imports and self._imports[host][0] == rank:
            return self._imports.pop(host)[1]
        return None

    def _advance(self, changed: str) -> list[Move]:
        moves = []
        if holders := self._holders.get(changed):
            self._unserved.pop(changed, None)
            moves = [Move(rank, holders[0]) for rank in self._waiting.pop(changed, ())]
        elif self._waiting.get(changed) and changed not in self._imports:
            self._unserved[changed] = None
        while self._unserved and (self._offers or not self._imports):
            sender = self._offers.popleft() if self._offers else self._owners_host
            if holders := self._holders[sender]:
                host, _ = self._unserved.popitem(last=False)
                rank = self._waiting[host].pop(0)
                self._imports[host] = rank, sender
                moves.append(Move(rank, holders[0]))
        return moves
