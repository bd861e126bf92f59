"""A replica's side: pin a version, match it against the state, receive it, and later apply it."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

import mpirpc
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._process import launcher
from mpirpc._process.interrupts import uninterruptible
from mpirpc._protocol.versions import Reader
from mpirpc._public import exported_by
from mpirpc._state import gc_pause, in_use
from mpirpc._state.match import Match
from mpirpc._state.mismatch import Findings, Mismatches
from mpirpc._state.participants import Participants, agreed
from mpirpc._state.source import Read
from mpirpc._text import log
from mpirpc.errors import DeadlineError, MpirpcError, StateMismatchError
from mpirpc.rpc.internal import Worker, error_of
from mpirpc.weights import _source, _store
from mpirpc.weights._filled import imprint
from mpirpc.weights._side import Side
from mpirpc.weights._source import HostSlots, PieceBatch, Received, Relay, Version, Wants
from mpirpc.weights._store import Absent, Held, Outline, VersionInfo, VersionStore

_POLL_SECONDS = 1.0  # how long a publisher's handler waits for a version
_UNKNOWN_SECONDS = 30.0  # a name that is unknown for so long draws a warning

_numbers = itertools.count()


class _Batches(NamedTuple):
    """The calls that bring this rank's pieces. They serve every version that has this `token`."""

    token: str
    wants: Wants
    batches: list[PieceBatch]
    digest: bytes  # of the wants


