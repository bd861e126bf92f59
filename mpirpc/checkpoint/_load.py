"""Loading: a participant's steps, the leader's order of them, and the public calls."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from mpirpc._memory.views import dtype_name
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._public import exported_by
from mpirpc._state import gc_pause
from mpirpc._state.match import Match, read_tree
from mpirpc._state.offers import CarefulMatch, LenientMatch
from mpirpc._state.source import Pieces, Read, Saved, Source, children, leaves
from mpirpc._state.stateful import LocalState
from mpirpc._state.steps import Participants, T
from mpirpc._state.values import Path, dotted, quoted
from mpirpc.checkpoint import _background, _sharing
from mpirpc.checkpoint._errors import warn
from mpirpc.checkpoint._format.commit import absolute
from mpirpc.checkpoint._format.foreign import open_foreign
from mpirpc.checkpoint._format.manifest import nbytes
from mpirpc.checkpoint._format.reader import Checkpoint, manifest_in, open_source
from mpirpc.checkpoint._participants import Scope, assemble
from mpirpc.checkpoint._sharing import SharedReads
from mpirpc.errors import StateMismatchError

if TYPE_CHECKING:
    from mpirpc.sharding.internal import Members


@exported_by("mpirpc.checkpoint")
@dataclass(frozen=True)
class LoadReport:
    """The dotted keys that did not load, on any rank. With `strict=True` there are none.

    Attributes:
        missing_keys: In the state, but not in the checkpoint.
        unexpected_keys: In the checkpoint, but in no rank's state.
        mismatched_keys: In both, each with how they differ.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]
    mismatched_keys: dict[str, str]


class _Findings(NamedTuple):
    claimed: bytes  # a bit for each saved leaf
    missing: list[str]
    unexpected: list[str]
    mismatched: list[tuple[str, str]]
    warnings: list[str]
    whole: bytes  # a bit for each saved tensor: whether this participant wants all of it
    host: str


class Loader:
    """One participant of a load. Its public methods are the steps, in order."""

    source: Source
    _shared: SharedReads | None

    def __init__(self, path: str, local_state: LocalState) -> None:
        self.path = path
        self.local_state = local_state
        self._opened = contextlib.ExitStack()

    def match(self, subfolder: str, manifest: bytes | None) -> _Findings:
        self.close()  # a manager may have tried a damaged checkpoint first
        path = os.path.join(self.path, subfolder) if subfolder else self.path
        self.source = open_foreign(path) if manifest is None else Checkpoint(path, manifest)
        self._opened.callback(self.source.close)
        if isinstance(self.source, Checkpoint):
            self.source.check_visible()
        self._first = CarefulMatch(self.source, self.local_state)
        return self._run(self._first)

    def reconsider(self, claimed: bytes, refused: Collection[Path]) -> _Findings:
        """Match again, and leave it to objects with loading code whether they can load."""
        bits = zip(leaves(self.source.tree), _bits(claimed), strict=False)
        match = LenientMatch(self._first, {id(leaf) for (_, leaf), bit in bits if bit}, refused)
        self._offers = match.offers
        return self._run(match)

    def _run(self, match: Match) -> _Findings:
        self._match = match
        match.run()
        claimed = np.packbits([id(leaf) in match.claimed for _, leaf in leaves(self.source.tree)])
        missing = [dotted(path) for path in match.missing]
        mismatched = [(dotted(path), why) for path, why in match.mismatched]
        whole = np.packbits(np.array([read is not None for read in self._whole_reads()], bool))
        differences = missing, match.unexpected, mismatched, match.warnings
        return _Findings(claimed.tobytes(), *differences, whole.tobytes(), _sharing.host())

    def _whole_reads(self) -> list[Read | None]:
        if self.local_state.team is None or not self.source.has_data_files:
            return []
        reads = {id(r.stored): r for r in self._match.reads if r.box.sizes == r.stored.shape}
        return [reads.get(id(stored)) for stored in self.source.tensors.values()]

    def locate(self, everyones: bytes) -> None:
        """`everyones` has a bit for each tensor that is to be read once and shared."""
        self._shared, own = None, self._match.reads
        if everyones and (team := self.local_state.team) is not None:
            pairs = zip(self._whole_reads(), _bits(everyones), strict=False)
            shared = {id(read): read for read, bit in pairs if bit and read}
            own = [read for read in own if id(read) not in shared]
            self._shared = SharedReads(self.source, team, list(shared.values()))
            self._shared.check()
        self._pieces: Pieces = self.source.locate(own)

    def offer(self) -> list[tuple[Path, str]]:
        """Returns the objects that refused, and why."""
        self.source.fill(self.source.locate(read for each in self._offers for read in each.reads))
        refusals = []
        for offer in self._offers:
            try:
                offer.make()
            except Exception as error:
                refusals.append((offer.path, " ".join(f"{type(error).__name__}: {error}".split())))
        return refusals

    def withdraw(self) -> None:
        for offer in reversed(self._offers):
            offer.withdraw()

    def read(self) -> list[str]:
        """Returns warnings."""
        try:  # the broadcasts come first, since the other ranks wait in them
            overflows = self._shared.fill() if self._shared else []
        finally:  # autograd cannot see a write to raw memory, and must refuse graphs of old values
            torch.autograd.graph.increment_version([read.into for read in self._match.reads])
        return [
            f"{stored.name!r} was saved as {stored.dtype}, and some of its values overflowed "
            f"{dtype_name(into.dtype)} when they were loaded"
            for stored, _, into in (*overflows, *self.source.fill(self._pieces))
        ]

    def apply(self) -> None:
        for action in self._match.actions:
            action()

    def close(self) -> None:
        self._opened.close()


