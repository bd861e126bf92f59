"""Pauses a DistributedOptimizer's steps on all its owners, at a point where they agree.

A checkpoint or a `state_dict` of a model on several owners must be of one step. So its reader first
puts a `Hold` on every owner, which keeps new steps waiting. Each hold reports the owner's step
logs, and an owner that lags is then let through just the steps that it lacks.
`_protocol/step_log.py` has those rules, and the reason for this design.

`update_lock` guards `_holds`, `_logs`, and the contents of both.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

import mpirpc
from mpirpc import RRef
from mpirpc._parameters import versions
from mpirpc._parameters.versions import update_lock
from mpirpc._protocol.step_log import Step, StepLog, Trainer, to_catch_up
from mpirpc._state import in_use, remote
from mpirpc._state.modules import modules_in, tensors_in
from mpirpc._state.stateful import PerRank
from mpirpc._state.values import MAX_DEPTH
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc.internal import Latch, Runtime, is_running, wait, wait_for_all

_LOOK_SECONDS = 0.002  # between two looks at whether the steps that an owner lacks have ended

_numbers = itertools.count()
_holds: weakref.WeakSet[Hold] = weakref.WeakSet()
_logs: weakref.WeakKeyDictionary[torch.optim.Optimizer, StepLog] = weakref.WeakKeyDictionary()
_sent: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # other workers may step these


def this_trainer() -> Trainer:
    return Trainer(mpirpc.get_worker_info().id, threading.get_ident())


def new_step(optimizer: str, owners: Iterable[int]) -> Step:
    return Step(optimizer, this_trainer(), next(_numbers), tuple(owners))


def start_log(optimizer: torch.optim.Optimizer, name: str) -> None:
    """Call this on each owner, with its part of the DistributedOptimizer of that name."""
    with update_lock:
        _logs[optimizer] = StepLog(name, mpirpc.get_worker_info().id)


def record(optimizer: torch.optim.Optimizer, step: Step, is_taken: bool) -> None:
    with update_lock:
        _logs[optimizer].record(step, is_taken)


def note_sent(optimizer: torch.optim.Optimizer) -> None:
    _sent.add(optimizer)


def forget_failures(loaded: Iterable[torch.Tensor]) -> None:
    """A load has replaced these tensors, so it no longer matters that they missed a step."""
    if failed := [(optimizer, log) for optimizer, log in _logs.items() if log.failures]:
        addresses = set(map(_address_of, loaded))
        for optimizer, log in failed:
            if not addresses.isdisjoint(map(_address_of, _parameters_of(optimizer))):
                log.failures.clear()


def _address_of(tensor: torch.Tensor) -> int | None:
    is_dense = tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return tensor.data_ptr() if is_dense else None


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Hold:
    """Keeps updates of some tensors on this rank waiting, until `release` or until it is dropped.

    Unlike a lock it belongs to no thread, so it can last over several calls. The hold of a load
    stops only optimizer steps. That of a reader stops loads too.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], is_load: bool) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self._is_load = is_load
        self._admitted: set[Step] = set()
        self._latch = [Latch()]  # set and replaced whenever a waiting update should look again
        self.release = weakref.finalize(self, lambda latch: latch[0].set(), self._latch)
        with update_lock:
            self.optimizers = [
                optimizer
                for optimizer in _logs
                if not self._tensors.keys().isdisjoint(map(id, _parameters_of(optimizer)))
            ]
            _holds.add(self)

    def logs(self) -> list[StepLog]:
        """Return copies of the logs. Inside a load they show no failures, which it will mend."""
        with update_lock:
            loads = [hold for hold in _holds if hold._is_load and hold.release.alive]
            copies = [_logs[optimizer].copy() for optimizer in self.optimizers]
            for optimizer, log in zip(self.optimizers, copies, strict=True):
                if any(optimizer in hold.optimizers for hold in loads):
                    log.failures.clear()
            return copies

    def stops(self, tensors: Sequence[torch.Tensor], step: Step | None) -> bool:
        """Whether a step must wait or, if `step` is None, some other update of these tensors."""
        if not self.release.alive:
            return False
        if step is None:
            return not (self._is_load or self._tensors.keys().isdisjoint(map(id, tensors)))
        names = (_logs[optimizer].optimizer for optimizer in self.optimizers)
        return step.optimizer in names and step not in self._admitted

    def catch_up(self, steps: Collection[Step], seconds: float) -> list[StepLog]:
        """Let these steps through, and wait for those that were sent here. Return the new logs."""
        deadline, runtime = time.monotonic() + (seconds or math.inf), Runtime()
        with update_lock:
            self._admitted.update(steps)
            waiting, self._latch[0] = self._latch[0], Latch()
        waiting.set()
        while lacking := self._lacking(steps, runtime.lost_workers()):
            if time.monotonic() > deadline:
                raise DeadlineError(
                    f"rank {runtime.rank} waited {seconds:g} s for an optimizer step from rank "
                    f"{lacking[0].trainer.rank}, which other owners have taken"
                )
            wait(Latch(), time.monotonic() + _LOOK_SECONDS)  # a sleep that frees the handler's slot
        logs = self.logs()
        if failed := [step for log in logs for step in log.failures.intersection(steps)]:
            raise MpirpcError(
                f"the last optimizer step from rank {failed[0].trainer.rank} failed on rank "
                f"{runtime.rank}, and other owners took it. So the model is a mixture of two "
                "steps, and will not be saved. Load a checkpoint into it."
            )
        return logs

    def _lacking(self, steps: Collection[Step], lost: Collection[int]) -> list[Step]:
        with update_lock:
            logs = [_logs[optimizer] for optimizer in self.optimizers]
            for log in logs:
                for step in log.lacks(steps):
                    if step.trainer.rank in lost:
                        log.record(step, is_taken=False)
            return [step for log in logs for step in log.lacks(steps)]


