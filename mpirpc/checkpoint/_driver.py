"""`collective=False`: a driver leads, and the owners of its remote objects take part.

Each remote module and DistributedOptimizer is split in two halves. The driver keeps a stand-in for
what it holds itself, and each owner *mounts* the real object at the same path in the state. So only
plans, checksums and hyperparameters pass through the driver. The halves are at the end of this
file.

RPC is imported on first use, so a program that only saves tensors does not pay for it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

import mpirpc
from mpirpc._state import remote
from mpirpc._state.participants import P, Participants, Reply, T
from mpirpc._state.stateful import LocalState, ModuleState, OptimizerState, Stateful, has_stand_ins
from mpirpc._state.tensors import Chunks
from mpirpc._state.values import Path, check_depth
from mpirpc._text import FEW, name_workers
from mpirpc.checkpoint import _signals
from mpirpc.checkpoint._format import hugging_face
from mpirpc.errors import CheckpointError, MpirpcError, WorkerLostError

if TYPE_CHECKING:
    from mpirpc import RRef, WorkerInfo

Numbers = Mapping[int, int]  # each owner's number among the participants, by its rank


class Mount(NamedTuple):
    """What an owner adds to the state at one path."""

    path: Path
    wrap: Callable[[list[Any], Numbers], Stateful]
    rrefs: list[RRef[Any]]  # to the objects to wrap, all on one owner


def _remote_children(module: object) -> list[tuple[str, list[RRef[Any]]]]:
    """Return the prefix of each remote module in a module, and the RRefs to its parts."""
    if not isinstance(module, torch.nn.Module):
        return []
    return [
        (f"{name}." if name else "", cast(Any, child).__remote_parts__())
        for name, child in module.named_modules(remove_duplicate=False)
        if remote.has_parts(child)
    ]


def _remote_children_at(rref: RRef[Any]) -> list[tuple[str, list[RRef[Any]]]]:
    return _remote_children(rref.local_value())


class _RemoteParts:
    """Finds the remote objects in a state, and in the modules behind those."""

    def __init__(self, timeout: float, is_load: bool) -> None:
        self.stand_ins: dict[Path, Stateful] = {}
        self.mounts: dict[int, list[Mount]] = defaultdict(list)  # by the owner's rank
        self.after_load: list[Callable[[], object]] = []
        self._timeout, self._is_load = timeout, is_load

    def walk(self, value: Any, path: Path) -> None:
        check_depth(path)
        if isinstance(value, torch.nn.Module):
            if children := _remote_children(value):
                self.stand_ins[path] = LocalModule(value)
                self._mount_modules(
                    children, path, hugging_face.naming_of(value) if self._is_load else None
                )
        elif remote.has_parts(value) or has_stand_ins(value):
            parts = value.__remote_parts__() if remote.has_parts(value) else self._split(value)
            sizes = remote.group_sizes(parts)
            self.stand_ins[path] = DriversOptimizer(value, sizes)
            for part in parts:
                wrap = functools.partial(OwnersOptimizer, part, sizes)
                self.mounts[part.optimizer.owner().id].append(Mount(path, wrap, [part.optimizer]))
        elif isinstance(value, Mapping | list | tuple):
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                if type(child) not in (bool, int, float, str):  # a list may hold millions
                    self.walk(child, (*path, key))

    def _split(self, optimizer: torch.optim.Optimizer) -> list[remote.OptimizerPart]:
        from mpirpc._stand_ins.checkpoints import SplitOptimizer

        split = SplitOptimizer(optimizer)
        self.after_load.append(split.take_loaded_state)
        return split.parts

    def _mount_modules(
        self, modules: list[tuple[str, list[RRef[Any]]]], path: Path, naming: object
    ) -> None:
        for depth in itertools.count():  # each round asks the owners for the next level
            check_depth((*path, *range(depth)))
            questions = []
            for prefix, rrefs in modules:
                owned = defaultdict(list)
                for rref in rrefs:
                    owned[rref.owner().id].append(rref)
                for owner, own in owned.items():
                    wrap = functools.partial(owners_module, prefix, naming)
                    self.mounts[owner].append(Mount(path, wrap, own))
                if len(rrefs) == 1:  # several RRefs are the chunks of a table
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
    """On an owner: make its participant, which performs the driver's phases."""
    from mpirpc.checkpoint._owner import OwnerParticipants

    values = [[rref.local_value() for rref in mount.rrefs] for mount in mounts]
    real = [(m.path, m.wrap(own, numbers)) for m, own in zip(mounts, values, strict=True)]
    number = numbers[mpirpc.get_worker_info().id]
    own = make(LocalState(real, rank=number, job_size=1 + len(numbers)))
    return mpirpc.RRef(OwnerParticipants(own, operation, list(itertools.chain(*values))))


