"""`collective=False`: a driver leads, and the owners of its remote objects take part.

Each RemoteModule and DistributedOptimizer is split in two. The driver keeps a stand-in for what it
holds itself, and each owner mounts the real object at the same place in the state. Only plans,
checksums and hyperparameters pass through the driver.

RPC is imported on first use, so a program that only saves tensors does not pay for it.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

import mpirpc
from mpirpc._state import remote
from mpirpc._state.stateful import LocalState, ModuleState, OptimizerState, Stateful
from mpirpc._state.steps import P, Participants, Reply, T
from mpirpc._state.values import Path, check_depth
from mpirpc._text import FEW, name_workers
from mpirpc.checkpoint import _signals
from mpirpc.errors import CheckpointError, MpirpcError, WorkerLostError

if TYPE_CHECKING:
    from mpirpc import RRef, WorkerInfo

# A place, how to wrap an object, and the object.
Mount = tuple[Path, Callable[[Any], Stateful], "RRef[Any]"]


class _DriversModule(ModuleState):
    """A module without the RemoteModules in it."""

    def state_dict(self) -> dict[str, Any]:
        with remote.left_out():
            return super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with remote.left_out():
            super().load_state_dict(state)


class _OwnersModule(ModuleState):
    """The module behind a RemoteModule, under the keys that the RemoteModule's parent gives it."""

    def __init__(self, prefix: str, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._prefix = prefix

    def state_dict(self) -> dict[str, Any]:
        self._state = super().state_dict()
        return {self._prefix + key: value for key, value in self._state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.update({key: state[self._prefix + key] for key in self._state})
        super().load_state_dict(self._state)


class _DriversOptimizer(OptimizerState):
    """The hyperparameters of a DistributedOptimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self.parameters = {}

    def state_dict(self) -> dict[str, Any]:
        groups, start = [], 0
        for group, size in zip(self.optimizer.param_groups, self.group_sizes, strict=True):
            groups.append({**group, "params": list(range(start, start + size))})
            start += size
        return {"state": {}, "param_groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.optimizer.param_groups, state["param_groups"], strict=True):
            group.update(saved, params=group["params"])


class _OwnersOptimizer(OptimizerState):
    """The state of one owner's parameters, under their numbers in the whole optimizer."""

    def __init__(
        self, numbers: Sequence[int], group_sizes: Sequence[int], optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(optimizer)
        self._numbers = numbers
        self.group_sizes = group_sizes
        self.parameters = dict(zip(numbers, self.parameters.values(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()["state"]
        return {"state": {self._numbers[own]: entry for own, entry in state.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        keys = [key for group in state["param_groups"] for key in group["params"]]
        saved = {own: keys[number] for own, number in enumerate(self._numbers)}
        entries = {own: state["state"][key] for own, key in saved.items() if key in state["state"]}
        groups = [
            {**whole, "params": own["params"]}
            for whole, own in zip(
                state["param_groups"], super().state_dict()["param_groups"], strict=True
            )
        ]
        super().load_state_dict({"state": entries, "param_groups": groups})


class _Split:
    """Finds the remote objects in a state."""

    def __init__(self) -> None:
        self.stand_ins: dict[Path, Stateful] = {}
        self.mounts: dict[str, list[Mount]] = defaultdict(list)  # by the owner's name

    def walk(self, value: Any, path: Path) -> None:
        check_depth(path)
        if isinstance(value, torch.nn.Module):
            for name, module in value.named_modules(remove_duplicate=False):
                if remote.has_parts(module):
                    self.stand_ins[path] = _DriversModule(value)
                    prefixed = functools.partial(_OwnersModule, f"{name}." if name else "")
                    for rref, _ in module.__remote_parts__():
                        self._mount(path, prefixed, rref)
        elif remote.has_parts(value):
            stand_in = self.stand_ins[path] = _DriversOptimizer(value)
            for rref, numbers in value.__remote_parts__():
                wrap = functools.partial(_OwnersOptimizer, numbers, stand_in.group_sizes)
                self._mount(path, wrap, rref)
        elif isinstance(value, Mapping | list | tuple):
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                if type(child) not in (bool, int, float, str):  # a list may hold millions
                    self.walk(child, (*path, key))

    def _mount(self, path: Path, wrap: Callable[[Any], Stateful], rref: RRef[Any]) -> None:
        self.mounts[rref.owner().name].append((path, wrap, rref))


def _join(
    make: Callable[[LocalState], P], operation: str, mounts: list[Mount], number: int, size: int
) -> Participants[P]:
    """On an owner: its participant alone, which performs the driver's steps."""
    real = [(path, wrap(rref.local_value())) for path, wrap, rref in mounts]
    return Participants(make(LocalState(real, rank=number, job_size=size)), operation)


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
    split = _Split()
    split.walk(state, ())
    size, seconds = 1 + len(split.mounts), timeout or 0.0  # to RPC, 0 means for ever
    own = make(LocalState([((), state)], split.stand_ins, job_size=size))
    if not split.mounts:
        return Participants(own, operation)
    owners = [
        mpirpc.remote(name, _join, (make, operation, mounts, number, size), timeout=seconds)
        for number, (name, mounts) in enumerate(split.mounts.items(), start=1)
    ]
    return _DriverParticipants(own, operation, owners, seconds)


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
