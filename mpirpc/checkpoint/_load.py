"""Loading: a participant's phases, the leader's order of them, and the public calls.

    match --(all matches)--> locate --> read --> apply
      |                                  ^
      +--> reconsider --> locate --> try_loads --(an object refuses)--> undo_trials
               ^                                                             |
               +-------------------------------------------------------------+

Nothing in the state changes before `try_loads`, whose changes can be undone, or else before `read`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mpirpc._memory.views import dtype_name
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._public import exported_by
from mpirpc._state import gc_pause, in_use
from mpirpc._state.match import Match, read_tree
from mpirpc._state.mismatch import Findings, Mismatches, bits, joined, with_ranks
from mpirpc._state.participants import Participants
from mpirpc._state.pausing import Pausing, pause_all
from mpirpc._state.source import Pieces, Read, Source, leaves
from mpirpc._state.stateful import LocalState
from mpirpc._state.tensors import fits
from mpirpc._state.trials import CarefulMatch, LenientMatch
from mpirpc._state.values import Path, quoted
from mpirpc._text import FEW
from mpirpc.checkpoint import _background, _sharing
from mpirpc.checkpoint._errors import warn
from mpirpc.checkpoint._format import hugging_face
from mpirpc.checkpoint._format.commit import absolute
from mpirpc.checkpoint._format.foreign import open_foreign
from mpirpc.checkpoint._format.manifest import nbytes
from mpirpc.checkpoint._format.reader import Checkpoint, manifest_in, open_source
from mpirpc.checkpoint._scope import Scope, assemble
from mpirpc.checkpoint._sharing import SharedReads
from mpirpc.errors import CheckpointError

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


class _Matched(NamedTuple):
    """A participant's reply to `match` and to `reconsider`."""

    findings: Findings
    whole: bytes  # a bit for each saved tensor: whether this participant wants all of it
    host: str


class Loader(Pausing):
    """One participant of a load. Its public methods are the phases."""

    is_load = True
    source: Source
    _shared: SharedReads | None

    def __init__(self, path: str, local_state: LocalState) -> None:
        super().__init__(local_state)
        self.path = path
        self._opened = contextlib.ExitStack()

    def arrive(self) -> bool:
        self.close()  # a manager may have tried a damaged checkpoint first
        self._opened.callback(self.resume_steps)
        return super().arrive()

    def match(self, subfolder: str, manifest: bytes | None) -> _Matched:
        path = os.path.join(self.path, subfolder) if subfolder else self.path
        self.source = open_foreign(path) if manifest is None else Checkpoint(path, manifest)
        self._opened.callback(self.source.close)
        if isinstance(self.source, Checkpoint):
            self.source.check_visible()
            if self.source.callers == self.local_state.callers:
                self.source.show_as_saved_by(self.local_state.position)
        self._first = CarefulMatch(self.source, self.local_state, hugging_face.compute_buffers)
        return self._run(self._first)

    def reconsider(self, claimed: bytes, refused: Collection[Path]) -> _Matched:
        """Match again, and leave it to objects with loading code whether they can load."""
        wanted = itertools.compress(leaves(self.source.tree), bits(claimed))
        match = LenientMatch(self._first, {id(leaf) for _, leaf in wanted}, refused)
        self._trials = match.trials
        return self._run(match)

    def _run(self, match: Match) -> _Matched:
        self._match = match
        match.run()
        whole = np.packbits(np.array([read is not None for read in self._whole_reads()], bool))
        return _Matched(Findings.of(match), whole.tobytes(), _sharing.host())

    def _whole_reads(self) -> list[Read | None]:
        """Return, for each saved tensor, this participant's read of all of it, or None."""
        if self.local_state.team is None or not self.source.has_data_files:
            return []
        reads = {id(r.stored): r for r in self._match.reads if r.box.sizes == r.stored.shape}
        return [reads.get(id(stored)) for stored in self.source.tensors.values()]

    def locate(self, everyones: bytes) -> None:
        """`everyones` has a bit for each tensor that is to be read once and passed on."""
        self._shared, own = None, self._match.reads
        if everyones and (team := self.local_state.team) is not None:
            pairs = zip(self._whole_reads(), bits(everyones), strict=False)
            shared = {id(read): read for read, bit in pairs if bit and read}
            own = [read for read in own if id(read) not in shared]
            self._shared = SharedReads(self.source, team, list(shared.values()))
            self._shared.check()
        self._pieces: Pieces = self.source.locate(own)

    def try_loads(self) -> list[tuple[Path, str]]:
        """Run the trial loads. Return the objects that refused, and why."""
        self.source.fill(self.source.locate(read for each in self._trials for read in each.reads))
        refusals = []
        for trial in self._trials:
            try:
                trial.attempt()
            except Exception as error:
                refusals.append((trial.path, " ".join(f"{type(error).__name__}: {error}".split())))
        return refusals

    def undo_trials(self) -> None:
        for trial in reversed(self._trials):
            trial.undo()

    def read(self) -> None:
        with in_use.writing(self._match.targets):
            # The broadcasts come first, since the other ranks wait in them.
            overflows = self._shared.fill() if self._shared else []
            overflows += self.source.fill(self._pieces)
        problems = [(repr(stored.name), into.dtype) for stored, _, into in overflows]
        problems += [(quoted(path), to) for path, it, to in self._match.casts if not fits(it, to)]
        if problems:
            keys = ", ".join(list(dict.fromkeys(key for key, _ in problems))[:FEW])
            raise CheckpointError(
                f"the saved values of {keys} overflow {dtype_name(problems[0][1])}, and the state "
                "is now partly loaded. Give those tensors a wider dtype, and load again."
            )

    def apply(self) -> None:
        in_use.finish(self._match.actions)

    def close(self) -> None:
        self._opened.close()


