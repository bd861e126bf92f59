"""A replica's side: pin a version, match it against the state, receive it, and later apply it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

import mpirpc
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._process.interrupts import uninterruptible
from mpirpc._protocol.versions import Reader
from mpirpc._public import exported_by
from mpirpc._state import gc_pause
from mpirpc._state.match import Match
from mpirpc._state.source import Read, leaves
from mpirpc._state.values import dotted
from mpirpc._text import FEW, log, name_ranks
from mpirpc.errors import DeadlineError, MpirpcError, StateMismatchError
from mpirpc.rpc.internal import Worker, error_of
from mpirpc.weights import _receiving, _shelf, _source
from mpirpc.weights._receiving import Received, Relay
from mpirpc.weights._rounds import Rounds
from mpirpc.weights._shelf import Absent, Edition, Held, Outline, Shelf
from mpirpc.weights._source import PieceBatch, Version, Wants

_POLL_SECONDS = 1.0  # how long a publisher's handler waits for a version
_UNKNOWN_SECONDS = 30.0  # a name that is unknown for so long draws a warning

_numbers = itertools.count()


class _Findings(NamedTuple):
    unclaimed: int  # a bit for each published leaf
    missing: list[str]
    mismatched: list[str]
    wants: bytes  # a digest


class _Planned(NamedTuple):
    token: str
    wants: Wants
    batches: list[PieceBatch]
    digest: bytes


@exported_by("mpirpc.weights")
class Subscriber:
    """Fetches versions for one replica. Every rank of `comm` makes one, after `init_rpc`.

    Args:
        source: The first publishing worker's name, id or `WorkerInfo`.
        name: The publisher's name.
        comm: The replica's ranks: an mpi4py communicator, a process group or a list of ranks.
        strict: If False, keys that only one side has are left out. A wrong shape is still an error.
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
        self._rounds = rounds = Rounds(f"a subscriber to {name!r}", comm, timeout)
        self._held: Held | None = None
        self._module: Callable[[], object] = type(None)  # the state last applied to, if a module
        self._fetches = itertools.count()
        self._applied = -1  # the number of that fetch
        self._outline: tuple[str, Outline] | None = None
        self._planned: _Planned | None = None
        self._received: Received | None = None
        self._applying = threading.Lock()
        self._warn_at = time.monotonic() + _UNKNOWN_SECONDS

        def agree(claims: list[tuple[object, ...]]) -> Reader:
            rounds.agreed("source, name and strict", claims)
            return Reader(tuple(rounds.workers), next(_numbers))

        self._reader = rounds.run(lambda: (self._source.name, name, strict), agree)

    @property
    def version(self) -> int | None:
        """The version that this rank last applied, or None."""
        return self._held.version if self._held else None

    def pull(self, state: Any, at_least: int | None = None) -> int | None:
        """Fetch the newest version and apply it. Every rank of `comm` calls this.

        Args:
            state, at_least: As in `fetch`.

        Returns:
            The version now held, or None if there is none yet.

        Raises:
            Exception: As in `fetch` and `Update.apply`.
        """
        if (update := self.fetch(state, at_least)) is not None:
            update.apply()
        return self.version

    def fetch(self, state: Any, at_least: int | None = None) -> Update | None:
        """Bring this rank's part of the newest version into spare memory, and change nothing.

        Every rank of `comm` calls this, and either all raise or none does.

        Args:
            state: What the version is for: a module, or a dict of tensors and `Region`s.
            at_least: First wait for this version or a later one. Without it there is no such wait.

        Returns:
            The update, or None if nothing is newer than `version` or there is no publisher yet.

        Raises:
            StateMismatchError: Keys or shapes differ from those published.
            DeadlineError: The version never came, or its data or a rank took too long.
            WorkerLostError: A publishing worker, or a rank of the replica, has gone.
            ValueError: The ranks disagree on `at_least`, or a cast would overflow.
            MpirpcError: The publisher was closed before `at_least`, or an earlier call was cut
                short.
        """
        with self._rounds.alone(Subscriber.fetch):
            pinned: list[int] = []
            try:
                return self._fetch(state, at_least, pinned)
            finally:
                if pinned:
                    with contextlib.suppress(MpirpcError):
                        arguments = (self._name, Shelf.release, self._reader, pinned[0])
                        future = mpirpc.rpc_async(self._source, _shelf.on_shelf, arguments)
                        future.add_done_callback(error_of)

    def _fetch(self, state: Any, at_least: int | None, pinned: list[int]) -> Update | None:
        rounds = self._rounds

        def ask() -> tuple[int | None, Held | None]:
            is_other = isinstance(state, torch.nn.Module) and state is not self._module()
            held = None if is_other else self._held
            return None if at_least is None else operator.index(at_least), held

        def pin(parts: list[tuple[int | None, Held | None]]) -> Edition | None:
            wanted, held = zip(*parts, strict=True)
            oldest = None if None in held or len({it.origin for it in held}) > 1 else min(held)
            offer = self._pin(rounds.agreed("at_least", list(wanted)), oldest)
            pinned.extend([offer.version] if offer else [])
            return offer

        if (offer := rounds.run(ask, pin)) is None:
            return None
        deadline = time.monotonic() + rounds.timeout
        if offer.outline is not None:
            self._outline = offer.token, offer.outline
        assert self._outline is not None
        version = Version(self._name, offer, self._outline[1], self._limit())

        def route(findings: list[_Findings]) -> Reader | None:
            self._refuse_mismatches(version, findings)
            wants = xxhash.xxh3_128_digest(b"".join(found.wants for found in findings))
            return self._on_shelf(Shelf.route, self._reader, offer.version, wants)

        def receive(relay: Reader | None) -> None:
            assert self._planned is not None
            self._received = None  # before more memory is taken
            batches = self._planned.batches
            self._received = _receiving.kept[self._reader] = Received(offer, len(batches))
            via = relay and Relay(relay, relay.workers[rounds.position])
            _receiving.receive(self._received, self._name, offer.slot, batches, via, deadline)

        def confirm(_: object) -> None:
            if not self._on_shelf(Shelf.release, self._reader, pinned.pop()):
                raise DeadlineError(
                    f"version {offer.version} of {self._name!r} was withdrawn while it was being "
                    "fetched: that took longer than the subscriber's timeout, or the publisher "
                    "was closed"
                )

        relay = rounds.run(lambda: self._match(version, state), route)
        rounds.run(lambda: receive(relay), confirm)
        assert self._planned is not None and self._received is not None
        version.is_fetched = True
        return Update(self, state, version, self._planned, self._received)

    def _pin(self, at_least: int | None, held: Held | None) -> Edition | None:
        seconds, token = self._rounds.timeout, self._outline[0] if self._outline else ""
        deadline, source = time.monotonic() + seconds, self._source.name
        while True:
            arguments = (self._name, self._reader, at_least, held, seconds, token)
            found = mpirpc.rpc_sync(self._source, _shelf.offer, arguments, timeout=self._limit())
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
            if found.is_unknown:
                time.sleep(min(0.02, deadline - now))
            else:
                self._on_shelf(
                    Shelf.await_version, at_least, min(_POLL_SECONDS, (deadline - now) / 2)
                )

    @gc_pause.paused()
    def _match(self, version: Version, state: Any) -> _Findings:
        match = Match(version, self._rounds.local_state(state))
        match.run()
        token, wants = version.offer.token, _source.wants_of(match.reads)
        if self._planned is None or self._planned[:2] != (token, wants):
            start = self._rounds.position / len(self._rounds.ranks)
            digest = xxhash.xxh3_128_digest(repr(wants).encode(errors="backslashreplace"))
            batches = _source.batches(version.outline, wants, start)
            self._planned = _Planned(token, wants, batches, digest)
        bits = ["0" if id(leaf) in match.claimed else "1" for _, leaf in leaves(version.tree)]
        return _Findings(
            int("".join(reversed(bits)), 2),
            [dotted(path) for path in match.missing],
            [
                *(
                    f"{dotted(path)!r} {why.replace('saved', 'published')}"
                    for path, why in match.mismatched
                ),
                *_overlaps(match.reads),
            ],
            self._planned.digest,
        )

    def _refuse_mismatches(self, version: Version, findings: list[_Findings]) -> None:
        ranks = defaultdict(list)
        for rank, found in zip(self._rounds.ranks, findings, strict=True):
            missing = [f"{key!r} is not published" for key in found.missing]
            for line in [*missing * self._strict, *found.mismatched]:
                ranks[line].append(rank)
        lines = [
            line if len(them) == len(findings) else f"{name_ranks(them, FEW)}: {line}"
            for line, them in ranks.items()
        ]
        if unclaimed := functools.reduce(operator.and_, (found.unclaimed for found in findings)):
            paths = [path for path, _ in leaves(version.tree)]
            spare = [path for at, path in enumerate(paths) if path and unclaimed >> at & 1]
            if len(spare) == len(paths):
                lines.append("no key of the state is among those published")
            if self._strict or len(spare) == len(paths):
                lines += [
                    f"{dotted(path)!r} is unexpected: the state has no such key" for path in spare
                ]
        if lines:
            raise _mismatch(version, lines)

    def _limit(self) -> float:
        return self._rounds.timeout if math.isfinite(self._rounds.timeout) else 0

    def _on_shelf(self, method: Callable[..., Any], *args: object) -> Any:
        arguments = (self._name, method, *args)
        return mpirpc.rpc_sync(self._source, _shelf.on_shelf, arguments, timeout=self._limit())


