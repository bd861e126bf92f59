"""Saving: a participant's steps, the leader's order of them, and the public calls."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._state import gc_pause
from mpirpc._state.plan import Cohort, Item, Names, Plan, Planner, difference, trees
from mpirpc._state.share import Share
from mpirpc._state.snapshot import Snapshot
from mpirpc._state.staging import Staging
from mpirpc._state.stateful import LocalState
from mpirpc._state.steps import Participants
from mpirpc._state.values import Path, quoted, to_json
from mpirpc.checkpoint import _background
from mpirpc.checkpoint._background import SaveFuture
from mpirpc.checkpoint._errors import warn
from mpirpc.checkpoint._format import commit, manifest, safetensors
from mpirpc.checkpoint._format.safetensors import PendingWrite, Seal
from mpirpc.checkpoint._participants import Scope, assemble
from mpirpc.checkpoint._steps import other_contents
from mpirpc.errors import CheckpointError

if TYPE_CHECKING:
    from mpirpc.sharding.internal import Members


class PlanMemory:
    """What a manager keeps of its last save, so that one of the same places need not plan again."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.token = b""  # the same on the ranks that have the same plan
        # Only on the leader: a planner, and the outlines that it is for.
        self.planner: Planner | None = None
        self.outlines: dict[int, bytes] = {}


class Saver(Share):
    """One participant of a save. Its public methods are the steps, in order."""

    def __init__(self, folder: str, step: int | None, local_state: LocalState) -> None:
        self.folder = folder
        super().__init__(local_state)
        self.earlier_error: CheckpointError | None = None
        self.memory = PlanMemory()
        self._step = step
        self._is_live = True  # the snapshot has the state's own memory
        # By rank, since a driver that is also an owner stages twice.
        self._staging = Staging(("checkpoint", local_state.rank))
        self._written: Counter[Path] = Counter()

    def capture(self) -> int | None:
        if self.earlier_error:
            raise self.earlier_error
        self.add_mounts()
        return self._step

    def stage(self) -> None:
        snapshots = [self.snapshot, self._per_rank]
        self._staging.copy(parts for snapshot in snapshots for parts in snapshot.parts.values())
        for snapshot in snapshots:
            snapshot.release()
        self._is_live = False

    def introduce(self) -> tuple[bytes, bytes]:
        return self.outline(), self.memory.token

    def values(self, speakers: Collection[int]) -> dict[Path, Item] | None:
        """In place of `describe`, where the leader knows the tensors."""
        items = self.describe(speakers)
        return items and {path: item for path, item in items.items() if not item.dtype}

    def examine(self, shared: Sequence[Path], speakers: Collection[int]) -> bytes | None:
        """All take their fingerprints, but only the speakers send them."""
        self._shared, self._fingerprints = shared, self.fingerprints(shared)
        return self._fingerprints if self.local_state.rank in speakers else None

    def differences(self, reference: bytes) -> bytes:
        return difference(self._shared, self.snapshot.items, self._fingerprints, reference)

    def write(self, generation: str, plan: Plan | None) -> tuple[dict[int, Seal], int]:
        """This participant's files, and how many elements of the plan's tensors they hold.

        Without a plan, it follows the one that it remembers.
        """
        if plan is not None:
            self.memory.plan, self.memory.token = plan, generation.encode()
        plan = self.memory.plan
        assert plan is not None
        commit.check_visible(self.folder, generation)
        files: dict[int, list[PendingWrite]] = defaultdict(list)
        with gc_pause.paused():
            for path, stored in plan.tensors.items():
                item = self.snapshot.items.get(path)
                if item is None or item.shape != stored.shape:  # another rank's copy is saved
                    continue
                for cell, file, tensor in self._pieces(path, stored.layout):
                    files[file].append(
                        PendingWrite(stored.name, stored.dtype, cell, tensor.detach, self._is_live)
                    )
                    self._written[path] += cell.volume
        metadata = {}
        if self._per_rank.items:
            document = self._add_per_rank(plan, files[self.local_state.rank])
            metadata[self.local_state.rank] = {safetensors.PER_RANK: to_json(document)}
        seals = {}
        for file, writes in files.items():
            target = os.path.join(self.folder, generation, manifest.file_name(file))
            seals[file] = safetensors.write(target, writes, metadata.get(file, {}))
        return seals, self._written.total()

    @property
    def _per_rank(self) -> Snapshot:
        assert self.snapshot.per_rank is not None
        return self.snapshot.per_rank

    def _add_per_rank(self, plan: Plan, writes: list[PendingWrite]) -> dict[str, Any]:
        """PerRank values go into the rank's own file, so that they do not swell the manifest."""
        names, tensors = Names(stored.name for stored in plan.tensors.values()), {}
        named: dict[Path, str] = {}
        for path, item in self._per_rank.items.items():
            if item.tied_to is not None:
                named[path] = named[item.tied_to]
            elif item.dtype:
                name = named[path] = names.new(path, f"@{self.local_state.position}")
                tensors[name] = {"dtype": item.dtype, "shape": item.shape}
                parts = self._per_rank.parts[path]
                writes += [
                    PendingWrite(name, item.dtype, box, tensor.detach) for box, tensor in parts
                ]
        nodes = trees(self._per_rank.items, named)
        values = {name: nodes[path] for path, name in plan.per_rank.items() if path in nodes}
        return {"values": values, "tensors": tensors}

    def written(self) -> Counter[Path]:
        return self._written

    def close(self) -> None:
        self._staging.give_back()


