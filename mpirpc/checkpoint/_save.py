"""Saving: a participant's phases, the leader's order of them, and the public calls."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._state import gc_pause, planning
from mpirpc._state.participants import Participants
from mpirpc._state.plan import Names, Plan, Planner, trees
from mpirpc._state.planning import PlanMemory
from mpirpc._state.snapshot import Share, Snapshot
from mpirpc._state.staging import Staging
from mpirpc._state.stateful import LocalState
from mpirpc._state.values import Path, encode, quoted, to_json
from mpirpc.checkpoint import _background
from mpirpc.checkpoint._background import SaveFuture
from mpirpc.checkpoint._errors import warn
from mpirpc.checkpoint._format import commit, manifest, safetensors
from mpirpc.checkpoint._format.safetensors import PendingWrite, Seal
from mpirpc.checkpoint._run_folder import check_has_no_other_state
from mpirpc.checkpoint._scope import Scope, assemble
from mpirpc.errors import CheckpointError

if TYPE_CHECKING:
    from mpirpc.sharding.internal import Members


class Saver(Share):
    """One participant of a save. It adds the phases `stage`, `introduce` and `write`."""

    nobody_has = "no rank wrote"

    def __init__(self, folder: str, step: int | None, local_state: LocalState) -> None:
        super().__init__(local_state)
        self.folder = folder
        self.earlier_error: CheckpointError | None = None  # of a background save, still unseen
        self.memory = PlanMemory()
        self._step = step
        self._is_live = True  # whether the snapshot has the state's own memory, or a copy
        # By rank, since a driver that is also an owner is two participants in one process.
        self._staging = Staging(("checkpoint", local_state.rank))

    def arrive(self) -> bool:
        if self.earlier_error:
            raise self.earlier_error
        return super().arrive()

    def summary(self) -> int | None:
        return self._step

    def stage(self) -> None:
        """Copy the tensors to the host, so that the state may change while they are written."""
        snapshots = [self.snapshot, self._per_rank]
        self._staging.copy(parts for snapshot in snapshots for parts in snapshot.parts.values())
        for snapshot in snapshots:
            snapshot.release()
        self._is_live = False

    def introduce(self) -> tuple[bytes, str]:
        return self.outline(), self.memory.token

    def write(self, suffix: str, generation: str, plan: Plan | None) -> tuple[dict[int, Seal], int]:
        """Write this participant's files into the folder whose name has `suffix` added.

        Without a plan, it follows the one that it remembers. It returns the files' seals, and how
        many elements of the plan's tensors they hold.
        """
        if plan is not None:
            self.memory.plan, self.memory.token = plan, generation
        plan, folder, rank = self.memory.plan, self.folder + suffix, self.local_state.rank
        assert plan is not None
        commit.check_visible(folder, generation)
        files: dict[int, list[PendingWrite]] = defaultdict(list)
        with gc_pause.paused():
            for _, stored, cell, file, tensor in self.cells_to_supply(plan):
                files[file].append(
                    PendingWrite(stored.name, stored.dtype, cell, tensor.detach, self._is_live)
                )
        record = _RankRecordWriter(plan, self.local_state.position)
        record.add_per_rank(self._per_rank)
        if self.local_state.collective:
            record.add_differing(self.snapshot, self.own_differences)
        metadata = {}
        if record.values or record.keys:
            files[rank] += record.writes
            metadata[rank] = {safetensors.PER_RANK: record.to_json()}
        seals = {}
        for file, writes in files.items():
            target = os.path.join(folder, generation, manifest.file_name(file))
            seals[file] = safetensors.write(target, writes, metadata.get(file, {}))
        return seals, self.supplied().total()

    @property
    def _per_rank(self) -> Snapshot:
        assert self.snapshot.per_rank is not None
        return self.snapshot.per_rank

    def close(self) -> None:
        super().close()
        self._staging.give_back()


class _RankRecordWriter:
    """Collects what only one rank has. That goes into its own file, and not into the manifest,
    which would otherwise grow with the number of ranks."""

    def __init__(self, plan: Plan, position: int) -> None:
        self.values: dict[str, Any] = {}
        self.keys: dict[int, list[Any]] = {}
        self.writes: list[PendingWrite] = []
        self._tensors: dict[str, Any] = {}
        self._plan, self._position = plan, position

    @functools.cached_property
    def _names(self) -> Names:
        return Names(stored.name for _, stored in self._plan.all_tensors())

    def _add_tensor(self, snapshot: Snapshot, path: Path, names: dict[Path, str]) -> str:
        """Return the name of this rank's copy. `names` has those of the tensors written so far."""
        item = snapshot.items[path]
        if (first := item.tied_to or path) not in names:
            name = names[first] = self._names.new(first, f"@{self._position}")
            self._tensors[name] = {"dtype": item.dtype, "shape": item.shape}
            parts = snapshot.parts_at(path)
            self.writes += [PendingWrite(name, item.dtype, box, it.detach) for box, it in parts]
        return names[first]

    def add_per_rank(self, snapshot: Snapshot) -> None:
        written: dict[Path, str] = {}
        tensors = [path for path, item in snapshot.items.items() if item.dtype]
        named = {path: self._add_tensor(snapshot, path, written) for path in tensors}
        self._add_values(trees(snapshot.items, named), self._plan.per_rank)

    def add_differing(self, snapshot: Snapshot, own_differences: Collection[Path]) -> None:
        """Record this rank's copy of each value that differs, and its keys in uneven containers."""
        plan, named = self._plan, {}
        if not (plan.differing or plan.uneven):
            return
        items = {  # the parts of a sparse tensor lie up to two levels below it
            path: item
            for path, item in snapshot.items.items()
            if any(place in plan.differing for place in (path, path[:-1], path[:-2]))
        }
        written: dict[Path, str] = {}
        for path, item in items.items():
            if item.layout is not None and (path, item.layout) in plan.other_copies:
                named[path] = plan.other_copies[path, item.layout].name
            elif item.dtype and path in own_differences:
                named[path] = self._add_tensor(snapshot, path, written)
            elif item.dtype:
                named[path] = plan.first_copies[path]
        names = {path: how.name for path, how in plan.differing.items()}
        self._add_values(trees(items, named), names)
        numbers = {path: at for at, path in enumerate(plan.uneven) if path in snapshot.items}
        self.keys = {number: [] for number in numbers.values()}
        for path in snapshot.items:
            if path and path[:-1] in numbers:
                self.keys[numbers[path[:-1]]].append(encode(path[-1], path))

    def _add_values(self, nodes: Mapping[Path, Any], names: Mapping[Path, str]) -> None:
        self.values.update((name, nodes[path]) for path, name in names.items() if path in nodes)

    def to_json(self) -> str:
        return to_json({"values": self.values, "tensors": self._tensors, "keys": self.keys})


