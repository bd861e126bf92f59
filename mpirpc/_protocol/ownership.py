"""Decides when an RRef's value may be freed, by indirect reference counting.

With a single count on the owner, a rank that passes an RRef on would have to tell the owner, and
wait for its acknowledgement before dropping its own copy. Otherwise a decrement could overtake an
increment, and free a value that is still in use.

Here each rank has its own count instead: its local handles, plus the copies that it has passed on.
It also remembers its parent, the rank from which it first got the RRef. When its count reaches
zero, it sends one release to that parent. A rank that receives an RRef which it holds already
releases the new copy at once. So the parents form a tree with the owner at the root, and the owner
frees the value when its own count reaches zero.

No message is acknowledged. Messages may arrive in any order, with one exception: the release from
the rank that called `remote` must not overtake that call.
"""

from __future__ import annotations

from collections import defaultdict


class Ownership:
    """One rank's counts, by the id of the RRef."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._counts: dict[int, int] = {}
        self._parents: dict[int, int] = {}  # only for values that other ranks own
        self.releases: defaultdict[int, list[int]] = defaultdict(list)  # yet to be sent, by parent

    def __contains__(self, rref_id: int) -> bool:
        return rref_id in self._counts

    @property
    def owned(self) -> int:
        """The number of values that this rank owns."""
        return len(self._counts) - len(self._parents)

    @property
    def held(self) -> int:
        """The number of other ranks' values that this rank keeps alive."""
        return len(self._parents)

    def owned_counts(self) -> dict[int, int]:
        """Return, for each value that this rank owns, its handles here plus the copies lent."""
        return {at: n for at, n in self._counts.copy().items() if at not in self._parents}

    def create(self, rref_id: int, owner: int) -> None:
        """Count the first handle of an RRef that this rank creates."""
        self._counts[rref_id] = 1
        if owner != self._rank:
            self._parents[rref_id] = owner

    def creation_arrived(self, rref_id: int, creator: int) -> bool:
        """On the owner, count the creator's handle as its `remote` call arrives.

        A copy of the RRef may have arrived first. Return False if nobody can reach the value, which
        happens when this rank made the call itself and has dropped the RRef already.
        """
        if creator != self._rank:
            self._counts[rref_id] = self._counts.get(rref_id, 0) + 1
        return rref_id in self._counts

    def lend(self, rref_id: int) -> None:
        """Count a copy that leaves this rank in a message."""
        self._counts[rref_id] += 1

    def receive(self, rref_id: int, owner: int, sender: int) -> None:
        """Count a copy that has arrived in a message, and becomes a handle here."""
        count = self._counts.get(rref_id, 0)
        self._counts[rref_id] = count + 1
        if count or owner == self._rank:
            self.releases[sender].append(rref_id)
        else:
            self._parents[rref_id] = sender

    def release(self, rref_id: int) -> bool:
        """Note that a handle has died here, or that a release has arrived.

        Return True if this rank is the owner, and must now free the value.
        """
        count = self._counts[rref_id] - 1
        if count:
            self._counts[rref_id] = count
            return False
        del self._counts[rref_id]
        parent = self._parents.pop(rref_id, None)
        if parent is not None:
            self.releases[parent].append(rref_id)
        return parent is None

    def take_releases(self) -> dict[int, list[int]]:
        releases, self.releases = self.releases, defaultdict(list)
        return releases

    def check_invariants(self) -> None:
        assert all(count > 0 for count in self._counts.values())
        assert self._parents.keys() <= self._counts.keys()
        assert self._rank not in self._parents.values()