class _LeftOut(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    sentence: str


class _Shortcut(NamedTuple):
    """What a pull passes from its fetch to its apply."""

    match: Match
    slots: HostSlots  # which keep the publishers from writing to the views
    views: dict[int, Sequence[torch.Tensor]]  # by the number of their batch


class _Fetch:
    """One rank's part in one `fetch`. Its public methods are the phases.

    A pull applies the version at once, so it can use this object's match again, and can leave in
    shared memory the batches that lie there. An `Update` may wait for any length of time, while its
    state changes and its publisher closes. So it gets copies, and matches again.
    """

    version: Version
    batches: _Batches
    received: Received | None = None
    shortcut: _Shortcut | None = None  # only in a pull

    def __init__(
        self, subscriber: Subscriber, state: Any, at_least: int | None, is_pull: bool
    ) -> None:
        self.local_state = subscriber._side.local_state(state)
        self.held: Held | None = None  # the version that the state holds
        self._subscriber, self.state = subscriber, state
        self._at_least, self._is_pull = at_least, is_pull

    def ask(self) -> tuple[int | None, Held | None, str]:
        """Return the least version to wait for, the one held, and the known outline's token."""
        subscriber = self._subscriber
        at_least = None if self._at_least is None else operator.index(self._at_least)
        with subscriber._applying:
            held, timeout = subscriber._held, subscriber._side.rpc_timeout
            # A version that is too old is of no use, whether or not the state still holds it.
            will_do = held is not None and (at_least is None or held.version >= at_least)
            if will_do and subscriber._imprint == imprint(self.state, timeout):
                self.held = held
        return at_least, self.held, subscriber._outline[0] if subscriber._outline else ""

    @gc_pause.paused()
    def match(self, info: VersionInfo) -> tuple[Findings, bytes]:
        """Match the state against a version. Also return a digest of the pieces that it wants."""
        subscriber, side = self._subscriber, self._subscriber._side
        self._deadline = time.monotonic() + side.timeout
        if info.outline is not None:
            subscriber._outline = info.token, info.outline
        assert subscriber._outline is not None
        self.version = Version(subscriber._name, info, subscriber._outline[1], side.rpc_timeout)
        match = Match(self.version, self.local_state)
        match.run()
        wants, known = _source.wants_of(match.reads), subscriber._batches
        if known is None or known[:2] != (info.token, wants):
            digest = xxhash.xxh3_128_digest(repr(wants).encode(errors="backslashreplace"))
            batches = _source.batches(self.version.outline, wants, side.position / len(side.ranks))
            subscriber._batches = known = _Batches(info.token, wants, batches, digest)
        self.batches = known
        contents = info.token, info.version, known.digest
        self.received = subscriber._received = Received(contents, known.batches, info.addresses)
        _source.kept[subscriber._reader] = self.received
        if self._is_pull:
            self.shortcut = _Shortcut(match, HostSlots(info.addresses), {})
        findings = Findings.of(match)
        findings.mismatched.extend(_overlaps(match.reads))
        return findings, known.digest

    def receive(self, relay: Reader | None) -> None:
        assert self.received is not None
        self._take_from_host(self.received)
        via = relay and Relay(relay, relay.workers[self.local_state.position])
        name, slot = self.version.path, self.version.info.slot
        _source.receive(self.received, name, slot, self.batches.batches, via, self._deadline)
        self.version.is_fetched = True

    @gc_pause.paused()
    def _take_from_host(self, received: Received) -> None:
        slots = self.shortcut.slots if self.shortcut else HostSlots(received.addresses)
        for number, batch in enumerate(received.batches):
            if self.shortcut is None:
                pieces = received.pieces[number] = slots.copies(batch)
            elif pieces := slots.views(batch):
                self.shortcut.views[number] = pieces
            if pieces:
                received.arrivals[number].set()

    def close(self) -> None:
        if self.received is not None:
            self.received.finish()


@exported_by("mpirpc.weights")
class Subscriber:
    """Fetches versions for one replica. Every rank of `comm` makes one, after `init_rpc`.

    Args:
        source: The first publishing worker's name, id or `WorkerInfo`.
        name: The publisher's name.
        comm: The replica's ranks: an mpi4py communicator, a process group or a list of ranks.
        strict: If False, keys that only one side has are left out, and a warning names them. A
            wrong shape is still an error.
        timeout: Seconds for each wait, for a version, the other ranks or the data; None for no
            limit.

    Raises:
        ValueError: `comm` or `timeout` is invalid, or the ranks disagree.
        DeadlineError, WorkerLostError: A rank did not take part in time, or has gone.
        MpirpcError: RPC is not running, or there is no such worker.
    """

    def __init__(
        self,
        source: Worker,
        name: str = "weights",
        *,
        comm: Any,
        strict: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._source, self._name, self._strict = mpirpc.get_worker_info(source), name, strict
        self._side = side = Side(f"a subscriber to {name!r}", comm, timeout)
        self._applying = threading.Lock()  # guards the next three
        self._held: Held | None = None
        self._imprint: object = None  # of the state that got that version, just afterwards
        self._applied = -1  # the number of the fetch that brought it
        self._fetches = itertools.count()
        self._attempt = 0  # counts the fetches that this rank has led, with those that failed
        self._outline: tuple[str, Outline] | None = None  # with its token
        self._batches: _Batches | None = None
        self._received: Received | None = None  # kept for later replicas
        self._left_out = ""  # what the last warning said
        self._warn_at = time.monotonic() + _UNKNOWN_SECONDS
        # A wait for a version that is this long draws a warning. Each warning doubles it, so a
        # trainer whose steps are slow causes only a few.
        self._patience = launcher.warn_after()
        claims = side.allgather(((self._source.name, name, strict), next(_numbers)))
        by_rank = zip(side.ranks, claims, strict=True)
        agreed("source, name and strict", {rank: claim for rank, (claim, _) in by_rank})
        self._reader = Reader(tuple(side.workers), claims[0][1])

    @property
    def version(self) -> int | None:
        """The version that this rank last applied, or None."""
        return self._held.version if self._held else None

    def pull(self, state: Any, at_least: int | None = None) -> int | None:
        """Fetch the newest version and apply it. Every rank of `comm` calls this.

        Args:
            state, at_least: As in `fetch`.

        Returns:
            The version that this state now holds, or None if it holds none.

        Raises:
            Exception: As in `fetch` and `Update.apply`.
        """
        own = _Fetch(self, state, at_least, is_pull=True)
        try:
            if (update := self._fetch(own)) is None:
                return own.held.version if own.held else None
            update._apply(own.shortcut)
            return update.version
        finally:
            own.shortcut = None  # or an error's traceback would hold the publishers' memory

    def fetch(self, state: Any, at_least: int | None = None) -> Update | None:
        """Bring this rank's part of the newest version into spare memory, and change nothing.

        Every rank of `comm` calls this, and either all raise or none does.

        Args:
            state: What the version is for: a module, or a dict of tensors and `Region`s.
            at_least: First wait for this version or a later one. Without it there is no such wait.

        Returns:
            The update. None if the state holds the newest version, or none is on offer.

        Raises:
            StateMismatchError: Keys or shapes differ from those published.
            DeadlineError: The version never came, or its data or a rank took too long.
            WorkerLostError: A publishing worker, or a rank of the replica, has gone.
            ValueError: The ranks disagree on `at_least`, or a cast would overflow.
            MpirpcError: The publisher was closed before `at_least`, or an earlier call was cut
                short.
        """
        return self._fetch(_Fetch(self, state, at_least, is_pull=False))

    def _fetch(self, own: _Fetch) -> Update | None:
        left_out = self._side.run(Subscriber.fetch, own, self._direct)
        if left_out is None:
            return None
        if left_out.sentence not in ("", self._left_out) and self._side.position == 0:
            log.warning("a subscriber to %r leaves keys out: %s", self._name, left_out.sentence)
        self._left_out = left_out.sentence
        return Update(self, own, left_out)

    def _direct(self, participants: Participants[_Fetch]) -> _LeftOut | None:
        """Lead a fetch. Return None if there is nothing to fetch."""
        replies = participants.each("ask")
        at_least = agreed("at_least", {rank: reply[0] for rank, reply in replies.items()})
        _, held, tokens = zip(*replies.values(), strict=True)
        oldest = None if None in held or len({it.origin for it in held}) > 1 else min(held)
        self._attempt += 1
        info = self._pin(at_least, oldest, tokens[0] if len(set(tokens)) == 1 else "")
        if info is None:
            return None
        try:
            left_out = self._match_and_receive(participants, info)
        except BaseException:
            with contextlib.suppress(MpirpcError):
                arguments = (self._name, VersionStore.release, self._reader, self._attempt)
                mpirpc.rpc_async(self._source, _store.on_store, arguments).add_done_callback(
                    error_of
                )
            raise
        if not self._on_store(VersionStore.release, self._reader, self._attempt):
            raise DeadlineError(
                f"version {info.version} of {self._name!r} was withdrawn while it was being "
                "fetched: that took longer than the subscriber's timeout, or the publisher was "
                "closed"
            )
        return left_out

    def _match_and_receive(self, participants: Participants[_Fetch], info: VersionInfo) -> _LeftOut:
        replies = participants.each("match", info)
        version = participants.own.version
        findings = {rank: found for rank, (found, _) in replies.items()}
        found = Mismatches(version, findings, participants.name)
        if found.mismatched or (found and self._strict) or found.why_never():
            raise found.error(_heading(version))
        wants = xxhash.xxh3_128_digest(b"".join(digest for _, digest in replies.values()))
        relay = self._on_store(VersionStore.route, self._reader, info.version, wants)
        participants.each("receive", relay)
        return _LeftOut(list(found.missing), found.unexpected, found.left_out())

    def _pin(self, at_least: int | None, held: Held | None, token: str) -> VersionInfo | None:
        """Pin the newest version, waiting for `at_least` if need be. None if there is no newer."""
        seconds, limit = self._side.timeout, self._side.rpc_timeout
        deadline, source = (began := time.monotonic()) + seconds, self._source.name
        while True:
            arguments = (self._name, self._reader, self._attempt, at_least, held, seconds, token)
            found = mpirpc.rpc_sync(self._source, _store.offer, arguments, timeout=limit)
            if not isinstance(found, Absent):
                return found
            now = time.monotonic()
            if found.is_unknown and now > self._warn_at:
                self._warn_at = math.inf
                log.warning("a subscriber to %r asks %s, but %s", self._name, source, found.why)
            if at_least is None or (held and held.version >= at_least and not found.is_replaced):
                return None
            problem = f"version {at_least} of {self._name!r} from {source}"
            if found.is_final:
                raise MpirpcError(f"there will be no {problem}: {found.why}")
            if now >= deadline:
                raise DeadlineError(f"waited {seconds:g} s for {problem}: {found.why}")
            if now - began > self._patience and not found.is_unknown:
                log.warning(
                    "a subscriber has waited %g s for %s: %s", self._patience, problem, found.why
                )
                self._patience *= 2
            if found.is_unknown:
                time.sleep(min(0.02, deadline - now))
            else:
                self._on_store(
                    VersionStore.await_version, at_least, min(_POLL_SECONDS, (deadline - now) / 2)
                )

    def _on_store(self, method: Callable[..., Any], *args: object) -> Any:
        arguments = (self._name, method, *args)
        return mpirpc.rpc_sync(
            self._source, _store.on_store, arguments, timeout=self._side.rpc_timeout
        )


@exported_by("mpirpc.weights")
class Update:
    """One rank's part of a version, in spare memory. `Subscriber.fetch` makes it."""

    def __init__(self, subscriber: Subscriber, fetch: _Fetch, left_out: _LeftOut) -> None:
        self._subscriber, self._state, self._left_out = subscriber, fetch.state, left_out
        self._source, self._batches, self._received = fetch.version, fetch.batches, fetch.received
        self._number = next(subscriber._fetches)

    @property
    def version(self) -> int:
        """The version that `apply` gives."""
        return self._source.info.version

    @property
    def missing_keys(self) -> list[str]:
        """With `strict=False`: the state's keys that were not published, and stay unchanged."""
        return list(self._left_out.missing)

    @property
    def unexpected_keys(self) -> list[str]:
        """With `strict=False`: the published keys that no rank's state has."""
        return list(self._left_out.unexpected)

    def apply(self) -> None:
        """Copy the version into the state that was fetched for, in place and with no communication.

        Raises:
            ValueError: A newer version has been applied. Nothing changes.
            StateMismatchError: The state's keys or shapes have changed since the fetch. Nothing
                changes.
        """
        self._apply(None)

    @uninterruptible
    def _apply(self, shortcut: _Shortcut | None) -> None:
        subscriber = self._subscriber
        with subscriber._applying, gc_pause.allowed():
            mine = Held(self._source.info.origin, self.version)
            if self._number < subscriber._applied and subscriber._held not in (mine, None):
                raise ValueError(
                    f"this update is of version {self.version}, and {subscriber.version} has "
                    "been applied"
                )
            if self._received is None:  # it has been applied already
                return
            match = shortcut.match if shortcut else self._match_again()
            local_state = match.local_state
            with in_use.paused(local_state.new_pause(is_load=True), local_state.timeout):
                subscriber._held = None  # if this fails, the state is of no version
                with in_use.writing(match.targets):
                    _fill(match.reads, self._received, shortcut.views if shortcut else {})
                in_use.finish(match.actions)
            subscriber._imprint = imprint(self._state, subscriber._side.rpc_timeout)
            subscriber._held, subscriber._applied = mine, max(self._number, subscriber._applied)
            self._received = self._state = None

    def _match_again(self) -> Match:
        match = Match(self._source, self._subscriber._side.local_state(self._state))
        match.run()
        if match.mismatched or _source.wants_of(match.reads) != self._batches.wants:
            raise StateMismatchError(
                f"{_heading(self._source)}\n  it has changed since the fetch; fetch again"
            )
        return match


def _overlaps(reads: Sequence[Read]) -> Iterator[tuple[str, str]]:
    """Yield a mismatch for contiguous tensors that share memory. Columns may interleave."""
    spans = sorted(
        (str(into.device), into.data_ptr(), into.nbytes, stored.name)
        for stored, _, into in reads
        if into.is_contiguous() and into.nbytes
    )
    for (device, start, size, name), (other_device, at, _, other) in itertools.pairwise(spans):
        if device == other_device and at < start + size and name != other:
            yield name, f"and {other!r} overlap in the state's memory"


@gc_pause.paused()
def _fill(
    reads: Sequence[Read], received: Received, views: Mapping[int, Sequence[torch.Tensor]]
) -> None:
    with torch.inference_mode():  # in which any tensor may be written to
        # A copy empties the CPU's caches and so slows the code after it. So make all views first.
        copies = []
        for at, batch in enumerate(received.batches):
            pieces = views.get(at) or received.pieces[at]
            for (number, place), piece in zip(batch.places, pieces or (), strict=True):
                _, box, into = reads[number]
                copies.append((place.view(into, box), piece))
        for target, piece in copies:
            target.copy_(piece)


def _heading(version: Version) -> str:
    number, name = version.info.version, version.path
    return f"the state does not match version {number} of {name!r}, so nothing has changed:"
