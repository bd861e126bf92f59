"""DistributedOptimizer: one torch optimizer on each worker that owns some of the parameters."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from mpirpc import RRef
from mpirpc._public import exported_by
from mpirpc.autograd.internal import current_context, grad_lock, inside
from mpirpc.rpc.internal import call_each

ParamGroup = dict[str, Any]


class _OwnerPart(NamedTuple):
    optimizer: RRef[torch.optim.Optimizer]
    indices: list[int]  # the number in the whole of each of its parameters


@exported_by("mpirpc.optim")
class DistributedOptimizer(torch.optim.Optimizer):
    """`params_rref` holds RRefs to parameters, or groups of them as torch's optimizers take them.

    `param_groups` lives here and its settings go with every step, so torch's learning-rate
    schedulers work on this as on any optimizer.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # Not the base's constructor, which takes only local tensors.
        groups = _groups_of(params_rref)
        owned: dict[int, list[ParamGroup]] = defaultdict(
            lambda: [{**g, "params": []} for g in groups]
        )
        indices = defaultdict(list)
        members = [(at, rref) for at, group in enumerate(groups) for rref in group["params"]]
        for index, (at, rref) in enumerate(members):
            owned[rref.owner().id][at]["params"].append(rref)
            indices[rref.owner().id].append(index)
        built = call_each(
            _build,
            [(owner, (optimizer_class, part, args, kwargs)) for owner, part in owned.items()],
        )
        self._parts = [
            _OwnerPart(made[0], indices[at]) for at, made in zip(owned, built, strict=True)
        ]
        _, self.defaults, settings = built[0]
        self.param_groups = [
            {**filled, "params": group["params"]}
            for filled, group in zip(settings, groups, strict=True)
        ]
        self.state = defaultdict(dict)  # stays empty: the owners have it

    def _on_owners(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        calls = [(part.optimizer.owner().id, (part.optimizer, *args)) for part in self._parts]
        return call_each(function, calls)

    def step(self, context_id: int) -> None:  # type: ignore[override]
        """Step on every owner, with the gradients that the context holds there."""
        with inside(context_id):
            changes = self._on_owners(_step, _settings(self))
        for changed in changes:  # some optimizers keep a count or an estimate in their groups
            for group, values in zip(self.param_groups, changed, strict=True):
                group.update(values)

    def clip_grad_norm_(
        self, context_id: int, max_norm: float, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Scale the context's gradients so that their norm over all owners is at most `max_norm`.

        Returns that norm as it was.
        """
        with inside(context_id):
            norms = [norm for part in self._on_owners(_norms, float(norm_type)) for norm in part]
            if not norms:
                return torch.tensor(0.0)
            total = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
            factor = float(max_norm / (total + 1e-6))
            if not factor >= 1:
                self._on_owners(_scale, factor)
        return total

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing: each context starts without gradients."""

    def add_param_group(self, param_group: ParamGroup) -> None:
        raise NotImplementedError("give DistributedOptimizer all of its groups when it is made")

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as the same optimizer in one process would give it."""
        state = {}
        for part, entries in zip(self._parts, self._on_owners(_state_of), strict=True):
            state.update({part.indices[at]: entry for at, entry in entries.items()})
        groups = _numbered(_settings(self), [len(group["params"]) for group in self.param_groups])
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in side] for side in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the state has groups of {sizes[0]} parameters, and this optimizer of {sizes[1]}"
            )
        entries = [state_dict["state"].get(key) for group in saved for key in group["params"]]
        settings = [_without_parameters(group) for group in saved]
        calls = []
        for optimizer, indices in self._parts:
            part = {at: entries[i] for at, i in enumerate(indices) if entries[i] is not None}
            calls.append((optimizer.owner().id, (optimizer, part, settings)))
        call_each(_load, calls)
        for group, loaded in zip(self.param_groups, settings, strict=True):
            group.update(loaded)

    def __remote_parts__(self) -> list[tuple[RRef[torch.optim.Optimizer], list[int]]]:
        """What a checkpoint has the owners save. See `_state/remote.py`."""
        return [(optimizer, list(indices)) for optimizer, indices in self._parts]

    def __reduce__(self) -> Any:
        state = {
            name: getattr(self, name) for name in ("_parts", "defaults", "param_groups", "state")
        }
        return _rebuild, (type(self), state)


def _rebuild(cls: type[DistributedOptimizer], state: dict[str, Any]) -> DistributedOptimizer:
    optimizer = cls.__new__(cls)
    vars(optimizer).update(state)
    return optimizer


def _groups_of(params_rref: Iterable[Any]) -> list[ParamGroup]:
    given = list(params_rref)
    if not (given and all(isinstance(group, dict) for group in given)):
        given = [{"params": given}]
    groups = []
    for group in given:
        rrefs = [group["params"]] if isinstance(group["params"], RRef) else list(group["params"])
        for rref in rrefs:
            if not isinstance(rref, RRef):
                raise TypeError(
                    f"DistributedOptimizer takes RRefs to parameters, not {type(rref).__name__}: "
                    "use remote_parameters(), and RRef(parameter) for a local one"
                )
        groups.append({**group, "params": rrefs})
    if not any(group["params"] for group in groups):
        raise ValueError("DistributedOptimizer got an empty parameter list")
    return groups


def _without_parameters(group: ParamGroup) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _settings(optimizer: torch.optim.Optimizer) -> list[ParamGroup]:
    return [_without_parameters(group) for group in optimizer.param_groups]


def _numbered(settings: list[ParamGroup], sizes: list[int]) -> list[ParamGroup]:
    starts = [sum(sizes[:at]) for at in range(len(sizes))]
    return [
        {**group, "params": list(range(start, start + size))}
        for group, start, size in zip(settings, starts, sizes, strict=True)
    ]


# What runs on the owners.


def _build(
    optimizer_class: Callable[..., torch.optim.Optimizer],
    groups: list[ParamGroup],
    args: Sequence[object],
    kwargs: dict[str, object],
) -> tuple[RRef[torch.optim.Optimizer], dict[str, Any], list[ParamGroup]]:
    groups = [{**g, "params": [rref.local_value() for rref in g["params"]]} for g in groups]
    is_plain = len(groups) == 1 and len(groups[0]) == 1
    optimizer = optimizer_class(groups[0]["params"] if is_plain else groups, *args, **kwargs)
    return RRef(optimizer), optimizer.defaults, _settings(optimizer)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _context_gradients() -> dict[torch.Tensor, torch.Tensor]:
    context = current_context()
    assert context is not None
    return context.gradients


def _step(rref: RRef[torch.optim.Optimizer], settings: list[ParamGroup]) -> list[ParamGroup]:
    """Returns the settings that the step has changed."""
    optimizer, gradients = rref.local_value(), _context_gradients()
    parameters = _parameters(optimizer)
    with grad_lock:
        for group, values in zip(optimizer.param_groups, settings, strict=True):
            group.update(values)
        own = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = gradients.get(parameter)
            optimizer.step()
        finally:
            for parameter, grad in zip(parameters, own, strict=True):
                parameter.grad = grad
        return [
            {key: value for key, value in after.items() if value is not before.get(key)}
            for before, after in zip(settings, _settings(optimizer), strict=True)
        ]


def _gradients(rref: RRef[torch.optim.Optimizer]) -> list[torch.Tensor]:
    gradients = _context_gradients()
    return [gradients[p] for p in dict.fromkeys(_parameters(rref.local_value())) if p in gradients]


def _norms(rref: RRef[torch.optim.Optimizer], norm_type: float) -> list[torch.Tensor]:
    dense = [g.coalesce().values() if g.is_sparse else g for g in _gradients(rref)]
    return [torch.linalg.vector_norm(g, norm_type).cpu() for g in dense if g.numel()]


def _scale(rref: RRef[torch.optim.Optimizer], factor: float) -> None:
    with grad_lock:
        for gradient in _gradients(rref):
            gradient.mul_(factor)


def _state_of(rref: RRef[torch.optim.Optimizer]) -> dict[int, Any]:
    with grad_lock:  # and copied, since the next step may come before the reply has left
        return copy.deepcopy(rref.local_value().state_dict()["state"])


def _load(
    rref: RRef[torch.optim.Optimizer], state: dict[int, Any], settings: list[ParamGroup]
) -> None:
    optimizer = rref.local_value()
    groups = _numbered(settings, [len(group["params"]) for group in optimizer.param_groups])
    with grad_lock:
        optimizer.load_state_dict({"state": state, "param_groups": groups})
