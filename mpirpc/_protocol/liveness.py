"""Works out which ranks are alive, at a cost of about log2(size) messages per rank and period.

Each rank sends heartbeats ("beats") to the ranks 1, 2, 4, ... places after it, which are its
listeners. It hears from the ranks as far before it, which are its subjects. A beat carries all the
news that its sender knows, so news reaches every rank in log2(size) hops, and finds a way around a
frozen rank. The nearest listener is the first to warn of a silent subject. That warning travels as
news too, and keeps the other listeners from repeating it.

A rank with no open team has no thread to send beats. It says so in a last beat, and is then
"resting": its silence draws no warning.

This file holds only the rules. `_mpi/health/monitor.py` supplies the messages, the clock and the
lock.
"""

from __future__ import annotations

from typing import NamedTuple

# How much later each further listener speaks up, which leaves time for the news to reach it.
_STAGGER_SECONDS = 1.5
# A longer gap between two calls of `advance` means that this rank itself was held up.
_LONGEST_INTERVAL = 1.0


class Death(NamedTuple):
    reason: str  # reads well after the rank's name
    is_gone: bool = False  # its process is known to have ended; else it may only be frozen


class News(NamedTuple):
    """Facts about all ranks. They only ever grow, so news can be merged in any order.

    Sets of ranks that can be large are bit masks.
    """

    exited: int  # the ranks whose program has ended
    deserted: dict[int, int]  # by root team: the ranks that exited without closing it cleanly
    died: dict[int, Death]
    warnings: dict[int, int]  # how often each rank has been named as silent


class Beat(NamedTuple):
    number: int  # counts the sender's beats, so that an old one cannot undo a newer one
    # In a last beat before a rest: how many root teams the sender has opened. Otherwise None.
    resting_after: int | None
    news: News


class Liveness:
    """One rank's view of who is alive."""

    def __init__(self, rank: int, size: int, warn_after: float) -> None:
        distances = [1 << power for power in range((size - 1).bit_length())]
        self.rank = rank
        self.size = size
        self.listeners = [(rank + distance) % size for distance in distances]
        self.subjects = [(rank - distance) % size for distance in distances]
        self.news = News(0, {}, {}, {})
        self.version = 0  # grows with the news
        self.opened = 0  # root teams that every rank is known to have opened
        self.quiet = dict.fromkeys(self.subjects, 0.0)  # seconds since each was heard
        self._warn_after = warn_after
        self._beats = 0
        self._latest = dict.fromkeys(self.subjects, Beat(0, 0, self.news))
        # How often each subject had been named as silent when it was last heard from.
        self._old_warnings = dict.fromkeys(self.subjects, 0)

    def beat(self, resting_after: int | None = None) -> Beat:
        """Return the next beat to send to the listeners."""
        self._beats += 1
        return Beat(self._beats, resting_after, self.news)

    def hear(self, subject: int, beat: Beat) -> None:
        """Take in a beat from a subject."""
        self.learn(beat.news)
        self._reset(subject)
        if beat.number > self._latest[subject].number:
            self._latest[subject] = beat

    def learn(self, news: News) -> None:
        """Merge `news` into what this rank knows."""
        old = self.news
        merged = News(
            old.exited | news.exited,
            old.deserted | {k: m | old.deserted.get(k, 0) for k, m in news.deserted.items()},
            news.died | old.died,
            old.warnings | {r: max(n, old.warnings.get(r, 0)) for r, n in news.warnings.items()},
        )
        if merged != old:
            self.news = merged
            self.version += 1

    def exit(self, open_roots: set[int]) -> None:
        """Note that this rank's program has ended, without a clean end of these root teams."""
        me = 1 << self.rank
        self.learn(News(me, dict.fromkeys(open_roots, me), {}, {}))

    def mark_dead(self, rank: int, death: Death) -> None:
        self.learn(News(0, {}, {rank: death}, {}))

    def wake(self) -> None:
        """Start to listen again after a rest. Silence is counted from now."""
        for subject in self.subjects:
            self._reset(subject)

    def has_exited(self, rank: int) -> bool:
        return bool(self.news.exited >> rank & 1)

    def next_alive(self, rank: int) -> int | None:
        """Return the first rank after `rank` that has not died, or None if all others have."""
        later = ((rank + distance) % self.size for distance in range(1, self.size))
        return next((each for each in later if each not in self.news.died), None)

    def all_gone(self) -> bool:
        """Return whether every rank has exited or died."""
        dead = sum(1 << rank for rank in self.news.died)
        return self.news.exited | dead == (1 << self.size) - 1

    def is_resting(self, rank: int) -> bool:
        """Return whether a subject has announced a rest, and no team has been opened since."""
        after = self._latest[rank].resting_after if rank in self._latest else None
        return after is not None and after >= self.opened

    def advance(self, seconds: float, stopped: int | None = None) -> list[int]:
        """Let time pass, and return the subjects that this rank should now warn of as silent.

        A subject is named again each time that its silence has doubled. `stopped` is a rank whose
        process is known to be suspended. It is named even if it is resting.
        """
        named = []
        for place, subject in enumerate(self.subjects):
            if subject in self.news.died or (self.is_resting(subject) and subject != stopped):
                self._reset(subject)
                continue
            self.quiet[subject] += min(seconds, _LONGEST_INTERVAL)
            warnings = self.news.warnings.get(subject, 0)
            patience = self._warn_after * 2 ** (warnings - self._old_warnings[subject])
            if self.quiet[subject] >= patience + place * _STAGGER_SECONDS:
                self.learn(News(0, {}, {}, {subject: warnings + 1}))
                named.append(subject)
        return named

    def _reset(self, subject: int) -> None:
        self.quiet[subject] = 0.0
        self._old_warnings[subject] = self.news.warnings.get(subject, 0)
