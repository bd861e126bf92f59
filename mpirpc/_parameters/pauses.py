"""Pauses a DistributedOptimizer's steps on all its owners, at a point where they agree.

A model may be spread over several workers, its *owners*. A *reader* of it, such as a save or a
`state_dict`, must get the weights of one step from all of them. A load must reach them all between
the same two steps. So each such *operation* first puts a `Hold` on every owner, which keeps new
steps waiting. Each hold reports which steps its owner has taken. An owner that lags then *catches
up*: it is let through just the steps that others have taken. `_protocol/step_log.py` has those
rules, and the reason for this design.

Holds also keep operations apart. If their tensors overlap on an owner:

    the hold that is there     a new reader     a new load
    a reader's                 goes ahead       gets its hold, and then waits for the reader to end
    a load's                   is refused       is refused

An operation that is refused anywhere lets go everywhere, and `in_use.start_pauses` tries again.

Importing this file sets `in_use.trainers`, through which checkpoints start their pauses.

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
from mpirpc._parameters import snapshots, versions
from mpirpc._parameters.versions import update_lock
from mpirpc._protocol.step_log import Step, StepLog, Trainer
from mpirpc._state import in_use, remote
from mpirpc._state.in_use import HoldReport
from mpirpc._state.modules import modules_in, tensors_in
from mpirpc._state.stateful import PerRank
from mpirpc._state.values import MAX_DEPTH
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc.internal import Latch, Runtime, error_of, is_running, wait, wait_for_all

_LOOK_SECONDS = 0.002  # between two looks at whether the steps that an owner lacks have ended
_MOST_WRAPPED = 256  # items of one attribute that are searched for models

_numbers = itertools.count()
_holds: weakref.WeakSet[Hold] = weakref.WeakSet()
_logs: weakref.WeakKeyDictionary[torch.optim.Optimizer, StepLog] = weakref.WeakKeyDictionary()
_operations: dict[int, str] = {}  # the operation that each thread is in, by the thread's id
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
        addresses = set(map(snapshots.address_of, loaded))
        for optimizer, log in failed:
            if not addresses.isdisjoint(map(snapshots.address_of, _parameters_of(optimizer))):
                log.failures.clear()


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Hold:
    """Keeps updates of some tensors on this rank waiting, until `release` or until it is dropped.

    Unlike a lock it belongs to no thread, so it can last over several calls. A reader's hold
    stops every update. A load's stops only optimizer steps, since the load is itself an update.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], operation: str, is_load: bool) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self._operation, self._is_load = operation, is_load
        self._admitted: set[Step] = set()
        self._latch = [Latch()]  # set and replaced whenever a waiting update should look again
        self.release = weakref.finalize(self, lambda latch: latch[0].set(), self._latch)
        with update_lock:
            self.optimizers = [
                optimizer
                for optimizer in _logs
                if not self._tensors.keys().isdisjoint(map(id, _parameters_of(optimizer)))
            ]
            is_refused = any(rival._is_load for rival in self._rivals())
            if not is_refused:
                _holds.add(self)
            must_wait = is_load and bool(self._rivals())
            self.report = HoldReport(self._copy_logs(), is_refused, must_wait)

    def _overlaps(self, other: Hold) -> bool:
        return not self._tensors.keys().isdisjoint(other._tensors)

    def _siblings(self) -> list[Hold]:
        """Return the other holds of this operation."""
        return [it for it in _live_holds() if it._operation == self._operation and it is not self]

    def _rivals(self) -> list[Hold]:
        """Return other operations' holds on these tensors.

        A load that waits for a read of this operation is left out, or each would wait for the
        other.
        """
        reads = [each for each in self._siblings() if not each._is_load]
        return [
            hold
            for hold in _live_holds()
            if hold._operation != self._operation
            and self._overlaps(hold)
            and not (hold._is_load and any(map(hold._overlaps, reads)))
        ]

    def _copy_logs(self) -> list[StepLog]:
        """Inside a load the copies show no failures, since the load will mend those."""
        loads = [hold for hold in (self, *self._siblings()) if hold._is_load]
        copies = [_logs[optimizer].copy() for optimizer in self.optimizers]
        for optimizer, log in zip(self.optimizers, copies, strict=True):
            if any(optimizer in hold.optimizers for hold in loads):
                log.failures.clear()
        return copies

    def stops(self, tensors: Sequence[torch.Tensor], step: Step | None) -> bool:
        """Whether a step must wait or, if `step` is None, some other update of these tensors."""
        if step is None:
            return not (self._is_load or self._tensors.keys().isdisjoint(map(id, tensors)))
        names = (_logs[optimizer].optimizer for optimizer in self.optimizers)
        return step.optimizer in names and step not in self._admitted

    def catch_up(self, steps: Collection[Step], seconds: float) -> bool:
        """Let these steps through, and wait for those that were sent here.

        A load also waits for the readers that came before it. Return False at once if another
        operation's hold stops one of the steps, unless it is such a reader's.
        """
        deadline, runtime = time.monotonic() + (seconds or math.inf), Runtime()
        with update_lock:
            for hold in (self, *self._siblings()):
                hold._admitted.update(steps)
                waiting, hold._latch[0] = hold._latch[0], Latch()
                waiting.set()
        while True:
            with update_lock:
                lacking = self._lacking(steps, runtime.lost_workers())
                readers = self._rivals() if self._is_load else []
                others = (hold for hold in _live_holds() if hold not in readers)
                if any(hold.stops((), step) for hold in others for step in lacking):
                    return False
                logs = self._copy_logs()
            if not (lacking or readers):
                break
            if time.monotonic() > deadline:
                what = "a save or a state_dict to end, before loading the same parameters"
                if not readers:
                    source = lacking[0].trainer.rank
                    what = f"an optimizer step from rank {source}, which other owners have taken"
                raise DeadlineError(f"rank {runtime.rank} waited {seconds:g} s for {what}")
            del readers, others  # a hold must be free to end by being dropped
            _sleep(_LOOK_SECONDS)
        if failed := [step for log in logs for step in log.failures.intersection(steps)]:
            raise MpirpcError(
                f"the last optimizer step from rank {failed[0].trainer.rank} failed on rank "
                f"{runtime.rank}, and other owners took it. So the model is a mixture of two "
                "steps, and will not be saved. Load a checkpoint into it. Or step again, if you "
                "accept that this rank has missed one update."
            )
        return True

    def _lacking(self, steps: Collection[Step], lost: Collection[int]) -> list[Step]:
        logs = [_logs[optimizer] for optimizer in self.optimizers]
        for log in logs:
            for step in log.lacks(steps):
                if step.trainer.rank in lost:
                    log.record(step, is_taken=False)
        return [step for log in logs for step in log.lacks(steps)]