def latch_to_wait_for(tensors: Sequence[torch.Tensor], step: Step | None) -> Latch | None:
    """Under `update_lock`: return None if the update may go ahead."""
    return next((hold._latch[0] for hold in _holds if hold.stops(tensors, step)), None)


def _collect(
    value: object, tensors: list[torch.Tensor], rrefs: list[RRef[Any]], seen: set[int], depth: int
) -> None:
    """Add the local tensors in a state, and the RRefs to its parts on other workers."""
    if id(value) in seen or depth > MAX_DEPTH:
        return
    seen.add(id(value))
    inner: Iterable[object] = ()
    if isinstance(value, torch.Tensor):
        tensors.append(value)
    elif isinstance(value, torch.nn.Module):
        tensors += tensors_in(value)
        remotes: Iterable[Any] = filter(remote.has_parts, modules_in(value))
        rrefs += [rref for child in remotes for rref in child.__remote_parts__()]
    elif remote.has_parts(value):
        rrefs += [part.optimizer for part in value.__remote_parts__()]  # type: ignore[attr-defined]
    elif isinstance(value, torch.optim.Optimizer) and hasattr(value, "param_groups"):
        tensors += _parameters_of(value)
    elif isinstance(value, Mapping | list | tuple):
        inner = value.values() if isinstance(value, Mapping) else value
    elif isinstance(value, PerRank) or hasattr(type(value), "state_dict"):
        # Such an object commonly wraps a model and its optimizer.
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        inner = [
            each for each in getattr(value, "__dict__", {}).values() if isinstance(each, kinds)
        ]
    for child in inner:
        if type(child) not in (bool, int, float, str):  # a list may hold millions
            _collect(child, tensors, rrefs, seen, depth + 1)


def contents_of(state: object) -> tuple[list[torch.Tensor], list[RRef[Any]]]:
    tensors: list[torch.Tensor] = []
    rrefs: list[RRef[Any]] = []
    _collect(state, tensors, rrefs, set(), 0)
    return tensors, rrefs


