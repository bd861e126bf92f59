"""CheckpointManager: a folder of numbered checkpoints, and stopping when the job is preempted."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT, Team
from mpirpc._mpi.transfer import exchange
from mpirpc._process import network_files
from mpirpc._public import exported_by
from mpirpc._state import gc_pause
from mpirpc._state.steps import Participants
from mpirpc.checkpoint import _background, _driver, _load, _save, _signals
from mpirpc.checkpoint._background import SaveFuture
from mpirpc.checkpoint._errors import warn
from mpirpc.checkpoint._format import commit, foreign
from mpirpc.checkpoint._participants import Scope
from mpirpc.checkpoint._retention import Line, Retention, line_from
from mpirpc.checkpoint._steps import StepFolder, name_of, notes_of
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import open_team

if TYPE_CHECKING:
    from mpirpc.sharding.internal import Members

_NOT_OURS = "{} holds a checkpoint of another format, which checkpoint.load can read"


def _listed(steps: Sequence[object]) -> str:
    shown = [*steps[:5], "...", *steps[-15:]] if len(steps) > 21 else steps
    return ", ".join(map(str, shown))


@exported_by("mpirpc.checkpoint")
class CheckpointManager:
    """Keeps checkpoints in a folder, one for each step, and deletes those no longer wanted.

    Building one neither communicates nor touches the folder. As a context manager, it closes itself
    at the end.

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

    _has_begun = False  # on the leader: whether it has restored or saved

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
        self._steps = StepFolder(commit.absolute(folder))
        self._retention = Retention(keep, keep_every, keep_best, mode)
        self._scope = Scope(collective, comm, timeout)
        self._damaged: set[int] = set()
        self._rollback: Line | None = None  # on the leader, from a restore until the next commit
        self._plans = _save.PlanMemory()
        self._team: Team | None = None
        numbers = _signals.PREEMPTION if signals is True else tuple(signals or ())
        self._signal_flag = _signals.SignalFlag(numbers) if numbers else None

    def path(self, step: int) -> str:
        """Name the folder of a step, for `load`, `read` and `mpirpc ckpt`.

        Args:
            step: It need not have been saved.

        Returns:
            The absolute path.

        Raises:
            TypeError, ValueError: `step` is not a whole number from 0 up.
        """
        return self._steps.path(step)

    def steps(self) -> list[int]:
        """List the saved steps. Any rank may ask alone.

        Returns:
            Those not known to be damaged, in order, abandoned ones included.

        Raises:
            CheckpointError: The folder is a file.
        """
        _background.wait()
        return [step for step in self._steps.records() if step not in self._damaged]

    def latest_step(self) -> int | None:
        """Find the step that `restore` would try first. Any rank may ask alone.

        Returns:
            The latest that is neither abandoned nor known to be damaged, or None.

        Raises:
            CheckpointError: The folder is a file.
        """
        _background.wait()
        return max(self._survey()[0], default=None)

    def best_step(self) -> int | None:
        """Find the step with the best metric. Any rank may ask alone.

        Returns:
            The best that is neither abandoned nor known to be damaged; None if none has a metric.

        Raises:
            CheckpointError: The folder is a file.
        """
        _background.wait()
        return next(iter(self._retention.by_merit(self._survey()[0])), None)

    def delete(self, step: int) -> None:
        """Delete a step, if it is there; of a link, only the link. One rank may call this, or all.

        Args:
            step: Its number.

        Raises:
            CheckpointError: Its files cannot be deleted.
        """
        _background.wait()
        try:
            self._steps.keep_line()
            self._steps.delete(step)
        except OSError as error:
            raise CheckpointError(f"cannot delete {self.path(step)}: {error}") from error
        self._damaged.discard(step)

    def save(self, step: int, state: Any, metric: float | None = None) -> None:
        """Save a step, and after the commit delete the steps that are no longer wanted.

        Args:
            step: A whole number from 0 up, the same on all ranks.
            state: As in `checkpoint.save`.
            metric: For `keep_best` and `best_step`. The first rank's counts.

        Raises:
            CheckpointError: The ranks give different steps, or the save fails.
            DeadlineError, WorkerLostError: A rank did not take part in time, or has gone.
            TypeError, ValueError: `step` is not such a number.
        """
        _save.save_now(state, self.path(step), self._scope, self._extras(step, metric))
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
        future = _save.save_later(state, self.path(step), self._scope, self._extras(step, metric))
        self._damaged.discard(step)
        return future

    def restore(self, state: Any, *, step: int | None = None, strict: bool = True) -> int | None:
        """Load the latest good checkpoint. A damaged one is passed over with a warning.

        Args:
            state, strict: As in `checkpoint.load`.
            step: Load this one instead. A save after that abandons the later steps.

        Returns:
            The step that was loaded, or None if the folder has none.

        Raises:
            DamagedCheckpointError: Every checkpoint is damaged, or that of `step` is.
            CheckpointError: There is no such `step`, only abandoned steps are left, or the folder
                is itself a checkpoint.
            StateMismatchError, DeadlineError, WorkerLostError: As in `checkpoint.load`.
        """
        direct = functools.partial(self._direct_restore, step=step, strict=strict)
        participants = _load.participants_for(state, self._steps.folder, self._scope)
        with contextlib.closing(participants), gc_pause.allowed():
            restored, damaged, warnings = participants.run(direct)
        self._damaged.update(damaged)
        warn(warnings)
        return restored

    def preempted(self) -> bool:
        """Ask whether the job is about to end. The ranks that call `save` call this together.

        Returns:
            Whether a watched signal has reached any rank.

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

    def _extras(self, step: int, metric: float | None) -> _save.Extras:
        step, metric = operator.index(step), None if metric is None else float(metric)
        warnings: list[str] = []
        prepare = functools.partial(self._prepare, step, metric, warnings)
        prune = functools.partial(self._prune, step)
        return _save.Extras(step, prepare, prune, self._plans, warnings)

    def _prepare(self, step: int, metric: float | None, warnings: list[str]) -> dict[str, Any]:
        self._steps.check_is_no_checkpoint(of_any_kind=False)
        records = self._steps.records()
        line, old = self._rollback or self._steps.line(records), records.get(step)
        live = {n: r.generation for n, r in records.items() if r.generation not in line.abandoned}
        if not self._has_begun and (ahead := [n for n in live if n >= step]):
            line = Line(line.rollbacks + 1, line.abandoned | {live[n] for n in ahead})
            warnings.append(
                f"step {step} was saved without a restore, and {self._steps.folder} already had "
                f"the steps {_listed(ahead)}. Those are now abandoned: they stay on disk, but a "
                "restart goes on from the new saves. Call restore first to continue a run, or give "
                "a new run its own folder."
            )
        self._steps.make_room(step, old if old and old.generation in line.abandoned else None)
        notes: dict[str, Any] = {"step": step, "metric": metric}
        if line.rollbacks:
            notes.update(notes_of(line))
        return notes

    def _survey(self) -> tuple[dict[int, float | None], set[int]]:
        """Of the latest line, the good steps with their metrics, and the damaged ones."""
        records = self._steps.records()
        abandoned = self._steps.line(records).abandoned
        live = {step: r.metric for step, r in records.items() if r.generation not in abandoned}
        damaged = self._damaged & live.keys()
        return {step: metric for step, metric in live.items() if step not in damaged}, damaged

    def _candidates(self) -> list[int]:
        """The steps that no rollback has abandoned, in any condition."""
        records = self._steps.records()
        abandoned = self._steps.line(records).abandoned
        left = {step for step, record in records.items() if record.generation in abandoned}
        return [step for step in self._steps.numbers() if step not in left]

    def _prune(self, saved: int) -> None:
        self._damaged.discard(saved)
        self._rollback, self._has_begun = None, True
        self._steps.keep_line()
        for step in self._retention.expired(*self._survey(), saved):
            self._steps.delete(step)
        self._steps.clear_debris()

    def _direct_restore(
        self, participants: Participants[_load.Loader], step: int | None, strict: bool
    ) -> tuple[int | None, list[int], list[str]]:
        self._steps.check_is_no_checkpoint(of_any_kind=True)
        if step is not None:
            is_there = network_files.exists(self.path(step))
            if not is_there and step not in (there := self._steps.numbers()):
                has = f"it has the steps {_listed(there)}" if there else "it has no steps"
                raise CheckpointError(
                    f"no checkpoint of step {step} in {self._steps.folder}: {has}"
                )
            _, warnings = _load.direct_load(participants, strict, name_of(step))
            records = self._steps.records()
            latest, self._has_begun = self._steps.line(records), True
            self._rollback = line_from(step, records, latest) if step in records else None
            return step, [], warnings
        damaged, warnings = [], []
        for candidate in reversed(self._candidates()):
            path = self.path(candidate)
            if not commit.has_manifest(path):
                if loss := self._steps.loss(candidate):
                    damaged.append(candidate)
                    warnings.append(f"skipped step {candidate}: {loss}")
                elif foreign.has_weights(path):
                    warnings.append(f"skipped step {candidate}: {_NOT_OURS.format(path)}")
                continue
            try:
                warnings += _load.direct_load(participants, strict, name_of(candidate))[1]
            except DamagedCheckpointError as error:
                damaged.append(candidate)
                warnings.append(f"skipped step {candidate}, which is damaged: {error}")
            else:
                self._rollback, self._has_begun = None, True
                return candidate, damaged, warnings
        folder = self._steps.folder
        if damaged:
            heading = f"every checkpoint in {folder} is damaged:"
            way = "To start afresh, move them away, or delete each with the manager's delete(step)."
            raise DamagedCheckpointError("\n".join([heading, *warnings, way]))
        if left := [*map(name_of, self._steps.records()), *self._steps.set_aside()]:
            raise CheckpointError(
                f"{folder} has only abandoned steps: {_listed(left)}. Go back to one with "
                "restore(step=...) or checkpoint.load, or delete them to start afresh."
            )
        if foreign.has_weights(folder):
            warnings.append(f"there is no step to restore: {_NOT_OURS.format(folder)}")
        return None, [], warnings
