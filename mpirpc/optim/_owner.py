"""What a DistributedOptimizer's calls run on each owner of its parameters.

The calls name their optimizer by a string, and not by its RRef. A call whose arguments are only
numbers and strings needs no pickler, which saves much of a small step's time.

`grad_lock` guards an optimizer and its parameters' `.grad`. A step holds it through `stepping`.
"""

from __future__ import annotations

import copy
import functools
import itertools
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from mpirpc import RRef
from mpirpc._memory.gpu import streams
from mpirpc._parameters import pauses, versions
from mpirpc._parameters.updates import outside_pauses, stepping
from mpirpc._protocol.step_log import Step, Trainer
from mpirpc._state.remote import chunk_of
from mpirpc.autograd.internal import Guard, User, before_step, grad_lock, would_miss
from mpirpc.errors import MpirpcError
from mpirpc.optim import _torch_private
from mpirpc.optim._settings import OwnersSettings, ParamGroup, Values, Writes, stamped
from mpirpc.rpc.internal import recording

# A reply has the sum of those of these that hold for the owner's parameters.
IN_CONTEXT = 1  # the call's context has a gradient for one
IN_GRAD = 2  # one has a `.grad`

_COUPLE_ROWS = (torch.optim.Adafactor, torch.optim.Muon)

_parts: dict[str, Part] = {}  # by the DistributedOptimizer's name
_clock = itertools.count()


class Recipe(NamedTuple):
    optimizer_class: Callable[..., Optimizer]
    args: Sequence[object]
    kwargs: dict[str, object]
    concurrent: bool
    name: str  # which all copies of the DistributedOptimizer share


class Addition(NamedTuple):
    """One owner's share of some new groups."""

    earlier: list[ParamGroup]  # the settings of the groups that exist
    groups: list[ParamGroup]  # with RRefs under "params"
    moved: set[int]  # the ids of the parameters that leave earlier groups for these
    implied: set[int]  # those of all groups that are implied; see `_members.py`
    token: str  # lets an owner tell whether it must undo this


class Added(NamedTuple):
    optimizer: RRef[Optimizer]
    defaults: dict[str, Any]
    settings: list[ParamGroup]  # of all its groups


class Part:
    """What an owner keeps beside its optimizer, for as long as the RRef to that lives."""

    def __init__(self, optimizer: Optimizer, name: str) -> None:
        self.optimizer: Callable[[], Any] = weakref.ref(optimizer, functools.partial(_forget, name))
        self.settings = OwnersSettings()
        self.undo: tuple[str, list[list[torch.Tensor]], set[int]] | None = None
        self.used_at = self._built_at = next(_clock)
        self._unmatched: set[Trainer] = set()  # see `check_others_step`
        optimizer._mpirpc_is_part = True  # type: ignore[attr-defined]

    def take_stock(self, implied: set[int]) -> None:
        groups = self.optimizer().param_groups
        self.parameters, self.implied = _parameters_of(groups), implied
        self.guard = Guard(self.parameters)
        self.settings.changes_in(groups)

    def _others(self) -> list[Part]:
        """Return the optimizers that name one of the parameters that this one only implies."""
        return [it for it in [*_parts.values()] if (it.guard.ids & self.implied) - it.implied]

    def own_parameters(self) -> list[torch.Tensor]:
        """Return the parameters, without the implied ones that another optimizer names."""
        self.used_at = next(_clock)
        if not self.implied:
            return self.parameters
        left = self.implied & set().union(*(it.guard.ids - it.implied for it in self._others()))
        return [parameter for parameter in self.parameters if id(parameter) not in left]

    def check_others_step(self, trainer: Trainer) -> None:
        """Raise at a trainer's second step, if parameters are left to an optimizer that is idle."""
        if any(other.used_at <= max(self._built_at, other._built_at) for other in self._others()):
            if trainer in self._unmatched:
                raise MpirpcError(
                    "this DistributedOptimizer was given RRefs to the stand-ins of a remote "
                    "layer. It skips that layer because another optimizer has the layer's "
                    "remote_parameters(), but that one is not stepping. To train the layer with "
                    "this optimizer, give it model.parameters() as they are, without RRefs. "
                    "Otherwise leave the layer's parameters out."
                )
            self._unmatched.add(trainer)


def _forget(name: str, reference: object) -> None:
    if (part := _parts.get(name)) is not None and part.optimizer is reference:
        del _parts[name]


def numbered(settings: list[ParamGroup], sizes: list[int]) -> list[ParamGroup]:
    starts = [sum(sizes[:at]) for at in range(len(sizes))]
    return [
        {**group, "params": list(range(start, start + size))}
        for group, start, size in zip(settings, starts, sizes, strict=True)
    ]


def new_token() -> str:
    return uuid.uuid4().hex


