"""CheckpointManager: a folder of numbered checkpoints, and stopping when the job is preempted."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT, Team
from mpirpc._mpi.transfer import exchange
from mpirpc._public import exported_by
from mpirpc._state.steps import Participants
from mpirpc.checkpoint import _background, _driver, _load, _save, _signals
from mpirpc.checkpoint._background import SaveFuture
from mpirpc.checkpoint._errors import warn
from mpirpc.checkpoint._format import commit
from mpirpc.checkpoint._participants import Scope
from mpirpc.checkpoint._retention import Retention
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import open_team

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm


def _name(step: int) -> str:
    step = operator.index(step)
    if step < 0:
        raise ValueError(f"a step cannot be negative, as {step} is")
    return f"step-{step:08d}"


@exported_by("mpirpc.checkpoint")
class CheckpointManager:
    """Keeps checkpoints in `folder`, one for each step, and deletes those no longer wanted.

    It keeps the latest `keep` (None for all), the steps that `keep_every` divides, and the
    `keep_best` with the lowest or highest metric, by `mode`. `signals=True` watches for SIGUSR1 and
    SIGTERM; see `save_if_preempted`. The other options are those of `save`. Building a manager
    neither communicates nor touches the folder.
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
        comm: Comm | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._folder = commit.absolute(folder)
        self._retention = Retention(keep, keep_every, keep_best, mode)
        self._scope = Scope(collective, comm, timeout)
        self._damaged: set[int] = set()
        self._metrics: dict[int, tuple[tuple[int, int], float | None]] = {}
        self._team: Team | None = None
        numbers = _signals.PREEMPTION if signals is True else tuple(signals or ())
        self._signal_flag = _signals.SignalFlag(numbers) if numbers else None

    def path(self, step: int) -> str:
        """The folder of a step's checkpoint, for `load`, `read` and `mpirpc ckpt`."""
        return os.path.join(self._folder, _name(step))

    def steps(self) -> list[int]:
        """The saved steps not known to be damaged, in order. Any rank may ask alone."""
        _background.wait()
        return list(self._survey()[0])

    def latest_step(self) -> int | None:
        return max(self.steps(), default=None)

    def best_step(self) -> int | None:
        """The step with the best metric, if any was saved with one."""
        _background.wait()
        return next(iter(self._retention.by_merit(self._survey()[0])), None)

    def save(self, step: int, state: Any, metric: float | None = None) -> None:
        _save.save_now(state, self.path(step), self._scope, self._extras(step, metric))
        self._damaged.discard(step)

    def async_save(self, step: int, state: Any, metric: float | None = None) -> SaveFuture:
        future = _save.save_later(state, self.path(step), self._scope, self._extras(step, metric))
        self._damaged.discard(step)
        return future

    def restore(self, state: Any, *, step: int | None = None, strict: bool = True) -> int | None:
        """Load the latest good checkpoint, or that of `step`. Returns its step, or None.

        A damaged one is passed over with a warning. If all are damaged, that is an error.
        """
        direct = functools.partial(self._direct_restore, step=step, strict=strict)
        with contextlib.closing(
            _load.participants_for(state, self._folder, self._scope)
        ) as participants:
            restored, damaged, warnings = participants.run(direct)
        self._damaged.update(damaged)
        warn(warnings)
        return restored

    def preempted(self) -> bool:
        """Whether a watched signal has reached any rank. Those that call `save` call this."""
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
        """Call once a step. True, on all ranks at the same step, means: it is saved, now leave."""
        if not self.preempted():
            return False
        self.save(step, state, metric)
        return True

    def close(self) -> None:
        """Wait for a background save, raise its error if that is unseen, and stop watching."""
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

    def __setstate__(self, state: dict[str, object]) -> None:
        renamed = {"_callers": "_scope", "_watch": "_signal_flag"}  # since mpirpc 0.1.0
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    def _extras(self, step: int, metric: float | None) -> _save.Extras:
        notes = {"step": operator.index(step), "metric": None if metric is None else float(metric)}
        return _save.Extras(notes, functools.partial(self._prune, operator.index(step)))

    def _folders(self) -> list[int]:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        steps = (int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{8,}", name))
        return sorted({step for step in steps if os.path.isdir(self.path(step))})

    def _committed(self) -> list[int]:
        return [step for step in self._folders() if commit.has_manifest(self.path(step))]

    def _survey(self) -> tuple[dict[int, float | None], set[int]]:
        """The good steps with their metrics, and the damaged ones."""
        good, damaged = {}, set()
        for step in self._folders():
            try:
                metric = self._metric(step)
            except FileNotFoundError:
                continue
            except DamagedCheckpointError:
                damaged.add(step)
            except CheckpointError:  # of a newer format, or unreadable: not ours to count or delete
                continue
            else:
                if step in self._damaged:
                    damaged.add(step)
                else:
                    good[step] = metric
        return good, damaged

    def _metric(self, step: int) -> float | None:
        status = os.stat(commit.manifest_path(self.path(step)))
        stamp = (status.st_ino, status.st_mtime_ns)
        if step not in self._metrics or self._metrics[step][0] != stamp:
            metric = commit.read_document(self.path(step))["notes"].get("metric")
            self._metrics[step] = stamp, metric if isinstance(metric, float) else None
        return self._metrics[step][1]

    def _prune(self, saved: int) -> None:
        self._damaged.discard(saved)
        for step in self._retention.expired(*self._survey(), saved):
            commit.delete(self.path(step))
        for step in self._folders():
            path = self.path(step)
            if not commit.has_manifest(path) and (step < saved or not _lost_manifest(path)):
                commit.clear_debris(path)

    def _direct_restore(
        self, participants: Participants[_load.Loader], step: int | None, strict: bool
    ) -> tuple[int | None, list[int], list[str]]:
        if step is not None:
            _load.direct_load(participants, strict, _name(step))
            return step, [], []
        damaged, warnings = [], []
        for candidate in reversed(self._folders()):
            path = self.path(candidate)
            if not commit.has_manifest(path):
                if _lost_manifest(path):
                    warnings.append(
                        f"skipped step {candidate}: {commit.manifest_path(path)} is missing"
                    )
                continue
            try:
                _load.direct_load(participants, strict, _name(candidate))
            except DamagedCheckpointError as error:
                damaged.append(candidate)
                warnings.append(f"skipped step {candidate}, which is damaged: {error}")
            else:
                return candidate, damaged, warnings
        if damaged:
            heading = f"every checkpoint in {self._folder} is damaged:"
            raise DamagedCheckpointError("\n".join([heading, *warnings]))
        return None, [], warnings


def _lost_manifest(path: str) -> bool:
    """Whether a folder without a manifest has a generation that was committed."""
    try:
        return not all(commit.generations(path).values())
    except FileNotFoundError:
        return False