def _live_holds() -> list[Hold]:
    return [hold for hold in _holds if hold.release.alive]


def _sleep(seconds: float) -> None:
    wait(Latch(), time.monotonic() + seconds)  # unlike time.sleep, this frees a handler's slot


def latch_to_wait_for(tensors: Sequence[torch.Tensor], step: Step | None) -> Latch | None:
    """Under `update_lock`: return None if the update may go ahead."""
    if not _holds:
        return None
    return next((hold._latch[0] for hold in _live_holds() if hold.stops(tensors, step)), None)


def _collect(
    value: object, tensors: list[torch.Tensor], rrefs: list[RRef[Any]], seen: set[int], depth: int
) -> None:
    """Add the local tensors in a state, and the RRefs to its parts on other workers."""
    if id(value) in seen or depth > MAX_DEPTH:
        return
    seen.add(id(value))
    inner: Iterable[object] = ()
    if remote.is_stand_in(value):
        rrefs.append(value.__remote_parameter__())  # type: ignore[attr-defined]
    elif isinstance(value, torch.Tensor):
        tensors.append(value)
    elif isinstance(value, torch.nn.Module):
        tensors += tensors_in(value)
        remotes: Iterable[Any] = filter(remote.has_parts, modules_in(value))
        rrefs += [rref for child in remotes for rref in child.__remote_parts__()]
    elif remote.has_parts(value):
        rrefs += [part.optimizer for part in value.__remote_parts__()]  # type: ignore[attr-defined]
    elif isinstance(value, torch.optim.Optimizer) and hasattr(value, "param_groups"):
        inner = _parameters_of(value)
    elif isinstance(value, Mapping | list | tuple):
        inner = value.values() if isinstance(value, Mapping) else value
    elif isinstance(value, PerRank) or hasattr(type(value), "state_dict"):
        # Such an object commonly wraps models and their optimizers.
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        attributes = getattr(value, "__dict__", {}).values()
        inner = [it for each in attributes for it in _few_items(each) if isinstance(it, kinds)]
    for child in inner:
        if type(child) not in (bool, int, float, str):  # a list may hold millions
            _collect(child, tensors, rrefs, seen, depth + 1)


def _few_items(value: object) -> Iterable[object]:
    """Return the first items of a container, which may hold millions, or else the value itself."""
    if not isinstance(value, dict | list | tuple):
        return [value]
    return itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_WRAPPED)


def contents_of(state: object) -> tuple[list[torch.Tensor], list[RRef[Any]]]:
    tensors: list[torch.Tensor] = []
    rrefs: list[RRef[Any]] = []
    _collect(state, tensors, rrefs, set(), 0)
    return tensors, rrefs


def _hold(
    rrefs: list[RRef[Any]], operation: str, is_load: bool
) -> tuple[RRef[Hold], HoldReport, list[RRef[Any]]]:
    """On an owner: hold these parts. Also return the RRefs to the remote parts inside them."""
    tensors, nested = contents_of([rref.local_value() for rref in rrefs])
    hold = Hold(tensors, operation, is_load)
    return RRef(hold), hold.report, nested


def _catch_up(hold: RRef[Hold], steps: Collection[Step], seconds: float) -> bool:
    return hold.local_value().catch_up(steps, seconds)