def _perform(
    participants: RRef[Participants[P]], phase: str, arguments: tuple[object, ...]
) -> Reply:
    return participants.local_value().perform(phase, arguments)


def _leave(participants: RRef[Participants[P]]) -> None:
    participants.local_value().close()


class _DriverParticipants(Participants[P]):
    """The driver and the owners. The driver is participant 0, whatever its rank in the job."""

    def __init__(
        self, own: P, operation: str, owners: list[RRef[Participants[P]]], timeout: float
    ) -> None:
        super().__init__(own, operation)
        self._owners = owners  # RRefs to what `_join` made
        self._timeout = timeout
        self.after_load: Sequence[Callable[[], object]] = ()

    def each(self, phase: str, *arguments: object) -> dict[int, Any]:
        results = super().each(phase, *arguments)
        for action in self.after_load if phase == "apply" else ():
            action()
        return results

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

    def _everyone(self, phase: str, arguments: tuple[object, ...]) -> list[Reply]:
        calls = self._call(_perform, phase, arguments)
        results, errors = [self.perform(phase, arguments)], []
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
        with contextlib.suppress(MpirpcError):  # the phases have raised whatever is wrong
            for call in self._call(_leave):
                call.wait()
        self._owners.clear()


def assemble(
    make: Callable[[LocalState], P], state: object, operation: str, timeout: float | None
) -> Participants[P]:
    seconds = timeout or 0.0  # to RPC, 0 means for ever
    split = _RemoteParts(seconds, is_load=operation == "checkpoint.load")
    split.walk(state, ())
    own = make(
        LocalState([((), state)], split.stand_ins, job_size=1 + len(split.mounts), timeout=timeout)
    )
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
    participants.after_load = split.after_load
    if errors:
        participants.close()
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
            f"{_named(unaware)}: not watching for signals, so a preemption signal would kill the "
            "process before it saves. Build the CheckpointManager on every rank, or call "
            "checkpoint.watch_signals() on the workers, before init_rpc."
        )
    return any(answers.values())


def _named(workers: Sequence[WorkerInfo]) -> str:
    return name_workers({worker.id: worker.name for worker in workers}, FEW)


class LocalModule(ModuleState):
    """A module without the remote modules in it."""

    def state_dict(self) -> dict[str, Any]:
        with remote.left_out():
            return super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with remote.left_out():
            super().load_state_dict(state)