class Destination:
    """The folder of a save, and what the leader does around the write. A manager extends this."""

    step: int | None = None  # which all ranks must agree on

    def __init__(self, folder: str | os.PathLike[str], memory: PlanMemory | None = None) -> None:
        self.folder = commit.absolute(folder)
        self.memory = memory or PlanMemory()
        self.warnings: list[str] = []

    def prepare(self) -> tuple[Mapping[str, Any], str]:
        """Return the manifest's notes, and a suffix for the name of the folder to write to."""
        check_has_no_other_state(self.folder)
        return {}, ""

    def commit(self, generation: commit.Generation, data: bytes) -> None:
        generation.commit(data)

    def delete_old_files(self) -> None:
        commit.sweep(self.folder)


def capture(participants: Participants[Saver]) -> None:
    steps = planning.capture(participants)
    leader = participants.own.local_state.rank
    for rank, step in steps.items():
        if step != steps[leader]:
            raise CheckpointError(
                f"rank {leader} is saving step {steps[leader]}, but rank {rank} step {step}"
            )


def write_and_commit(participants: Participants[Saver], destination: Destination) -> list[str]:
    """Run the rest of a save, after `capture`. Return its warnings."""
    local_state, memory = participants.own.local_state, participants.own.memory
    introductions = participants.each("introduce")
    outlines = {rank: outline for rank, (outline, _) in introductions.items()}
    planner = planning.make_planner(participants, outlines, memory, keeps_all_buffers=True)
    plan = planner.plan(local_state.job_size)
    if plan.differing and not local_state.collective:
        raise CheckpointError(f"the owners of {quoted(next(iter(plan.differing)))} disagree on it")
    is_known = plan is memory.plan and len({token for _, token in introductions.values()}) == 1
    optimizers = planner.optimizers()
    notes, suffix = destination.prepare()
    generation = commit.Generation(destination.folder + suffix)
    try:
        generation.begin()
        reports = participants.each("write", suffix, generation.name, None if is_known else plan)
        planning.check_complete(participants, plan, [count for _, count in reports.values()])
        contents = manifest.Manifest(
            generation=generation.name,
            block_bytes=safetensors.BLOCK_BYTES,
            ranks=tuple(outlines)[: local_state.callers],
            files={file: seal for seals, _ in reports.values() for file, seal in seals.items()},
            tensors={stored.name: stored for _, stored in plan.all_tensors()},
            tree=planner.tree(),
            notes=notes,
            optimizers=optimizers,
            modules=planner.modules(),
            differing=plan.differing,
            uneven=plan.uneven if local_state.collective else [],
        )
        if len(data := manifest.to_bytes(contents)) > manifest.MAX_BYTES:
            raise _too_large(planner, len(data))
        destination.commit(generation, data)
    except BaseException:
        generation.abandon()
        raise
    try:
        destination.delete_old_files()
    except OSError as error:
        destination.warnings.append(
            f"{destination.folder} is saved, but older files could not be deleted: {error}"
        )
    return destination.warnings