class _Differences:
    """What all participants found, on the leader."""

    def __init__(self, participants: Participants[Loader], findings: dict[int, _Findings]) -> None:
        self._participants, self._count = participants, len(findings)
        masks = [np.frombuffer(found.claimed, np.uint8) for found in findings.values()]
        self.claimed = functools.reduce(np.bitwise_or, masks).tobytes()
        unclaimed = _unclaimed(participants.own.source.tree, (), iter(_bits(self.claimed)))[0]
        self._missing = _with_ranks({rank: f.missing for rank, f in findings.items()})
        self._mismatched = _with_ranks({rank: f.mismatched for rank, f in findings.items()})
        inside_per_rank = _with_ranks({rank: f.unexpected for rank, f in findings.items()})
        self._unexpected = [*(dotted(place) for place in unclaimed if place), *inside_per_rank]
        self.warnings = list(_with_ranks({rank: f.warnings for rank, f in findings.items()}))
        self._findings = findings

    def to_share(self) -> bytes:
        """A bit for each tensor that all want whole, or nothing if each had better read its own."""
        masks = [np.frombuffer(found.whole, np.uint8) for found in self._findings.values()]
        common = functools.reduce(np.bitwise_and, masks).tobytes()
        tensors = itertools.compress(self._participants.own.source.tensors.values(), _bits(common))
        hosts = {found.host for found in self._findings.values()}
        return common if _sharing.pays(len(hosts), nbytes(tensors)) else b""

    def __bool__(self) -> bool:
        return bool(self._missing or self._unexpected or self._mismatched)

    def report(self) -> LoadReport:
        return LoadReport(list(self._missing), self._unexpected, dict(list(self._mismatched)))

    def error(self, path: str, refusals: Mapping[Path, str]) -> StateMismatchError:
        def on(ranks: list[int]) -> str:
            return "" if len(ranks) == self._count else self._participants.name(ranks)

        lines = [
            f"the state does not match the checkpoint at {path}, so nothing was loaded:",
            *(f"  {on(ranks)}{key!r} is missing from it" for key, ranks in self._missing.items()),
            *(f"  {key!r} is unexpected: the state has no such key" for key in self._unexpected),
            *(f"  {on(ranks)}{key!r} {why}" for (key, why), ranks in self._mismatched.items()),
            *(
                f"  {quoted(key)} refused what was saved: {why:.300}"
                for key, why in refusals.items()
            ),
            "Pass strict=False to load the rest.",
        ]
        return StateMismatchError("\n".join(lines))


