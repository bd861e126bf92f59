"""Loading: a participant's steps, the leader's order of them, and the public calls."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._public import exported_by
from mpirpc._state import gc_pause
from mpirpc._state.match import Match, read_tree
from mpirpc._state.source import Pieces, Saved, Source, children, leaves
from mpirpc._state.stateful import LocalState
from mpirpc._state.steps import Participants, T
from mpirpc._state.values import Path, dotted
from mpirpc.checkpoint import _background
from mpirpc.checkpoint._format.commit import absolute
from mpirpc.checkpoint._format.foreign import open_foreign
from mpirpc.checkpoint._format.reader import Checkpoint, manifest_in, open_source
from mpirpc.checkpoint._participants import Scope, assemble
from mpirpc.errors import StateMismatchError

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm


@exported_by("mpirpc.checkpoint")
@dataclass(frozen=True)
class LoadReport:
    """The dotted keys that did not load, on any rank. With `strict=True` there are none."""

    missing_keys: list[str]  # in the state, but not in the checkpoint
    unexpected_keys: list[str]  # in the checkpoint, but in no rank's state
    mismatched_keys: dict[str, str]  # in both, and how they differ


class _Findings(NamedTuple):
    claimed: bytes  # a bit for each saved leaf
    missing: list[str]
    unexpected: list[str]
    mismatched: list[tuple[str, str]]


class Loader:
    """One participant of a load. Its public methods are the steps, in order."""

    source: Source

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
        match = self._match = Match(self.source, self.local_state)
        for place, value in self.local_state.mounts:
            match.mount(value, place)
        claimed = np.packbits([id(leaf) in match.claimed for _, leaf in leaves(self.source.tree)])
        return _Findings(claimed.tobytes(), match.missing, match.unexpected, match.mismatched)

    def locate(self) -> None:
        self._pieces: Pieces = self.source.locate(self._match.reads)

    def read(self) -> None:
        # Autograd cannot see a write to raw memory, and must refuse graphs of the old values.
        torch.autograd.graph.increment_version([read.into for read in self._match.reads])
        self.source.fill(self._pieces)

    def apply(self) -> None:
        for action in self._match.actions:
            action()

    def close(self) -> None:
        self._opened.close()


def direct_load(
    participants: Participants[Loader], strict: bool, subfolder: str = ""
) -> LoadReport:
    path = os.path.join(participants.own.path, subfolder) if subfolder else participants.own.path
    # One rank reads the manifest, so all load the same generation even if another job saves.
    findings: dict[int, _Findings] = participants.each("match", subfolder, manifest_in(path))
    masks = [np.frombuffer(found.claimed, np.uint8) for found in findings.values()]
    claimed = iter(np.unpackbits(functools.reduce(np.bitwise_or, masks)).tolist())
    unclaimed = _unclaimed(participants.own.source.tree, (), claimed)[0]
    missing = _with_ranks({rank: found.missing for rank, found in findings.items()})
    mismatched = _with_ranks({rank: found.mismatched for rank, found in findings.items()})
    inside_per_rank = _with_ranks({rank: found.unexpected for rank, found in findings.items()})
    unexpected = [*(dotted(place) for place in unclaimed if place), *inside_per_rank]
    if strict and (missing or unexpected or mismatched):

        def on(ranks: list[int]) -> str:
            return "" if len(ranks) == len(findings) else participants.name(ranks)

        lines = [
            f"the state does not match the checkpoint at {path}, so nothing was loaded:",
            *(f"  {on(ranks)}{key!r} is missing from it" for key, ranks in missing.items()),
            *(f"  {key!r} is unexpected: the state has no such key" for key in unexpected),
            *(f"  {on(ranks)}{key!r} {why}" for (key, why), ranks in mismatched.items()),
            "Pass strict=False to load the rest.",
        ]
        raise StateMismatchError("\n".join(lines))
    for step in ("locate", "read", "apply"):
        participants.each(step)
    return LoadReport(list(missing), unexpected, dict(list(mismatched)))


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
    comm: Comm | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> LoadReport:
    """Load a checkpoint into a state, in place, whatever ranks and sharding it was saved from.

    `path` may also be a folder from torch.distributed.checkpoint, or a safetensors file. Keys and
    shapes that do not match are one error, before anything changes; with `strict=False` they are
    skipped and reported. The other options are those of `save`.
    """
    participants = participants_for(state, path, Scope(collective, comm, timeout))
    with contextlib.closing(participants), gc_pause.allowed():
        return participants.run(functools.partial(direct_load, strict=strict))


def read(path: str | os.PathLike[str]) -> Any:
    """The whole state of a checkpoint, in this process and without MPI.

    Tensors are whole and on the CPU, objects are state dicts, and a PerRank is a list by rank.
    """
    _background.wait()
    with gc_pause.allowed(), contextlib.closing(open_source(path)) as source:
        return read_tree(source, source.tree)
