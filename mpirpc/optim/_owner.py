"""What a DistributedOptimizer's calls run on each owner of its parameters.

`grad_lock` guards an optimizer and its parameters' `.grad`. A step holds it through `updating`.
"""

from __future__ import annotations

import copy
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from mpirpc import RRef
from mpirpc._parameters import pauses, versions
from mpirpc._parameters.updates import outside_pauses, updating
from mpirpc._protocol.step_log import Step
from mpirpc._state.remote import Chunk, chunk_of
from mpirpc.autograd.internal import Guard, current_context, grad_lock
from mpirpc.errors import MpirpcError

ParamGroup = dict[str, Any]

_PARAMETER_KEYS = ("params", "param_names")
_COUPLE_ROWS = (torch.optim.Adafactor, torch.optim.Muon)
_last_added: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
_guards: weakref.WeakKeyDictionary[Optimizer, Guard] = weakref.WeakKeyDictionary()


class Recipe(NamedTuple):
    optimizer_class: Callable[..., Optimizer]
    args: Sequence[object]
    kwargs: dict[str, object]
    concurrent: bool
    name: str  # which all copies of the DistributedOptimizer share


class Added(NamedTuple):
    optimizer: RRef[Optimizer]
    defaults: dict[str, Any]
    settings: list[ParamGroup]  # of all its groups
    chunks: list[Chunk | None]  # for each new parameter


def without_parameters(group: ParamGroup) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in _PARAMETER_KEYS}


def settings_of(optimizer: Optimizer) -> list[ParamGroup]:
    return [without_parameters(group) for group in optimizer.param_groups]


def numbered(settings: list[ParamGroup], sizes: list[int]) -> list[ParamGroup]:
    starts = [sum(sizes[:at]) for at in range(len(sizes))]
    return [
        {**group, "params": list(range(start, start + size))}
        for group, start, size in zip(settings, starts, sizes, strict=True)
    ]


def new_token() -> str:
    """Return a unique name. That of an `add_groups` lets an owner tell whether it must undo it."""
    return uuid.uuid4().hex