def _too_large(planner: Planner, size: int) -> CheckpointError:
    return CheckpointError(
        f"the manifest would have {size:,} bytes, over the limit of {manifest.MAX_BYTES:,}. Its "
        f"largest entry is {quoted(planner.largest())}; keep bulk data in tensors or arrays."
    )


def _participants_for(state: Any, destination: Destination, scope: Scope) -> Participants[Saver]:
    make = functools.partial(Saver, destination.folder, destination.step)
    earlier_error = _background.unseen_error()
    try:
        participants = assemble(make, state, "checkpoint.save", scope)
    except Exception as error:
        raise error from earlier_error or error.__cause__
    participants.own.earlier_error = earlier_error
    participants.own.memory = destination.memory
    return participants


def save_now(state: Any, destination: Destination, scope: Scope) -> None:
    def direct(participants: Participants[Saver]) -> list[str]:
        capture(participants)
        return write_and_commit(participants, destination)

    participants = _participants_for(state, destination, scope)
    with contextlib.closing(participants), gc_pause.allowed():
        warnings = participants.run(direct)
    warn(warnings)


def save_later(state: Any, destination: Destination, scope: Scope) -> SaveFuture:
    def stage(participants: Participants[Saver]) -> None:
        capture(participants)
        participants.each("stage")

    def finish() -> None:
        with contextlib.closing(participants):
            warnings = participants.run(lambda _: write_and_commit(participants, destination))
        warn(warnings)

    participants = _participants_for(state, destination, scope)
    try:
        participants.run(stage)
        participants.own.resume_steps()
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
        CheckpointError: A value cannot be stored, a file cannot be written, the folder holds
            another kind of state, or an earlier `async_save` failed unseen.
        DeadlineError, WorkerLostError: A rank did not take part in time, or has gone.
        ValueError: `path` is empty or a URL, or `comm` is invalid or given without `collective`.
        TypeError: `path` is not a path.
    """
    save_now(state, Destination(path), Scope(collective, comm, timeout))


def async_save(
    state: Any,
    path: str | os.PathLike[str],
    *,
    collective: bool = True,
    comm: Members | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> SaveFuture:
    """Copy a state, and then save it in the background.

    The copy has all that this rank holds, replicated tensors too, and its memory is kept for the
    next call. Saves, loads, `read` and a manager's queries first wait for a background save.

    Args:
        state, path, collective, comm, timeout: As in `save`.

    Returns:
        A future for the commit. It raises a failure to write; if nobody asks it, the next save or
        the program's exit does.

    Raises:
        Exception: As in `save`, until the state is copied.
    """
    return save_later(state, Destination(path), Scope(collective, comm, timeout))