class Extras(NamedTuple):
    """What a manager adds to a save."""

    step: int | None = None
    prepare: Callable[[], Mapping[str, Any]] = dict  # on the leader; gives the manifest's notes
    after_commit: Callable[[], None] = lambda: None
    memory: PlanMemory | None = None
    warnings: Sequence[str] = ()  # which `prepare` may add to


def capture(participants: Participants[Saver]) -> None:
    steps = participants.each("capture")
    leader = participants.own.local_state.rank
    for rank, step in steps.items():
        if step != steps[leader]:
            raise CheckpointError(
                f"rank {leader} is saving step {steps[leader]}, but rank {rank} step {step}"
            )


def make_plan(participants: Participants[Saver]) -> tuple[Planner, dict[int, bytes]]:
    """The planner, ready to plan, and by rank the token of the plan that each participant knows."""
    replies, memory = participants.each("introduce"), participants.own.memory
    outlines = {rank: outline for rank, (outline, _) in replies.items()}
    alike: dict[bytes, list[int]] = defaultdict(list)
    for rank, outline in outlines.items():
        alike[outline].append(rank)
    speakers = [ranks[0] for ranks in alike.values()]
    planner = memory.planner if outlines == memory.outlines else None
    items = participants.each("describe" if planner is None else "values", set(speakers))
    if planner is None:
        planner = Planner([Cohort(tuple(ranks), items[ranks[0]]) for ranks in alike.values()])
        memory.planner, memory.outlines = planner, outlines
    else:
        planner.renew([items[rank] for rank in speakers])
    if planner.shared:
        fingerprints = participants.each("examine", planner.shared, set(speakers))
        planner.take_differences(participants.each("differences", planner.reference(fingerprints)))
    return planner, {rank: token for rank, (_, token) in replies.items()}


def write_and_commit(participants: Participants[Saver], extras: Extras) -> list[str]:
    """The rest of a save, after `capture`. Returns its warnings."""
    local_state, folder = participants.own.local_state, participants.own.folder
    planner, tokens = make_plan(participants)
    plan, tree = planner.plan(local_state.job_size)
    is_known = plan is participants.own.memory.plan and len(set(tokens.values())) == 1
    generation = commit.Generation(folder)
    tensors = {stored.name: stored for stored in plan.tensors.values()}
    callers, block_bytes = tuple(tokens)[: local_state.callers], safetensors.BLOCK_BYTES
    optimizers = planner.optimizers()
    draft = manifest.Manifest(
        generation.name, block_bytes, callers, {}, tensors, tree, extras.prepare(), optimizers
    )
    try:
        generation.begin()
        reports = participants.each("write", generation.name, None if is_known else plan).values()
        if sum(count for _, count in reports) != sum(math.prod(t.shape) for t in tensors.values()):
            raise _unwritten(participants, plan)
        files = {number: seal for seals, _ in reports for number, seal in seals.items()}
        data = manifest.to_bytes(draft._replace(files=files))
        if len(data) > manifest.MAX_BYTES:
            raise _too_large(planner, len(data))
        generation.commit(data)
    except BaseException:
        generation.abandon()
        raise
    warnings = [*planner.warnings(), *extras.warnings]
    try:
        if others := other_contents(folder):
            warnings.append(
                f"{folder} is saved, but it also holds {others}. Give a checkpoint its own folder."
            )
        commit.sweep(folder)
        extras.after_commit()
    except OSError as error:
        warnings.append(f"{folder} is saved, but older files could not be deleted: {error}")
    return warnings