class Loaded(NamedTuple):
    report: LoadReport
    warnings: list[str]
    left_out: str  # the report as a sentence, or "" if everything loaded


def direct_load(participants: Participants[Loader], strict: bool, subfolder: str = "") -> Loaded:
    """Lead a load of the participants' folder, or of a folder in it."""
    path = os.path.join(participants.own.path, subfolder) if subfolder else participants.own.path
    # One rank reads the manifest, so all load the same generation even if another job saves.
    manifest = manifest_in(path)
    pause_all(participants)
    matches = participants.each("match", subfolder, manifest)
    if found := _mismatches(participants, matches):
        found = _ask_custom_loaders(participants, found.claimed, strict, path)
    else:
        participants.each("locate", _to_share(participants.own.source, matches))
    participants.each("read")
    participants.each("apply")
    report = LoadReport(list(found.missing), found.unexpected, dict(list(found.mismatched)))
    return Loaded(report, found.warnings, found.left_out())


def _mismatches(participants: Participants[Loader], matches: Mapping[int, _Matched]) -> Mismatches:
    findings = {rank: matched.findings for rank, matched in matches.items()}
    return Mismatches(participants.own.source, findings, participants.name)


def _to_share(source: Source, matches: Mapping[int, _Matched]) -> bytes:
    """Return a bit for each tensor that all want whole, or nothing if each should read its own."""
    common = joined(np.bitwise_and, [matched.whole for matched in matches.values()])
    tensors = itertools.compress(source.tensors.values(), bits(common))
    hosts = {matched.host for matched in matches.values()}
    return common if _sharing.pays(len(hosts), nbytes(tensors)) else b""


