"""CheckpointManager: a folder of numbered checkpoints, and stopping when the job is preempted."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT, Team
from mpirpc._mpi.transfer import exchange
from mpirpc._process import network_files
from mpirpc._public import exported_by
from mpirpc._state import gc_pause
from mpirpc._state.participants import Participants
from mpirpc._state.planning import PlanMemory
from mpirpc.checkpoint import _background, _driver, _load, _save, _signals
from mpirpc.checkpoint._background import SaveFuture
from mpirpc.checkpoint._errors import warn
from mpirpc.checkpoint._format import commit
from mpirpc.checkpoint._retention import Retention
from mpirpc.checkpoint._run_folder import RunFolder, name_of, notes_of
from mpirpc.checkpoint._scope import Scope
from mpirpc.errors import CheckpointError, DamagedCheckpointError, StateMismatchError
from mpirpc.sharding.internal import open_team

if TYPE_CHECKING:
    from mpirpc.sharding.internal import Members

_RESTORE_ATTEMPTS = 20


def _listed(steps: Sequence[object]) -> str:
    shown = [*steps[:5], "...", *steps[-15:]] if len(steps) > 21 else steps
    return ", ".join(map(str, shown))


@exported_by("mpirpc.checkpoint")
class CheckpointManager:
    """Keeps checkpoints in a folder, one for each step, and deletes those no longer wanted.

    Building one neither communicates nor touches the folder. As a context manager, it closes itself
    at the end.

    A save abandons every step that is not of this manager's run: the later steps after
    `restore(step=...)`, the damaged steps that `restore` skipped, all old steps if there was no
    `restore`, and all earlier saves if the new step's number is lower. The last two cases warn. So
    continue a run with `restore`, and not with `checkpoint.load`. From then on, `restore`,
    `latest_step`, `best_step` and `keep` ignore those steps, also after a restart. They stay on
    disk and in `steps()` until you `delete` them.

    A save overwrites only the step that the same manager saved last. Any other step with the same
    number is renamed to `step-N.abandoned-...`. Only `checkpoint.load` reads such a folder, and you
    remove it yourself.

    Workers of a DataLoader or a `multiprocessing` pool that start while signals are watched have
    those signals blocked. So do the programs that they start: end those with `kill()`.

    Args:
        folder: The run's folder, which all ranks see.
        keep: How many of the latest steps to keep; None for all.
        keep_every: Also keep the steps that this divides.
        keep_best: Also keep so many steps with the best metric.
        mode: Whether the best metric is the lowest, "min", or the highest, "max".
        signals: The signals that `preempted` reports; True for SIGUSR1 and SIGTERM.
        collective, comm, timeout: As in `checkpoint.save`.

    Raises:
        ValueError: An argument is out of its range, `folder` is a URL, or `signals` is given off
            the main thread.
        TypeError: `folder` is not a path.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        keep_every: int | None = None,
        keep_best: int = 0,
        mode: Literal["min", "max"] = "min",
        signals: bool | Iterable[int] = False,
        collective: bool = True,
        comm: Members | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._folder = RunFolder(commit.absolute(folder))
        self._retention = Retention(keep, keep_every, keep_best, mode)
        self._scope = Scope(collective, comm, timeout)
        self._damaged: set[int] = set()  # the steps that a restore has passed over
        self._run = _Run()  # only the leader keeps this up to date
        self._plans = PlanMemory()
        self._team: Team | None = None
        numbers = _signals.PREEMPTION if signals is True else tuple(signals or ())
        self._signal_flag = _signals.SignalFlag(numbers) if numbers else None

    def path(self, step: int) -> str:
        """Return the absolute path of a step's folder, for `load`, `read` and `mpirpc ckpt`.

        Args:
            step: It need not have been saved.

        Raises:
            TypeError, ValueError: `step` is not a whole number from 0 up.
        """
        return self._folder.path(step)

    def steps(self) -> list[int]:
        """Return the saved steps in order, abandoned ones too, but none known to be damaged.

        Any rank may ask alone.

        Raises:
            CheckpointError: The folder is a file.
        """
        _background.wait()
        return [step for step in self._folder.records() if step not in self._damaged]

    def latest_step(self) -> int | None:
        """Return the step that `restore` would try first, or None. Any rank may ask alone.

        Raises:
            CheckpointError: The folder is a file.
        """
        _background.wait()
        self._folder.finish_replacing()
        # With only unreadable steps, None would let a program skip `restore`, and start afresh.
        steps = self._live_metrics() or filter(self._folder.is_occupied, self._folder.live_steps())
        return max(steps, default=None)

    def best_step(self) -> int | None:
        """Return the step with the best metric, or None if no step has one.

        Steps that are abandoned or known to be damaged do not count. Any rank may ask alone.

        Raises:
            CheckpointError: The folder is a file.
        """
        _background.wait()
        return next(iter(self._retention.by_merit(self._live_metrics())), None)

    def delete(self, step: int) -> None:
        """Delete a step, if it is there; of a link, only the link. One rank may call this, or all.

        Args:
            step: Its number.

        Raises:
            CheckpointError: Its files cannot be deleted.
        """
        _background.wait()
        try:
            self._folder.keep_lineage()
            self._folder.delete(step)
        except OSError as error:
            raise CheckpointError(f"cannot delete {self.path(step)}: {error}") from error
        self._damaged.discard(step)

    def save(self, step: int, state: Any, metric: float | None = None) -> None:
        """Save a step, and after the commit delete the steps that are no longer wanted.

        Only this run's own steps are ever deleted or replaced. Any others are abandoned.

        Args:
            step: A whole number from 0 up, the same on all ranks.
            state: As in `checkpoint.save`.
            metric: For `keep_best` and `best_step`. The first rank's counts. A step that is saved
                again without one keeps its old one.

        Raises:
            CheckpointError: The ranks give different steps, or the save fails.
            DeadlineError, WorkerLostError: A rank did not take part in time, or has gone.
            TypeError, ValueError: `step` is not such a number.
        """
        _save.save_now(state, _StepDestination(self, step, metric), self._scope)
        self._damaged.discard(step)

    def async_save(self, step: int, state: Any, metric: float | None = None) -> SaveFuture:
        """Copy a state, and then save it as a step in the background.

        Args:
            step, state, metric: As in `save`.

        Returns:
            A future for the commit, as from `checkpoint.async_save`.

        Raises:
            Exception: As in `save`, until the state is copied.
        """
        future = _save.save_later(state, _StepDestination(self, step, metric), self._scope)
        self._damaged.discard(step)
        return future

    def restore(self, state: Any, *, step: int | None = None, strict: bool = True) -> int | None:
        """Load the latest good checkpoint. A damaged one is passed over with a warning.

        Args:
            state, strict: As in `checkpoint.load`. A warning names any keys that were left out.
            step: Load this one instead. A save after that abandons the later steps.

        Returns:
            The step that was loaded, or None if the folder has none.

        Raises:
            DamagedCheckpointError: Every checkpoint is damaged, or that of `step` is.
            CheckpointError: There is no such `step`, only abandoned steps are left, or the folder
                holds another kind of checkpoint that may be newer.
            StateMismatchError, DeadlineError, WorkerLostError: As in `checkpoint.load`.
        """
        direct = functools.partial(self._direct_restore, step=step, strict=strict)
        participants = _load.participants_for(state, self._folder.folder, self._scope)
        with contextlib.closing(participants), gc_pause.allowed():
            restored, damaged, warnings = participants.run(direct)
        self._damaged.update(damaged)
        warn(warnings)
        return restored

    def preempted(self) -> bool:
        """Return whether a watched signal has reached any rank, so that the job is about to end.

        The ranks that call `save` call this together.

        Raises:
            ValueError: This manager watches no signals.
            CheckpointError: With `collective=False`, a worker is not watching.
            DeadlineError, WorkerLostError: A rank did not take part in time, or has gone.
        """
        if self._signal_flag is None:
            raise ValueError("this manager watches no signals: build it with signals=True")
        collective, comm, timeout = self._scope
        mine = _signals.received() or 0
        if not collective:
            return _driver.any_worker_signalled(timeout) or mine > 0
        self._team = self._team or open_team("CheckpointManager", comm, timeout)
        if self._team is None:
            return mine > 0
        return exchange.greatest(self._team, mine, "CheckpointManager.preempted") > 0

    def save_if_preempted(self, step: int, state: Any, metric: float | None = None) -> bool:
        """Save if a watched signal has reached any rank. Call this once a step.

        Args:
            step, state, metric: As in `save`.

        Returns:
            True, on all ranks at the same step, if it has saved. Then end the program.

        Raises:
            Exception: As in `preempted` and `save`.
        """
        if not self.preempted():
            return False
        self.save(step, state, metric)
        return True

    def close(self) -> None:
        """Wait for a background save, and stop watching for signals.

        Raises:
            CheckpointError: That save failed, and nobody has asked its future.
        """
        try:
            _background.raise_unseen_error()
        finally:
            if self._signal_flag is not None:
                self._signal_flag.close()
            if self._team is not None:
                self._team.close()
            self._signal_flag = self._team = None

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _live_metrics(self) -> dict[int, float | None]:
        """Return the metric of each step that is neither abandoned nor known to be damaged."""
        records = self._folder.records()
        abandoned = self._folder.lineage(records).abandoned
        return {
            step: record.metric
            for step, record in records.items()
            if record.generation not in abandoned and step not in self._damaged
        }

    def _direct_restore(
        self, participants: Participants[_load.Loader], step: int | None, strict: bool
    ) -> tuple[int | None, list[int], list[str]]:
        """Return the step that was loaded, the steps that were damaged, and the warnings.

        A job that is still training may delete a step while this one reads it. That looks like
        damage, so a restore that has met any is repeated if the folder has changed meanwhile.
        """
        for _ in range(_RESTORE_ATTEMPTS):
            before = self._folder.committed()
            try:
                result = self._restore_once(participants, step, strict)
            except StateMismatchError:
                raise
            except CheckpointError:
                if self._folder.committed() == before:
                    raise
            else:
                restored, damaged, _ = result
                is_latest = not damaged and restored == max(before, default=None)
                if (
                    step is not None
                    or is_latest
                    or self._folder.committed().keys() >= before.keys()
                ):
                    return result
        raise CheckpointError(
            f"another job deleted each step in {self._folder.folder} before it could be read, "
            f"{_RESTORE_ATTEMPTS} times. Give that job's manager a larger `keep`."
        )

    def _restore_once(
        self, participants: Participants[_load.Loader], step: int | None, strict: bool
    ) -> tuple[int | None, list[int], list[str]]:
        folder = self._folder
        folder.check_is_no_checkpoint()
        folder.finish_replacing()
        if step is not None:
            if not network_files.exists(self.path(step)) and step not in (
                there := folder.numbers()
            ):
                has = f"it has the steps {_listed(there)}" if there else "it has no steps"
                raise CheckpointError(f"no checkpoint of step {step} in {folder.folder}: {has}")
            return step, [], self._load_step(participants, step, strict)
        damaged, warnings = [], []
        for candidate in reversed(folder.live_steps()):
            if not commit.has_manifest(self.path(candidate)):
                if loss := folder.loss(candidate):
                    damaged.append(candidate)
                    warnings.append(f"skipped step {candidate}: {loss}")
                continue
            self._check_for_other_state(candidate)
            try:
                return (
                    candidate,
                    damaged,
                    warnings + self._load_step(participants, candidate, strict),
                )
            except DamagedCheckpointError as error:
                damaged.append(candidate)
                warnings.append(f"skipped step {candidate}, which is damaged: {error}")
        if damaged:
            heading = f"every checkpoint in {folder.folder} is damaged:"
            advice = "To start afresh, give the run a new folder."
            raise DamagedCheckpointError("\n".join([heading, *warnings, advice]))
        self._check_for_other_state(None)
        committed = [n for n in folder.numbers() if folder.is_occupied(n)]
        if left := [*map(name_of, committed), *folder.moved("abandoned")]:
            raise CheckpointError(
                f"{folder.folder} has only abandoned steps: {_listed(left)}. Go back to one with "
                "restore(step=...) or checkpoint.load. To start afresh, give the run a new folder."
            )
        return None, [], []

    def _check_for_other_state(self, step: int | None) -> None:
        if (path := self._folder.other_state(after=step)) is not None:
            outcome = "start afresh" if step is None else f"go back to step {step}"
            raise CheckpointError(
                f"{path} is not a step that a CheckpointManager saved, so restore would {outcome} "
                "and ignore it. To go on from it, use checkpoint.load. Otherwise move it out of "
                f"{self._folder.folder}, or name a step in restore(step=...)."
            )

    def _load_step(
        self, participants: Participants[_load.Loader], step: int, strict: bool
    ) -> list[str]:
        """Load a step, and make it the one that the run goes on from. Return the warnings."""
        records = self._folder.records()  # first, so that no later save of that step counts as own
        own = self._folder.line_of(step, records) if step in records else {}
        loaded = _load.direct_load(participants, strict, name_of(step))
        self._run = _Run(own, seen=set().union(*self._folder.generations(records).values()))
        if not loaded.left_out:
            return loaded.warnings
        return [*loaded.warnings, f"step {step} was restored in part: {loaded.left_out}"]


