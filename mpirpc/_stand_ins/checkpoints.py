"""Lets each owner save and load its part of a plain optimizer that has stand-ins.

A checkpoint already knows how to do that for a DistributedOptimizer, which has a real optimizer on
each owner. So for one save or load, each owner gets an optimizer that never steps, and that holds
the real tensors behind the stand-ins.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

import mpirpc
from mpirpc import RRef
from mpirpc._stand_ins.batches import Handle
from mpirpc._stand_ins.optimizers import parameters_of
from mpirpc._stand_ins.owner import Kept, keep
from mpirpc._stand_ins.tensor import RemoteTensor
from mpirpc._state.remote import OptimizerPart, number_group
from mpirpc.rpc.internal import call_each


def _mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: _mapped(kind, function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(kind, function, each) for each in value)
    return value


def _hold_state(
    names: tuple[str, str], defaults: dict[str, Any], groups: list[Any], entries: list[Any]
) -> RRef[Optimizer]:
    """On an owner. The class has the real one's names, by which a load checks what was saved."""
    groups, entries = _mapped(RRef, RRef.local_value, (groups, entries))
    holder = type(names[1], (Optimizer,), {"__module__": names[0]})(groups, defaults)
    pairs = zip(parameters_of(holder), entries, strict=True)
    holder.state.update({parameter: entry for parameter, entry in pairs if entry is not None})
    return RRef(holder)


def _state_in(holder: Optimizer) -> list[Any]:
    return [holder.state.get(parameter) for parameter in parameters_of(holder)]


def _loaded_state(rref: RRef[Optimizer]) -> list[Any]:
    """On an owner. Scalars, such as a count of steps, live with the optimizer, as they began."""

    def described(tensor: torch.Tensor) -> object:
        return keep(tensor) if tensor.dim() and tensor.layout is torch.strided else tensor.cpu()

    return _mapped(torch.Tensor, described, _state_in(rref.local_value()))


class SplitOptimizer:
    """The parts of one optimizer, as things stand when this is made."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._rank = optimizer, mpirpc.get_worker_info().id
        self._own: dict[int, list[Any]] = {}  # the parameters, by owner
        for parameter in parameters_of(optimizer):
            self._own.setdefault(self._owner_of(parameter), []).append(parameter)
        holders = call_each(_hold_state, [(rank, self._request(rank)) for rank in self._own])
        parts = {
            rank: OptimizerPart(it, [], {}) for rank, it in zip(self._own, holders, strict=True)
        }
        numbers = itertools.count()
        for group in optimizer.param_groups:
            members = [
                (self._owner_of(it), getattr(it, "_table_chunk", None)) for it in group["params"]
            ]
            number_group(parts, members, numbers.__next__)
        self.parts = list(parts.values())

    def _owner_of(self, parameter: torch.Tensor) -> int:
        return parameter.handle.owner if isinstance(parameter, RemoteTensor) else self._rank

    def _request(self, rank: int) -> tuple[Any, ...]:
        def refer(tensor: torch.Tensor) -> object:
            if not isinstance(tensor, RemoteTensor):
                return RRef(tensor) if rank == self._rank else tensor
            return tensor.__remote_parameter__() if tensor.handle.owner == rank else tensor

        optimizer, groups = self._optimizer, []
        for group in optimizer.param_groups:
            own = [refer(it) for it in group["params"] if self._owner_of(it) == rank]
            groups.append(
                {k: it for k, it in group.items() if k != "param_names"} | {"params": own}
            )
        entries = _mapped(torch.Tensor, refer, [*map(optimizer.state.get, self._own[rank])])
        names = type(optimizer).__module__, type(optimizer).__name__
        return names, optimizer.defaults, groups, entries

    def take_loaded_state(self) -> None:
        """After a load: give the optimizer stand-ins for what the owners now hold."""
        calls = [(rank, (it.optimizer,)) for rank, it in zip(self._own, self.parts, strict=True)]
        state = self._optimizer.state
        state.clear()
        for (rank, _), entries in zip(calls, call_each(_loaded_state, calls), strict=True):
            for parameter, entry in zip(self._own[rank], entries, strict=True):
                if entry is not None:
                    is_remote = isinstance(parameter, RemoteTensor)
                    state[parameter] = _mapped(Kept, _stand_in if is_remote else _real, entry)


def _stand_in(kept: Kept) -> RemoteTensor:
    return RemoteTensor._of(Handle(kept.rref.owner().id, kept.rref), kept.form)


def _real(kept: Kept) -> torch.Tensor:
    return kept.rref.local_value()