def _hold(rrefs: list[RRef[Any]], is_load: bool) -> tuple[RRef[Hold], list[StepLog], list[Any]]:
    """On an owner: hold these parts. Also return the RRefs to the remote parts inside them."""
    tensors, nested = contents_of([rref.local_value() for rref in rrefs])
    hold = Hold(tensors, is_load)
    return RRef(hold), hold.logs(), nested


def _catch_up(hold: RRef[Hold], steps: Collection[Step], seconds: float) -> list[StepLog]:
    return hold.local_value().catch_up(steps, seconds)


def _release(hold: RRef[Hold]) -> None:
    hold.local_value().release()


class StepPause(in_use.Pause):
    """Holds on this rank's tensors, and on the remote parts behind some RRefs, at any depth.

    Once it is made, all those owners have taken the same steps. `seconds` bounds each wait, and 0
    means for ever.
    """

    def __init__(
        self, tensors: list[torch.Tensor], rrefs: list[RRef[Any]], seconds: float, is_load: bool
    ) -> None:
        self._seconds, self._own = seconds, Hold(tensors, is_load)
        self._remote: list[RRef[Hold]] = []
        self.logs = self._own.logs()
        try:
            for _ in range(MAX_DEPTH):
                if not (rrefs := self._hold_remote(rrefs, is_load)):
                    break
            self.catch_up(to_catch_up(list(self.logs)))
        except BaseException:
            self.resume()
            raise

    def _hold_remote(self, rrefs: list[RRef[Any]], is_load: bool) -> list[RRef[Any]]:
        """Return the next level of remote parts."""
        owned, nested, errors = defaultdict(list), [], []
        for rref in rrefs:
            owned[rref.owner().id].append(rref)
        for call in [self._call(owner, _hold, own, is_load) for owner, own in owned.items()]:
            try:  # all are waited for, so that `resume` knows every hold
                hold, logs, inner = call.wait()
            except Exception as error:
                errors.append(error)
            else:
                self._remote.append(hold)
                self.logs = [*self.logs, *logs]
                nested += inner
        if errors:
            raise errors[0]
        return nested

    def _call(self, owner: Any, function: Any, *arguments: object) -> Any:
        return mpirpc.rpc_async(owner, function, arguments, timeout=self._seconds)

    def catch_up(self, steps: Collection[Step]) -> None:
        if steps:
            holds = [RRef(self._own), *self._remote]
            calls = [self._call(it.owner(), _catch_up, it, steps, self._seconds) for it in holds]
            self.logs = [log for logs in wait_for_all(calls) for log in logs]

    def resume(self) -> None:
        self._own.release()
        holds, self._remote = self._remote, []
        if holds:
            with contextlib.suppress(MpirpcError):  # a hold also ends when its RRef is dropped
                wait_for_all([self._call(hold.owner(), _release, hold) for hold in holds])

    def stepped_by_others(self) -> list[torch.Tensor]:
        """Return the local parameters that another thread or worker may step after `resume`."""
        me = this_trainer()
        with update_lock:
            return [
                parameter
                for optimizer in self._own.optimizers
                if optimizer in _sent or _logs[optimizer].latest.keys() - {me}
                for parameter in _parameters_of(optimizer)
            ]


@contextlib.contextmanager
def at_one_step(tensors: list[torch.Tensor], rrefs: list[RRef[Any]]) -> Iterator[StepPause]:
    """In the block, these tensors and remote parts are all of one step, and stay so."""
    pause = StepPause(tensors, rrefs, Runtime().timeout, is_load=False)
    try:
        yield pause
    finally:
        pause.resume()


class _RpcTrainers(in_use.Trainers):
    def pause(self, state: object, timeout: float | None, is_load: bool) -> in_use.Pause:
        if not is_running():
            return in_use.Pause()
        return StepPause(*contents_of(state), timeout or 0.0, is_load)

    @contextlib.contextmanager
    def writing(self, targets: Sequence[in_use.Target]) -> Iterator[None]:
        with versions.writing_through(targets) as plain, super().writing(plain):
            yield
            forget_failures(target.into for target in targets)


in_use.trainers = _RpcTrainers()