def direct_load(
    participants: Participants[Loader], strict: bool, subfolder: str = ""
) -> tuple[LoadReport, list[str]]:
    """Also returns the warnings."""
    path = os.path.join(participants.own.path, subfolder) if subfolder else participants.own.path
    # One rank reads the manifest, so all load the same generation even if another job saves.
    first = _Differences(participants, participants.each("match", subfolder, manifest_in(path)))
    if last := first:
        last = _settle(participants, first, strict, path)
    else:
        participants.each("locate", first.to_share())
    overflows = _with_ranks(participants.each("read"))
    participants.each("apply")
    return last.report(), [*last.warnings, *overflows]


def _settle(
    participants: Participants[Loader], first: _Differences, strict: bool, path: str
) -> _Differences:
    """Offer objects what was saved for them, until none refuses. Returns what is left over."""
    refusals: dict[Path, str] = {}
    while True:
        findings = participants.each("reconsider", first.claimed, set(refusals))
        left = _Differences(participants, findings)
        if strict and (left or refusals):
            raise left.error(path, refusals)
        participants.each("locate", left.to_share())
        if not (refused := _with_ranks(participants.each("offer"))):
            return left
        participants.each("withdraw")
        refusals.update(list(refused))


def _bits(packed: bytes) -> list[int]:
    return np.unpackbits(np.frombuffer(packed, np.uint8)).tolist()


def _with_ranks(lists: Mapping[int, list[T]]) -> dict[T, list[int]]:
    ranks: dict[T, list[int]] = defaultdict(list)
    for rank, items in lists.items():
        for item in dict.fromkeys(items):
            ranks[item].append(rank)
    return ranks


def _unclaimed(node: Saved, path: Path, claimed: Iterator[int]) -> tuple[list[Path], bool]:
    """The topmost places that hold no claimed leaf, and whether `node` is one."""
    below = [_unclaimed(child, (*path, key), claimed) for key, child in children(node)]
    unused = all(wholly for _, wholly in below) if below else not next(claimed)
    if unused and (path or not below):
        return [path], True
    return [place for places, _ in below for place in places], False


def participants_for(
    state: Any, path: str | os.PathLike[str], scope: Scope
) -> Participants[Loader]:
    _background.wait()
    return assemble(functools.partial(Loader, absolute(path)), state, "checkpoint.load", scope)


def load(
    state: Any,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    collective: bool = True,
    comm: Members | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> LoadReport:
    """Load a checkpoint into a state, in place, whatever ranks and sharding it was saved from.

    Args:
        state: What `save` takes.
        path: A checkpoint of ours, a folder from Hugging Face or torch.distributed.checkpoint, or a
            safetensors or `torch.save` file.
        strict: If False, keys and shapes that do not match are skipped and reported.
        collective, comm, timeout: As in `save`.

    Returns:
        The keys that did not load.

    Raises:
        StateMismatchError: Keys or shapes differ. Nothing has changed.
        DamagedCheckpointError: A file is missing, truncated or altered. Tensors may be partly
            loaded.
        CheckpointError: There is no checkpoint at `path`, or it cannot be read.
        DeadlineError, WorkerLostError, ValueError, TypeError: As in `save`.
    """
    participants = participants_for(state, path, Scope(collective, comm, timeout))
    with contextlib.closing(participants), gc_pause.allowed():
        report, warnings = participants.run(functools.partial(direct_load, strict=strict))
    warn(warnings)
    return report


def read(path: str | os.PathLike[str]) -> Any:
    """Read the whole state of a checkpoint, in this process and without MPI.

    Args:
        path: As in `load`.

    Returns:
        The state. Tensors are whole and on the CPU, objects are state dicts, and a `PerRank` is a
        list by rank.

    Raises:
        DamagedCheckpointError, CheckpointError, ValueError, TypeError: As in `load`.
    """
    _background.wait()
    with gc_pause.allowed(), contextlib.closing(open_source(path)) as source:
        return read_tree(source, source.tree)
