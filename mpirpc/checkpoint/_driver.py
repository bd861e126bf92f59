"""`collective=False`: a driver leads, and the owners of its remote objects take part.

Each remote module and DistributedOptimizer is split in two. The driver keeps a stand-in for what it
holds itself, and each owner mounts the real object at the same place in the state. Only plans,
checksums and hyperparameters pass through the driver.

RPC is imported on first use, so a program that only saves tensors does not pay for it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

import mpirpc
from mpirpc._state import remote
from mpirpc._state.stateful import LocalState, Stateful
from mpirpc._state.steps import P, Participants, Reply, T
from mpirpc._state.values import Path, check_depth
from mpirpc._text import FEW, name_workers
from mpirpc.checkpoint import _halves, _signals
from mpirpc.checkpoint._halves import Numbers
from mpirpc.errors import CheckpointError, MpirpcError, WorkerLostError

if TYPE_CHECKING:
    from mpirpc import RRef, WorkerInfo


class Mount(NamedTuple):
    path: Path
    wrap: Callable[[list[Any], Numbers], Stateful]
    rrefs: list[RRef[Any]]  # to the objects to wrap, all on one owner


def _remote_children(module: object) -> list[tuple[str, list[RRef[Any]]]]:
    """The prefix and the parts of each remote module in a module."""
    if not isinstance(module, torch.nn.Module):
        return []
    return [
        (f"{name}." if name else "", cast(Any, child).__remote_parts__())
        for name, child in module.named_modules(remove_duplicate=False)
        if remote.has_parts(child)
    ]


def _remote_children_at(rref: RRef[Any]) -> list[tuple[str, list[RRef[Any]]]]:
    return _remote_children(rref.local_value())


class _Split:
    """Finds the remote objects in a state, and in the modules behind those."""

    def __init__(self, timeout: float) -> None:
        self.stand_ins: dict[Path, Stateful] = {}
        self.mounts: dict[int, list[Mount]] = defaultdict(list)  # by the owner's rank
        self._timeout = timeout

    def walk(self, value: Any, path: Path) -> None:
        check_depth(path)
        if isinstance(value, torch.nn.Module):
            if children := _remote_children(value):
                self.stand_ins[path] = _halves.LocalModule(value)
                self._mount_modules(children, path)
        elif remote.has_parts(value):
            parts = value.__remote_parts__()
            sizes = remote.group_sizes(parts)
            self.stand_ins[path] = _halves.DriversOptimizer(value, sizes)
            for part in parts:
                wrap = functools.partial(_halves.OwnersOptimizer, part, sizes)
                self.mounts[part.optimizer.owner().id].append(Mount(path, wrap, [part.optimizer]))
        elif isinstance(value, Mapping | list | tuple):
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                if type(child) not in (bool, int, float, str):  # a list may hold millions
                    self.walk(child, (*path, key))

    def _mount_modules(self, modules: list[tuple[str, list[RRef[Any]]]], path: Path) -> None:
        for depth in itertools.count():  # each round asks the owners for the next level
            check_depth((*path, *range(depth)))
            questions = []
            for prefix, rrefs in modules:
                owned = defaultdict(list)
                for rref in rrefs:
                    owned[rref.owner().id].append(rref)
                for owner, own in owned.items():
                    wrap = functools.partial(_halves.owners_module, prefix)
                    self.mounts[owner].append(Mount(path, wrap, own))
                if len(rrefs) == 1:  # more are the chunks of a table
                    call = (rrefs[0].owner(), _remote_children_at, rrefs)
                    questions.append((prefix, mpirpc.rpc_async(*call, timeout=self._timeout)))
            modules = [
                (prefix + name, rrefs) for prefix, call in questions for name, rrefs in call.wait()
            ]
            if not modules:
                return


def _join(
    make: Callable[[LocalState], P], operation: str, mounts: list[Mount], numbers: Numbers
) -> RRef[Participants[P]]:
    """On an owner: its participant alone, which performs the driver's steps."""
    from mpirpc.checkpoint._owner import OwnerParticipants

    values = [[rref.local_value() for rref in mount.rrefs] for mount in mounts]
    real = [(m.path, m.wrap(own, numbers)) for m, own in zip(mounts, values, strict=True)]
    number = numbers[mpirpc.get_worker_info().id]
    own = make(LocalState(real, rank=number, job_size=1 + len(numbers)))
    return mpirpc.RRef(OwnerParticipants(own, operation, list(itertools.chain(*values))))