def add_groups(
    rref: RRef[Optimizer] | None,
    recipe: Recipe,
    earlier: list[ParamGroup],
    groups: list[ParamGroup],
    token: str,
) -> Added:
    """Add groups. An owner with no optimizer builds one, with the `earlier` groups empty."""
    groups = [{**g, "params": [each.local_value() for each in g["params"]]} for g in groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    chunks = [chunk_of(parameter) for parameter in parameters]
    # A lookup's backward does not use the table, which is also far too large to copy.
    versioned = [p for p in parameters if recipe.concurrent and chunk_of(p) is None]
    versions.check_versionable(versioned)
    if rref is None:
        every = [*({**settings, "params": []} for settings in earlier), *groups]
        is_plain = len(every) == 1 and len(every[0]) == 1
        optimizer = recipe.optimizer_class(
            parameters if is_plain else every, *recipe.args, **recipe.kwargs
        )
        _check_rows(optimizer, chunks)
        with outside_pauses(parameters):  # a pause that has begun would not know this optimizer
            pauses.start_log(optimizer, recipe.name)
        rref = RRef(optimizer)
    else:
        optimizer, (group,) = rref.local_value(), groups
        _check_rows(optimizer, chunks)
        with outside_pauses(parameters):
            _check_groups(optimizer, earlier)
            optimizer.add_param_group(group)
            _last_added[optimizer] = token
    versions.keep_versions(versioned)
    _guards[optimizer] = Guard(_parameters_of(optimizer.param_groups))
    return Added(rref, optimizer.defaults, settings_of(optimizer), chunks)


def withdraw_group(rref: RRef[Optimizer], token: str) -> None:
    optimizer = rref.local_value()
    with grad_lock:
        if _last_added.get(optimizer) == token:
            kept = set(_parameters_of(optimizer.param_groups[:-1]))
            for parameter in set(optimizer.param_groups.pop()["params"]) - kept:
                optimizer.state.pop(parameter, None)


def _check_rows(optimizer: Optimizer, chunks: list[Chunk | None]) -> None:
    if isinstance(optimizer, _COUPLE_ROWS) and any(c and len(c.places) > 1 for c in chunks):
        raise ValueError(
            f"{type(optimizer).__name__} updates each row from the whole matrix, and no worker has "
            "the whole of a RemoteEmbedding. Give the table to another optimizer."
        )


def _check_groups(optimizer: Optimizer, settings: list[ParamGroup]) -> None:
    if len(settings) != len(optimizer.param_groups):
        raise MpirpcError(
            "another copy of this DistributedOptimizer has had a group added since this one was "
            "sent. Send that copy again."
        )


def _parameters_of(groups: list[ParamGroup]) -> list[torch.Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def _context_gradients() -> dict[torch.Tensor, torch.Tensor]:
    context = current_context()
    assert context is not None
    return context.gradients


def step(rref: RRef[Optimizer], settings: list[ParamGroup], which: Step) -> list[ParamGroup] | None:
    """Step on the context's gradients. Return the settings that the step has changed, or None."""
    optimizer, gradients = rref.local_value(), _context_gradients()
    with updating([p for p in _parameters_of(optimizer.param_groups) if p in gradients], which):
        _check_groups(optimizer, settings)
        for group, values in zip(optimizer.param_groups, settings, strict=True):
            group.update(values)
        parameters = _parameters_of(optimizer.param_groups)
        _guards[optimizer].await_local_passes()
        own = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = gradients.get(parameter)
            optimizer.step()
        finally:
            for parameter, grad in zip(parameters, own, strict=True):
                parameter.grad = grad
        pauses.record(optimizer, which, is_taken=True)
        changes = [
            {k: v for k, v in after.items() if v is not before.get(k) and k not in _PARAMETER_KEYS}
            for before, after in zip(settings, optimizer.param_groups, strict=True)
        ]
    return changes if any(changes) else None


def give_up(rref: RRef[Optimizer], which: Step) -> None:
    """A step has raised on its trainer. If it was not taken here, no reader should wait for it."""
    pauses.record(rref.local_value(), which, is_taken=False)


def _gradients(rrefs: Sequence[RRef[Optimizer]]) -> list[torch.Tensor]:
    gradients = _context_gradients()
    groups = [group for rref in rrefs for group in rref.local_value().param_groups]
    return [gradients[p] for p in dict.fromkeys(_parameters_of(groups)) if p in gradients]


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def norms(rrefs: Sequence[RRef[Optimizer]], norm_type: float) -> list[torch.Tensor]:
    dense = map(_values, _gradients(rrefs))
    return [torch.linalg.vector_norm(g, norm_type).cpu() for g in dense if g.numel()]


def scale(rrefs: Sequence[RRef[Optimizer]], factor: float) -> None:
    with grad_lock:
        for gradient in _gradients(rrefs):
            gradient.mul_(factor)


def unscale(rref: RRef[Optimizer], factor: float) -> bool:
    """Multiply the gradients by `factor`. Return whether one has an infinity or a NaN."""
    gradients = _gradients([rref])
    if any(gradient.dtype is torch.float16 for gradient in gradients):
        raise ValueError("Attempting to unscale FP16 gradients. Keep the parameters in float32.")
    scale([rref], factor)
    return not all(_values(gradient).isfinite().all() for gradient in gradients)


def state_of(rref: RRef[Optimizer]) -> dict[int, Any]:
    with grad_lock:  # a copy, since the next step may come before the reply has left
        return copy.deepcopy(rref.local_value().state_dict()["state"])


def load(rref: RRef[Optimizer], state: dict[int, Any], settings: list[ParamGroup]) -> None:
    optimizer = rref.local_value()
    with grad_lock:
        _check_groups(optimizer, settings)
        groups = numbered(settings, [len(group["params"]) for group in optimizer.param_groups])
        optimizer.load_state_dict({"state": state, "param_groups": groups})