@dataclass
class _Run:
    """The line of saves that a manager is continuing."""

    own: dict[int, str] = field(default_factory=dict)  # the generation of each of its own steps
    seen: set[str] = field(default_factory=set)  # generations whose abandonment is no surprise
    last_saved: int | None = None  # since the restore; the only step that a save may overwrite


class _StepDestination(_save.Destination):
    """A save of one step, which abandons every step in the folder that is not the run's own."""

    step: int

    def __init__(self, manager: CheckpointManager, step: int, metric: float | None) -> None:
        super().__init__(manager.path(step), manager._plans)
        self.step = operator.index(step)
        self._manager, self._steps = manager, manager._folder
        self._metric = None if metric is None else float(metric)

    def prepare(self) -> tuple[Mapping[str, Any], str]:
        steps, step, run = self._steps, self.step, self._manager._run
        steps.check_is_no_checkpoint()
        steps.finish_replacing()
        records = steps.records()
        present, lineage = steps.generations(records), steps.lineage(records)
        own = {n: each for n, each in run.own.items() if each in present.get(n, ())}
        why = "without a restore" if run.last_saved is None and not run.seen else "by this run"
        if step < max(own, default=step):  # as when a loop counts from 0 again
            why, run, own = f"after step {max(own)}", _Run(), {}
        if step in own and os.path.islink(self.folder):
            raise CheckpointError(
                f"{self.folder} is a link, and a save would replace what is in "
                f"{os.readlink(self.folder)}. Save another step, or call delete({step}), which "
                "removes only the link."
            )
        self._overwrites = step in own and step == run.last_saved
        self._suffix = ""
        if steps.is_occupied(step) and not self._overwrites:
            self._suffix = steps.incoming_suffix()
        else:
            super().prepare()
        others = {n: each - {own.get(n)} for n, each in present.items()}
        expected = lineage.abandoned | run.seen
        if surprises := [n for n, each in others.items() if not each <= expected]:
            self.warnings.append(
                f"step {step} was saved {why}, and {steps.folder} had the steps "
                f"{_listed(surprises)}, which this run does not continue. Those are now abandoned: "
                "they stay on disk, but a restart resumes from the new saves. To continue a run, "
                "call restore and count on from its step. Give a new run a folder of its own."
            )
        lineage = lineage.abandoning(lineage.abandoned.union(*others.values()) - {*own.values()})
        self._next = _Run(own, {*lineage.abandoned}, step)
        metric = self._metric
        if metric is None and step in own and step in records:
            metric = records[step].metric  # as when `save_if_preempted` follows a save
        ancestors = " ".join(each for number, each in own.items() if number != step)
        notes = {"step": step, "metric": metric, "ancestors": ancestors}
        return notes | (notes_of(lineage) if lineage.rollbacks else {}), self._suffix

    def commit(self, generation: commit.Generation, data: bytes) -> None:
        if not (self._suffix or self._overwrites) and commit.has_manifest(self.folder):
            raise CheckpointError(
                f"another job has just saved {self.folder}. Give each run a folder of its own."
            )
        generation.commit(data)
        if self._suffix:
            self._steps.replace(self.step, self._suffix)
        self._next.own[self.step] = generation.name
        self._manager._run = self._next

    def delete_old_files(self) -> None:
        super().delete_old_files()
        self._steps.keep_lineage()
        records, own = self._steps.records(), self._next.own
        metrics = {n: it.metric for n, it in records.items() if it.generation == own.get(n)}
        for step in self._manager._retention.expired(metrics):
            self._steps.delete(step)
        self._steps.clear_debris()