def add_groups(rref: RRef[Optimizer] | None, recipe: Recipe, addition: Addition) -> Added:
    """Add groups. An owner with no optimizer builds one, with the earlier groups empty."""
    groups = [{**g, "params": [it.local_value() for it in g["params"]]} for g in addition.groups]
    parameters = _parameters_of(groups)
    # A lookup's backward does not use the table, which is also far too large to copy.
    versioned = [p for p in parameters if recipe.concurrent and chunk_of(p) is None]
    versions.check_versionable(versioned)
    if rref is None:
        every = [*({**settings, "params": []} for settings in addition.earlier), *groups]
        is_plain = len(every) == 1 and len(every[0]) == 1
        optimizer = recipe.optimizer_class(
            parameters if is_plain else every, *recipe.args, **recipe.kwargs
        )
        _check_rows(optimizer, parameters)
        part, rref = Part(optimizer, recipe.name), RRef(optimizer)
        with outside_pauses(parameters):  # a pause that has begun would not know this optimizer
            pauses.start_log(optimizer, recipe.name)
            part.take_stock(addition.implied)
            _parts[recipe.name] = part
    else:
        part, optimizer, (group,) = _parts[recipe.name], rref.local_value(), groups
        _check_rows(optimizer, parameters)
        with outside_pauses(parameters):
            _check_groups(optimizer, len(addition.earlier))
            before = [each["params"] for each in optimizer.param_groups]
            part.undo = addition.token, before, part.implied
            for each in optimizer.param_groups if addition.moved else ():
                each["params"] = [it for it in each["params"] if id(it) not in addition.moved]
            optimizer.add_param_group(group)
            part.take_stock(addition.implied)
    versions.keep_versions(versioned)
    return Added(rref, optimizer.defaults, part.settings.read(optimizer.param_groups))


def withdraw_group(name: str, token: str) -> None:
    part = _parts[name]
    with grad_lock:
        if part.undo is not None and part.undo[0] == token:
            optimizer, (_, before, implied) = part.optimizer(), part.undo
            for parameter in set(part.parameters).difference(*before):
                optimizer.state.pop(parameter, None)
            del optimizer.param_groups[len(before) :]
            for group, parameters in zip(optimizer.param_groups, before, strict=True):
                group["params"] = parameters
            part.take_stock(implied)


def _check_rows(optimizer: Optimizer, parameters: list[torch.Tensor]) -> None:
    chunks = map(chunk_of, parameters)
    if isinstance(optimizer, _COUPLE_ROWS) and any(c and len(c.places) > 1 for c in chunks):
        raise ValueError(
            f"{type(optimizer).__name__} updates each row from the whole matrix, and no worker has "
            "the whole of a RemoteEmbedding. Give the table to another optimizer."
        )


def _check_groups(optimizer: Optimizer, count: int) -> None:
    if count != len(optimizer.param_groups):
        raise MpirpcError(
            "another copy of this DistributedOptimizer has had a group added since this one was "
            "sent. Send that copy again."
        )


