"""Who keeps an RRef's value alive: indirect reference counting.

A rank that holds an RRef remembers who gave it, its parent, and counts its own handles together
with the copies that it passed on. At zero it sends its parent one release. A rank that gets a copy
of one that it has releases that copy at once, so parents form a tree below the owner, who frees the
value at zero. No message is acknowledged. They may arrive in any order, except that a creator's
release must not overtake its own `remote` call.
"""

from __future__ import annotations

from collections import defaultdict


class Ownership:
    """One rank's counts."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._counts: dict[int, int] = {}
        self._parents: dict[int, int] = {}  # only for values that others own
        self.releases: defaultdict[int, list[int]] = defaultdict(list)  # to be sent, by rank

    @property
    def owned(self) -> int:
        return len(self._counts) - len(self._parents)

    @property
    def held(self) -> int:
        return len(self._parents)

    def owned_counts(self) -> dict[int, int]:
        """For each value that this rank owns, its handles here and the copies that it lent."""
        return {at: n for at, n in self._counts.copy().items() if at not in self._parents}

    def create(self, rref_id: int, owner: int) -> None:
        """This rank makes the first handle."""
        self._counts[rref_id] = 1
        if owner != self._rank:
            self._parents[rref_id] = owner

    def creation_arrived(self, rref_id: int, creator: int) -> bool:
        """A `remote` call arrived. A copy of its RRef may have come first.

        False if nobody can reach the value: this rank made the call, and has dropped the RRef.
        """
        if creator != self._rank:
            self._counts[rref_id] = self._counts.get(rref_id, 0) + 1
        return rref_id in self._counts

    def lend(self, rref_id: int) -> None:
        """A copy leaves in a message."""
        self._counts[rref_id] += 1

    def receive(self, rref_id: int, owner: int, sender: int) -> None:
        """A copy arrived, and becomes a handle."""
        count = self._counts.get(rref_id, 0)
        self._counts[rref_id] = count + 1
        if count or owner == self._rank:
            self.releases[sender].append(rref_id)
        else:
            self._parents[rref_id] = sender

    def release(self, rref_id: int) -> bool:
        """A handle died here, or a release arrived. True if this rank must free the value."""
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