@exported_by("mpirpc.weights")
class Update:
    """One rank's part of a version, in spare memory. `Subscriber.fetch` makes it."""

    def __init__(
        self,
        subscriber: Subscriber,
        state: Any,
        source: Version,
        planned: _Planned,
        received: Received,
    ) -> None:
        self._subscriber, self._state, self._source = subscriber, state, source
        self._planned, self._number = planned, next(subscriber._fetches)
        self._received: Received | None = received

    @property
    def version(self) -> int:
        """The version that `apply` gives."""
        return self._source.offer.version

    @uninterruptible
    def apply(self) -> None:
        """Copy the version into the state that was fetched for, in place and with no communication.

        Raises:
            ValueError: A newer version has been applied. Nothing changes.
            StateMismatchError: The state's keys or shapes have changed since the fetch. Nothing
                changes.
        """
        subscriber = self._subscriber
        with subscriber._applying, gc_pause.paused():
            mine = Held(self._source.offer.origin, self.version)
            if self._number < subscriber._applied and subscriber._held not in (mine, None):
                raise ValueError(
                    f"this update is of version {self.version}, and {subscriber.version} has "
                    "been applied"
                )
            if self._received is None:
                return
            match = Match(self._source, subscriber._rounds.local_state(self._state))
            match.run()
            if match.mismatched or _source.wants_of(match.reads) != self._planned.wants:
                raise _mismatch(self._source, ["it has changed since the fetch; fetch again"])
            subscriber._held = None  # if this fails, the state is of no version
            _fill(match.reads, self._planned.batches, self._received)
            for action in match.actions:
                action()
            is_module = isinstance(self._state, torch.nn.Module)
            subscriber._module = weakref.ref(self._state) if is_module else type(None)
            subscriber._held, subscriber._applied = mine, max(self._number, subscriber._applied)
            self._received = self._state = None


def _overlaps(reads: Sequence[Read]) -> Iterator[str]:
    """Among contiguous tensors. Others, such as columns, may interleave."""
    spans = sorted(
        (str(into.device), into.data_ptr(), into.nbytes, stored.name)
        for stored, _, into in reads
        if into.is_contiguous() and into.nbytes
    )
    for (device, start, size, name), (other_device, at, _, other) in itertools.pairwise(spans):
        if device == other_device and at < start + size and name != other:
            yield f"{name!r} and {other!r} overlap in the state's memory"


def _fill(reads: Sequence[Read], batches: Sequence[PieceBatch], received: Received) -> None:
    torch.autograd.graph.increment_version([read.into for read in reads])
    with torch.inference_mode():  # in which any tensor may be written to
        for batch, pieces in zip(batches, received.pieces, strict=True):
            for (number, place), piece in zip(batch.places, pieces or (), strict=True):
                _, box, into = reads[number]
                place.view(into, box).copy_(piece)


def _mismatch(version: Version, lines: list[str]) -> StateMismatchError:
    head = f"the state does not match version {version.offer.version} of {version.path!r}"
    return StateMismatchError("\n  ".join([f"{head}, so nothing has changed:", *lines]))