def _parameters_of(groups: list[ParamGroup]) -> list[torch.Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def write_settings(name: str, groups: int, values: Values, writes: Writes) -> Writes:
    """Take `writes`, and then `values` under a new stamp. Return the latter with that stamp."""
    part = _parts[name]
    _check_groups(part.optimizer(), groups)
    new = stamped(values, is_shared=True)
    part.settings.take(copy.deepcopy(writes))
    part.settings.take(new)
    return copy.deepcopy(new)


def read_settings(name: str, writes: Writes | None) -> list[ParamGroup]:
    part = _parts[name]
    part.settings.take(copy.deepcopy(writes or {}))
    return part.settings.read(part.optimizer().param_groups)


def _context_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """Return these parameters' gradients in the call's context. They now count as dealt with."""
    context = recording.context
    assert context is not None
    context.stepped.update(map(id, parameters))
    held = context.gradients.copy()  # by id from here on, since a tensor's hash is a Python call
    return [*map(dict(zip(map(id, held), held.values(), strict=True)).get, map(id, parameters))]


def _grads(parameters: list[torch.Tensor]) -> list[torch.Tensor | None]:
    with grad_lock:  # or a `.grad` might be that of another trainer's context
        return [parameter.grad for parameter in parameters]


def step(
    name: str,
    groups: int,
    writes: Writes | None,
    has_context: bool,
    rank: int,
    thread: int,
    number: int,
    *owners: int,
) -> int | tuple[int, Values]:
    """Step on the context's gradients, or on `.grad`.

    Return where there were gradients and, if the step has changed its settings, the new values.
    """
    part, which = _parts[name], Step(name, Trainer(rank, thread), number, owners)
    optimizer, parameters = part.optimizer(), part.own_parameters()
    if part.implied:
        part.check_others_step(which.trainer)
    gradients = _context_gradients(parameters) if has_context else _grads(parameters)
    written = [p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]
    with stepping(written, which):
        _check_groups(optimizer, groups)
        if writes:
            part.settings.take(writes)
        if part.settings.waiting:
            part.settings.apply(optimizer.param_groups)
        part.guard.await_local_passes()
        every = part.parameters
        own = [parameter.grad for parameter in every]
        given = dict(zip(map(id, parameters), gradients, strict=True))
        try:
            for parameter in every:
                parameter.grad = given.get(id(parameter))
            if streams.is_started():
                # A step asks CUDA about the current device, and so opens a context on that.
                with streams.device_of(every):
                    optimizer.step()
            else:
                _torch_private.step(optimizer, before_step)
        finally:
            for parameter, grad in zip(every, own, strict=True):
                if has_context or given.get(id(parameter)) is not grad:
                    parameter.grad = grad
        pauses.record(optimizer, which, is_taken=True)
        changes = part.settings.changes_in(optimizer.param_groups)
    found = IN_CONTEXT if has_context and written else 0
    if {*map(id, own)} - {id(None)}:
        found += IN_GRAD
    return (found, copy.deepcopy(changes)) if changes else found


def groups_with_gradients(name: str, has_context: bool) -> set[int]:
    groups = enumerate(_parts[name].optimizer().param_groups)
    return {number for number, group in groups if _gradients(group["params"], has_context)}


def give_up(name: str, which: Step) -> None:
    """A step has raised on its trainer. If it was not taken here, no reader should wait for it."""
    if (part := _parts.get(name)) is not None and (optimizer := part.optimizer()) is not None:
        pauses.record(optimizer, which, is_taken=False)


def _parameters(names: Sequence[str]) -> list[torch.Tensor]:
    return [*{id(p): p for name in names for p in _parts[name].own_parameters()}.values()]


def _gradients(parameters: list[torch.Tensor], has_context: bool) -> list[torch.Tensor]:
    gradients = _context_gradients(parameters) if has_context else _grads(parameters)
    return [each for each in gradients if each is not None]


def _found(parameters: list[torch.Tensor], gradients: list[torch.Tensor], has_context: bool) -> int:
    if has_context and gradients:
        return IN_CONTEXT
    return IN_GRAD if _gradients(parameters, has_context=False) else 0


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def norms(has_context: bool, norm_type: float, *names: str) -> tuple[int, list[torch.Tensor]]:
    gradients = _gradients(parameters := _parameters(names), has_context)
    dense = [each for each in map(_values, gradients) if each.numel()]
    found = _found(parameters, gradients, has_context)
    return found, [torch.linalg.vector_norm(each.detach(), norm_type).cpu() for each in dense]


def scale(has_context: bool, factor: float, *names: str) -> None:
    with grad_lock:
        for gradient in _gradients(_parameters(names), has_context):
            gradient.mul_(factor)


def unscale(name: str, has_context: bool, factor: float) -> tuple[int, bool]:
    """Multiply the gradients by `factor`. The flag says whether one has an infinity or a NaN."""
    gradients = _gradients(parameters := _parameters([name]), has_context)
    if any(gradient.dtype is torch.float16 for gradient in gradients):
        raise ValueError("Attempting to unscale FP16 gradients. Keep the parameters in float32.")
    scale(has_context, factor, name)
    has_overflowed = not all(_values(gradient).isfinite().all() for gradient in gradients)
    return _found(parameters, gradients, has_context), has_overflowed


def would_miss_gradients(name: str) -> bool:
    return would_miss(_parameters([name]), User.DISTRIBUTED_OPTIMIZER)


def zero_grad(name: str, set_to_none: bool, of_grad: bool, of_context: bool) -> None:
    """Clear the parameters' `.grad`, or their gradients in the call's context, or both."""
    parameters, context = _parameters([name]), recording.context
    with grad_lock:
        for parameter in parameters if of_grad else ():
            if (grad := parameter.grad) is not None:
                parameter.grad = None if set_to_none else grad.detach().zero_()
        if of_context and context is not None:
            for parameter in context.gradients.keys() & parameters:
                if set_to_none:
                    del context.gradients[parameter]
                else:
                    context.gradients[parameter].zero_()


def state_of(name: str) -> dict[int, Any]:
    with grad_lock:  # a copy, since the next step may come before the reply has left
        return copy.deepcopy(_parts[name].optimizer().state_dict()["state"])


def load(name: str, state: dict[int, Any], settings: list[ParamGroup]) -> None:
    optimizer = _parts[name].optimizer()
    with grad_lock:
        _check_groups(optimizer, len(settings))
        groups = numbered(settings, [len(group["params"]) for group in optimizer.param_groups])
        optimizer.load_state_dict({"state": state, "param_groups": groups})