def _perform(
    participants: RRef[Participants[P]], step: str, arguments: tuple[object, ...]
) -> Reply:
    return participants.local_value().perform(step, arguments)


def _leave(participants: RRef[Participants[P]]) -> None:
    participants.local_value().close()


class _DriverParticipants(Participants[P]):
    """Participants are numbered from 0, the driver, whatever their ranks in the job."""

    def __init__(
        self, own: P, operation: str, owners: list[RRef[Participants[P]]], timeout: float
    ) -> None:
        super().__init__(own, operation)
        self._owners = owners  # RRefs to what `_join` made
        self._timeout = timeout

    def name(self, ranks: Sequence[int]) -> str:
        workers = [mpirpc.get_worker_info(), *(owner.owner() for owner in self._owners)]
        return f"{_named([workers[number] for number in ranks])}: "

    def _call(
        self, function: Callable[..., T], *arguments: object
    ) -> list[torch.futures.Future[T]]:
        return [
            mpirpc.rpc_async(owner.owner(), function, (owner, *arguments), timeout=self._timeout)
            for owner in self._owners
        ]

    def _everyone(self, step: str, arguments: tuple[object, ...]) -> list[Reply]:
        calls = self._call(_perform, step, arguments)
        results, errors = [self.perform(step, arguments)], []
        for owner, call in zip(list(self._owners), calls, strict=True):
            try:  # every owner is waited for, so that none is still at work after the error
                results.append(call.wait())
            except Exception as error:
                errors.append(error)
                self._owners.remove(owner)
        if errors:
            raise errors[0]
        return results

    def close(self) -> None:
        super().close()
        with contextlib.suppress(MpirpcError):  # the steps have raised whatever is wrong
            for call in self._call(_leave):
                call.wait()
        self._owners.clear()


def assemble(
    make: Callable[[LocalState], P], state: object, operation: str, timeout: float | None
) -> Participants[P]:
    seconds = timeout or 0.0  # to RPC, 0 means for ever
    split = _Split(seconds)
    split.walk(state, ())
    own = make(LocalState([((), state)], split.stand_ins, job_size=1 + len(split.mounts)))
    if not split.mounts:
        return Participants(own, operation)
    numbers = {rank: number for number, rank in enumerate(split.mounts, start=1)}
    calls = [
        mpirpc.rpc_async(rank, _join, (make, operation, mounts, numbers), timeout=seconds)
        for rank, mounts in split.mounts.items()
    ]
    owners, errors = [], []
    for call in calls:
        try:
            owners.append(call.wait())
        except Exception as error:
            errors.append(error)
    participants = _DriverParticipants(own, operation, owners, seconds)
    if errors:
        participants.close()  # so that the other owners' steps go on
        raise errors[0]
    return participants


def any_worker_signalled(timeout: float | None) -> bool:
    """Whether a watched signal has reached a worker. False while RPC is not running."""
    from mpirpc.rpc.internal import is_running

    if not is_running():
        return False
    others = [worker for worker in mpirpc.workers() if worker != mpirpc.get_worker_info()]
    calls = [mpirpc.rpc_async(to, _signals.received, timeout=timeout or 0.0) for to in others]
    answers = {}
    for worker, call in zip(others, calls, strict=True):
        with contextlib.suppress(WorkerLostError):  # in a job that outlives its workers
            answers[worker] = call.wait()
    if unaware := [worker for worker, answer in answers.items() if answer is None]:
        raise CheckpointError(
            f"{_named(unaware)}: not watching for signals, and would die of one. Build the "
            "CheckpointManager on every rank, or call checkpoint.watch_signals() on the workers, "
            "before init_rpc."
        )
    return any(answers.values())


def _named(workers: Sequence[WorkerInfo]) -> str:
    return name_workers({worker.id: worker.name for worker in workers}, FEW)