class _OwnersRows(ModuleState):
    """One owner's chunks of a remote table."""

    def __init__(self, weight: Chunks, prefix: str) -> None:
        super().__init__(torch.nn.ParameterList(weight.tensors), prefix)
        self._state, self._metadata = {f"{prefix}weight": weight}, None

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Nothing is left to do: the rows were read into place."""

    def custom_loaders(self) -> dict[str, ModuleState]:
        return {}


def owners_module(prefix: str, naming: object, values: list[Any], numbers: Numbers) -> Stateful:
    half: ModuleState
    if isinstance(values[0], torch.nn.Module):
        half = LocalModule(values[0], prefix)
    else:
        half = _OwnersRows(_as_chunks(values, values, numbers), prefix)
    half.naming = naming
    return half


def _as_chunks(parameters: Sequence[Any], tensors: list[torch.Tensor], numbers: Numbers) -> Chunks:
    """Describe tensors that have the same rows as these parameters, the chunks of one table."""
    chunks = [chunk for chunk in map(remote.chunk_of, parameters) if chunk is not None]
    places = [place._replace(owner=numbers[place.owner]) for place in chunks[0].places]
    return Chunks([chunk.rows for chunk in chunks], tensors, places)


class DriversOptimizer(OptimizerState):
    """The hyperparameters of a DistributedOptimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, group_sizes: Sequence[int]) -> None:
        super().__init__(optimizer)
        self.group_sizes = group_sizes
        self.parameters, self.kind, self.names = {}, None, []  # the owners know the class

    def state_dict(self) -> dict[str, Any]:
        groups, start = [], 0
        for group, size in zip(self.optimizer.param_groups, self.group_sizes, strict=True):
            groups.append({**group, "params": list(range(start, start + size))})
            start += size
        return {"state": {}, "param_groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.optimizer.param_groups, state["param_groups"], strict=True):
            group.update(saved, params=group["params"])


class OwnersOptimizer(OptimizerState):
    """The state of one owner's parameters, under their numbers in the whole optimizer.

    The chunks of a table share one number, and their state is rows of the table's state.
    """

    def __init__(
        self,
        part: remote.OptimizerPart,
        group_sizes: Sequence[int],
        optimizers: list[torch.optim.Optimizer],
        numbers: Numbers,
    ) -> None:
        super().__init__(optimizers[0])
        self.group_sizes, self.names = group_sizes, []
        self._part, self._numbers, self._own = part, numbers, self.parameters
        self._positions: dict[int, list[int]] = defaultdict(
            list
        )  # by the parameter's number in the whole
        for position, number in zip(self._own, part.numbers, strict=True):
            self._positions[number].append(position)
        self.parameters = {}
        for number, positions in self._positions.items():
            own = [self._own[at] for at in positions]
            is_table = positions[0] in part.chunks
            self.parameters[number] = _as_chunks(own, own, numbers) if is_table else own[0]

    def state_of(self, number: int) -> dict[Any, Any]:
        own = [self._own[at] for at in self._positions[number]]
        return self._joined(number, [self.optimizer.state.get(each, {}) for each in own])

    def _joined(self, number: int, entries: list[Any]) -> Any:
        if (chunk := self._part.chunks.get(self._positions[number][0])) is None:
            return entries[0]
        table = self.parameters[number]
        return {
            name: replace(table, tensors=[entry[name] for entry in entries])
            if chunk.is_by_row(value)
            else value
            for name, value in entries[0].items()
        }

    def state_dict(self) -> dict[str, Any]:
        state, whole = super().state_dict()["state"], {}
        for number, positions in self._positions.items():
            if positions[0] not in state:
                continue
            entry = self._joined(number, [state[at] for at in positions])
            chunks = [self._part.chunks[at] for at in positions if at in self._part.chunks]
            # Every chunk has the table's count of steps, and the first chunk's owner saves it.
            if chunks and all(chunk.number for chunk in chunks):
                entry = {name: each for name, each in entry.items() if isinstance(each, Chunks)}
            whole[number] = entry
        return {"state": whole}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        keys = [key for group in state["param_groups"] for key in group["params"]]
        entries = {}
        for number, positions in self._positions.items():
            if (entry := state["state"].get(keys[number])) is not None:
                for index, at in enumerate(positions):
                    entries[at] = (
                        _state_of_chunk(entry, index) if at in self._part.chunks else entry
                    )
        groups = [
            {**whole, "params": own["params"]}
            for whole, own in zip(
                state["param_groups"], super().state_dict()["param_groups"], strict=True
            )
        ]
        super().load_state_dict({"state": entries, "param_groups": groups})


def _state_of_chunk(entry: dict[str, Any], index: int) -> dict[str, Any]:
    """Return the state of the owner's chunk at this index, with a count of steps of its own."""
    return {
        name: value.tensors[index] if isinstance(value, Chunks) else copy.deepcopy(value)
        for name, value in entry.items()
    }