def _ask_custom_loaders(
    participants: Participants[Loader], claimed: bytes, strict: bool, path: str
) -> Mismatches:
    """Run trial loads until no object refuses its own. Return what still does not match."""
    refusals: dict[Path, str] = {}
    while True:
        matches = participants.each("reconsider", claimed, set(refusals))
        left = _mismatches(participants, matches)
        if (strict and (left or refusals)) or left.why_never():
            raise left.error(
                f"the state does not match the checkpoint at {path}, so nothing was loaded:",
                [
                    f"{quoted(key)} refused what was saved: {why:.300}"
                    for key, why in refusals.items()
                ],
                left.strict_advice(),
            )
        participants.each("locate", _to_share(participants.own.source, matches))
        if not (refused := with_ranks(participants.each("try_loads"))):
            return left
        participants.each("undo_trials")
        refusals.update(list(refused))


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

    The state is matched against the checkpoint before anything changes:

    - A key is missing if the checkpoint lacks it, unless it is tied to a tensor that loads. A key
      is unexpected if no rank's state has it. Keys that the state ties must have equal values.
    - Shapes must be equal. Dtypes are converted, except from complex to real, from floating point
      to integer, and from numbers to `bool`.
    - Optimizer state follows the parameters' names if both optimizers were built from
      `named_parameters()`, and otherwise their positions. An optimizer that could not step with
      what was saved is a mismatch. State of another shape than its sharded parameter, such as
      Adafactor's, loads whole into a new optimizer.
    - `None`, an empty dict and a list without tensors take whatever was saved in their place. A
      named tuple comes back as a plain tuple, unless the state has one in the same place.
    - The `state_dict()` of a module, an optimizer or a scheduler stands for that object. Any other
      object's state dict is only a copy, which you then pass to its `load_state_dict`.

    An object with its own loading code, such as a replay buffer or a module with extra state, need
    not match. Its `load_state_dict` gets what was saved, as new tensors of the saved dtype. Only
    sharded tensors, tensors that require grad, and the tensors of its modules and optimizers are
    filled in place. If such an object differs from the checkpoint, it is loaded first. Should it
    raise, it gets its old state back and nothing else is loaded, so its tensors may be in memory
    three times. An object that holds sharded tensors, a `PerRank` or another object cannot be
    tried first, and its error comes after other keys have loaded.

    A model on the meta device needs `to_empty` first, called after `import mpirpc`. The load raises
    if that would leave any tensor without values. So fill non-persistent buffers yourself, unless
    the model is from transformers. For a layer that the checkpoint lacks, call its
    `reset_parameters()` and pass `strict=False`.

    A load drops autocast's cached weights, and reshards an FSDP2 model that a forward pass has left
    gathered. It reads in blocks of 1 MiB, so loading columns from saved rows reads whole rows. On
    several hosts, a tensor that all ranks want is read once, and passed on over MPI. Beyond the
    state, it needs a few blocks of memory, and 32 MiB more where reads are shared. A chunk of a
    torch.distributed.checkpoint folder is read whole.

    Args:
        state: What `save` takes.
        path: A checkpoint of ours, a folder from Hugging Face or torch.distributed.checkpoint, or a
            safetensors or `torch.save` file.
        strict: If False, keys and shapes that do not match are skipped and reported. Some weights
            must still match, and quantized weights must not be left without their scales.
        collective, comm, timeout: As in `save`.

    Returns:
        The keys that did not load.

    Raises:
        StateMismatchError: Keys or shapes differ. Nothing has changed.
        DamagedCheckpointError: A file is missing, truncated or altered. Tensors may be partly
            loaded.
        CheckpointError: There is no checkpoint at `path`, it cannot be read, or a value overflows
            its new dtype. After an overflow, tensors are partly loaded.
        DeadlineError, WorkerLostError, ValueError, TypeError: As in `save`.
    """
    participants = participants_for(state, path, Scope(collective, comm, timeout))
    with contextlib.closing(participants), gc_pause.allowed():
        report, warnings, _ = participants.run(functools.partial(direct_load, strict=strict))
    warn(warnings)
    return report


def read(path: str | os.PathLike[str]) -> Any:
    """Read the whole state of a checkpoint, in this process and without MPI.

    Args:
        path: As in `load`.

    Returns:
        The state. Tensors are whole and on the CPU, objects are state dicts, and a `PerRank` is a
        list by rank. So is any other value that differed between ranks, unless it is a buffer.

    Raises:
        DamagedCheckpointError, CheckpointError, ValueError, TypeError: As in `load`.
    """
    _background.wait()
    with gc_pause.allowed(), contextlib.closing(open_source(path)) as source:
        return read_tree(source, source.tree)