def _release(hold: RRef[Hold]) -> None:
    hold.local_value().release()


def current_operation() -> str:
    """Return the name of the operation whose pause this thread is in, or ""."""
    return _operations.get(threading.get_ident(), "")


@contextlib.contextmanager
def continuing(operation: str) -> Iterator[None]:
    """In a handler: run the block inside its caller's pause, so that it does not wait for that.

    `operation` is the caller's `current_operation()`.
    """
    _operations[threading.get_ident()] = operation
    try:
        yield
    finally:
        _operations.pop(threading.get_ident(), None)


class StepPause(in_use.Pause):
    """Holds on this rank's tensors, and on the remote parts behind some RRefs, at any depth.

    `seconds` bounds each wait, and 0 means for ever.
    """

    is_needed = True

    def __init__(
        self, tensors: list[torch.Tensor], rrefs: list[RRef[Any]], seconds: float, is_load: bool
    ) -> None:
        self._tensors, self._rrefs, self._seconds, self._is_load = tensors, rrefs, seconds, is_load
        self.operation, self._thread = current_operation(), threading.get_ident()
        self._own: Hold | None = None
        self._calls: list[Any] = []  # the futures of `_hold`

    def hold(self, operation: str) -> HoldReport:
        self._own = Hold(self._tensors, operation, self._is_load)
        if not self.operation:
            _operations[self._thread] = operation
        reports, rrefs = [self._own.report], self._rrefs
        for _ in range(MAX_DEPTH):  # each round holds one level of remote parts
            owned, first = defaultdict(list), len(self._calls)
            for rref in rrefs:
                owned[rref.owner().id].append(rref)
            for owner, own in owned.items():
                self._calls.append(self._call(owner, _hold, own, operation, self._is_load))
            replies = wait_for_all(self._calls[first:]) if owned else []
            reports += [report for _, report, _ in replies]
            if not (rrefs := [rref for _, _, nested in replies for rref in nested]):
                break
        return HoldReport(
            logs=[log for report in reports for log in report.logs],
            is_refused=any(report.is_refused for report in reports),
            must_wait=any(report.must_wait for report in reports),
        )

    def _call(self, owner: Any, function: Any, *arguments: object) -> Any:
        return mpirpc.rpc_async(owner, function, arguments, timeout=self._seconds)

    def catch_up(self, steps: Collection[Step]) -> bool:
        holds = [RRef(self._own), *(call.value()[0] for call in self._calls)]
        calls = [self._call(it.owner(), _catch_up, it, steps, self._seconds) for it in holds]
        return all(wait_for_all(calls))

    def resume(self) -> None:
        if self._own is None:
            return
        self._own.release()
        if not self.operation:
            _operations.pop(self._thread, None)
        self._own, calls, self._calls = None, self._calls, []
        answered = [call for call in calls if call.done()]
        for call in calls:
            if call not in answered:  # as after Ctrl-C, whose traceback may keep the call alive
                call.add_done_callback(self._release)
        releases = [release for release in map(self._release, answered) if release is not None]
        with contextlib.suppress(MpirpcError):
            wait_for_all(releases)

    def _release(self, call: Any) -> Any:
        """Start to release the hold that a call has made. It also ends when its RRef is dropped."""
        if error_of(call) is None:
            with contextlib.suppress(MpirpcError):
                hold = call.value()[0]
                return self._call(hold.owner(), _release, hold)
        return None

    def sleep(self, seconds: float) -> None:
        _sleep(seconds)

    def stepped_by_others(self) -> list[torch.Tensor]:
        """Return the local parameters that another thread or worker may step after `resume`."""
        me = this_trainer()
        assert self._own is not None
        with update_lock:
            return [
                parameter
                for optimizer in self._own.optimizers
                if optimizer in _sent or _logs[optimizer].latest.keys() - {me}
                for parameter in _parameters_of(optimizer)
            ]


@contextlib.contextmanager
def at_one_step(
    tensors: list[torch.Tensor], rrefs: list[RRef[Any]], is_load: bool = False
) -> Iterator[StepPause]:
    """In the block, these tensors and remote parts are all of one step, and no other load runs."""
    seconds = Runtime().timeout
    with in_use.paused(pause := StepPause(tensors, rrefs, seconds, is_load), seconds):
        if is_load:
            snapshots.before_writing(tensors)
        yield pause


class _RpcTrainers(in_use.Trainers):
    def pause(self, state: object, timeout: float | None, is_load: bool) -> in_use.Pause:
        if not is_running():
            return in_use.Pause()
        return StepPause(*contents_of(state), timeout or 0.0, is_load)

    @contextlib.contextmanager
    def writing(self, targets: Sequence[in_use.Target]) -> Iterator[None]:
        snapshots.before_writing(it for target in targets for it in (target.value, target.part))
        with versions.writing_through(targets) as plain, super().writing(plain):
            yield
            forget_failures(target.into for target in targets)


in_use.trainers = _RpcTrainers()