def _unwritten(participants: Participants[Saver], plan: Plan) -> CheckpointError:
    written: Counter[Path] = sum(participants.each("written").values(), Counter())
    short = [
        quoted(p) for p, stored in plan.tensors.items() if written[p] < math.prod(stored.shape)
    ]
    return CheckpointError(
        f"no rank wrote some shards of {', '.join(short)}. Every rank that holds a shard must take "
        "part in the save, with the tensor under the same key."
    )


def _too_large(planner: Planner, size: int) -> CheckpointError:
    return CheckpointError(
        f"the manifest would have {size:,} bytes, over the limit of {manifest.MAX_BYTES:,}. Its "
        f"largest entry is {quoted(planner.largest())}; keep bulk data in tensors or arrays."
    )


def _participants_for(
    state: Any, path: str | os.PathLike[str], scope: Scope, extras: Extras
) -> Participants[Saver]:
    make = functools.partial(Saver, commit.absolute(path), extras.step)
    earlier_error = _background.unseen_error()
    try:
        participants = assemble(make, state, "checkpoint.save", scope)
    except Exception as error:
        raise error from earlier_error or error.__cause__
    participants.own.earlier_error = earlier_error
    participants.own.memory = extras.memory or participants.own.memory
    return participants


def save_now(state: Any, path: str | os.PathLike[str], scope: Scope, extras: Extras) -> None:
    def direct(participants: Participants[Saver]) -> list[str]:
        capture(participants)
        return write_and_commit(participants, extras)

    participants = _participants_for(state, path, scope, extras)
    with contextlib.closing(participants), gc_pause.allowed():
        warnings = participants.run(direct)
    warn(warnings)


def save_later(
    state: Any, path: str | os.PathLike[str], scope: Scope, extras: Extras
) -> SaveFuture:
    def stage(participants: Participants[Saver]) -> None:
        capture(participants)
        participants.each("stage")

    def finish() -> None:
        with contextlib.closing(participants):
            warnings = participants.run(functools.partial(write_and_commit, extras=extras))
        warn(warnings)

    participants = _participants_for(state, path, scope, extras)
    try:
        participants.run(stage)
        return _background.start(finish)
    except BaseException:
        participants.close()
        raise


def save(
    state: Any,
    path: str | os.PathLike[str],
    *,
    collective: bool = True,
    comm: Members | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> None:
    """Save a state in a folder, which keeps its old checkpoint until the new one is whole.

    Every rank of `comm` calls this, and either all raise or none does.

    Args:
        state: Modules, optimizers, tensors and plain values, in any nest of dicts, lists and
            tuples.
        path: A folder that all ranks see.
        collective: If False, one rank calls, and the owners of its RemoteModules and
            DistributedOptimizers write their own files.
        comm: An mpi4py communicator, a process group or a list of ranks. By default the whole job.
        timeout: Seconds for each wait for other ranks; None for no limit.

    Raises:
        CheckpointError: A value cannot be stored, a file cannot be written, or an earlier
            `async_save` failed unseen.
        DeadlineError, WorkerLostError: A rank did not take part in time, or has gone.
        ValueError: `path` is empty or a URL, or `comm` is invalid or given without `collective`.
        TypeError: `path` is not a path.
    """
    save_now(state, path, Scope(collective, comm, timeout), Extras())


def async_save(
    state: Any,
    path: str | os.PathLike[str],
    *,
    collective: bool = True,
    comm: Members | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> SaveFuture:
    """Copy a state, and then save it in the background.

    Args:
        state, path, collective, comm, timeout: As in `save`.

    Returns:
        A future for the commit. It raises a failure to write; if nobody asks it, the next save or
        the program's exit does.

    Raises:
        Exception: As in `save`, until the state is copied.
    """
    return save_later(state, path, Scope(collective, comm, timeout), Extras())
