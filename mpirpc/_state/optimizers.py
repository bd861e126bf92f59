"""Whether a saved optimizer suits the one that loads it, and which state is which parameter's.

torch's `load_state_dict` checks only the sizes of the groups. It accepts any other difference, and
the optimizer then fails at a later step, or steps wrongly.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from mpirpc._state import tensors
from mpirpc._state.modules import bare
from mpirpc._state.source import Saved, SavedSparse, SavedTensor, SavedValue
from mpirpc._state.stateful import OptimizerState, overrides

Group = dict[str, Any]

# State that has its parameter's shape in every optimizer of torch's that keeps it.
_LIKE_PARAMETER = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "step_size"}

# Settings that torch fills in when it loads what an older release saved.
_SWITCHES = {"foreach", "fused", "capturable", "differentiable", "maximize"}
_DECOUPLED = "decoupled_weight_decay"  # all that tells AdamW from Adam
# Optimizers whose settings are also those of another, each with the state that tells them apart.
_NEEDS = {"Adamax": "exp_inf", "RAdam": "exp_avg_sq", "SparseAdam": "exp_avg_sq"}
# Settings that only some optimizers have, so that they reveal the class that saved them.
_TELLING = {"amsgrad", "betas", "centered", "dampening", "lr_decay", "momentum_decay", "rho"}


class Misfit(Exception):
    """The optimizer cannot load what was saved. The message follows the optimizer's key."""


def check_class(
    own: OptimizerState, saved_kind: str | None, groups: Sequence[Group], states: Iterable[Saved]
) -> list[str]:
    """Raise if the optimizer could not step after the load. Return any warnings."""
    saved_by = f"was saved by {saved_kind or 'an optimizer of another class'}"
    defaults = set(getattr(own.optimizer, "defaults", ())) - _SWITCHES - {_DECOUPLED}
    lacking = sorted(name for name in defaults if any(name not in group for group in groups))
    if lacking and not (own.kind and overrides(own.optimizer, "__setstate__", "load_state_dict")):
        raise Misfit(f"{saved_by}, which lacks the settings {', '.join(lacking)}")
    entry = next((entry for entry in states if isinstance(entry, dict) and entry), None)
    if is_torchs(own) and (need := _NEEDS.get(own.kind or "")) and entry and need not in entry:
        raise Misfit(f"{saved_by}, which lacks the state {need}")
    if saved_kind is not None or own.kind is None:
        differs = own.kind not in (saved_kind, None)
    else:
        mine, theirs = own.optimizer.param_groups[0], groups[0]
        differs = bool(_TELLING & theirs.keys() - mine.keys()) or (
            _DECOUPLED in mine and theirs.get(_DECOUPLED, mine[_DECOUPLED]) != mine[_DECOUPLED]
        )
    if not differs:
        return []
    return [f"{saved_by}, and its state and settings were loaded into {own.kind}"]


def is_torchs(own: OptimizerState) -> bool:
    return type(own.optimizer).__module__.startswith("torch.optim")


def in_own_order(own: OptimizerState, groups: list[Group]) -> tuple[list[Group], list[str]]:
    """Return the saved groups with their parameters in the optimizer's order, and any warnings."""
    warnings = []
    theirs = [_names_in(group) for group in groups]
    names = [_bare(each) for each in own.names]
    flat, saved = ([name for each in side for name in each] for side in (names, theirs))
    if flat and saved and flat != saved:
        if sorted(flat) == sorted(saved) and len(set(flat)) == len(flat):
            groups = [_reordered(each, theirs, groups) for each in names]
        elif moved := [n for n, s in zip(flat, saved, strict=False) if n != s and n in saved]:
            raise Misfit(f"has other parameters than were saved, and {moved[0]!r} has moved")
        else:
            new, old = next(((n, s) for n, s in zip(flat, saved, strict=False) if n != s), ("", ""))
            warnings.append(f"was loaded by position, so {new!r} got the state saved for {old!r}")
    found = [len(group["params"]) for group in groups]
    if found != list(own.group_sizes):
        raise Misfit(f"has groups of {list(own.group_sizes)} parameters, but {found} were saved")
    if flat:
        groups = [{**g, "param_names": list(n)} for g, n in zip(groups, own.names, strict=True)]
    return groups, warnings


def _names_in(group: Group) -> list[str]:
    """Return a group's names, if it has any. torch.distributed.checkpoint puts them in `params`."""
    names = group.get("param_names") or group["params"]
    is_named = len(names) == len(group["params"]) and all(isinstance(n, str) for n in names)
    return _bare(names) if is_named else []


def _bare(names: Iterable[str]) -> list[str]:
    return list(map(bare, names))


def _reordered(names: list[str], theirs: list[list[str]], groups: list[Group]) -> Group:
    for saved, group in zip(theirs, groups, strict=True):
        if sorted(saved) == sorted(names):
            keys = dict(zip(saved, group["params"], strict=True))
            return {**group, "params": [keys[name] for name in names]}
    raise Misfit(f"has its parameters in other groups than were saved, such as {names[:1]}")


def wrong_shape(own: OptimizerState, parameter: Any, entry: Mapping[Hashable, Saved]) -> str:
    """Return why the saved state cannot be this parameter's, or "" if it can."""
    if not is_torchs(own) or torch.nn.parameter.is_lazy(parameter):
        return ""
    for name in _LIKE_PARAMETER & entry.keys():
        child = entry[name]
        if isinstance(child, SavedTensor | SavedSparse) and child.shape != parameter.shape:
            return (
                f"is for a parameter of the shape {list(parameter.shape)}, but "
                f"{list(child.shape)} was saved"
            )
    return ""


def cast_on_load(
    own: OptimizerState, parameter: Any, entry: Mapping[Hashable, Any]
) -> Iterator[tuple[Hashable, torch.Tensor]]:
    """Yield the local tensors that torch will cast to the parameter's dtype, and not check."""
    if overrides(own.optimizer, "load_state_dict") or not parameter.dtype.is_floating_point:
        return
    for name, value in entry.items():
        is_dense = tensors.is_tensor(value) and not getattr(value, "is_sparse", False)
        if name != "step" and is_dense and value.dtype != parameter.dtype:
            yield from ((name, part) for _, part in tensors.local_view(value, (name,)).parts)


def unflattened(
    own: OptimizerState, flat: Mapping[Hashable, Saved], read: Callable[[Saved], Any]
) -> dict[Hashable, Saved]:
    """Undo DCP's `flatten_optimizer_state_dict`, whose keys are like `state.NAME.exp_avg`.

    That form repeats a group's settings for each parameter, and records neither the groups nor the
    order of the parameters. So the optimizer must know its parameters' names.
    """
    if not any(own.names):
        raise Misfit(
            "was saved with flatten_optimizer_state_dict=True, which keeps only the names of the "
            "parameters. Build the optimizer from named_parameters()"
        )
    tables: dict[str, dict[Hashable, Any]] = {
        section: defaultdict(dict) for section in ("state", "param_groups")
    }
    for key, leaf in flat.items():
        section, _, rest = str(key).partition(".")
        name, _, field = rest.rpartition(".")
        tables.setdefault(section, defaultdict(dict))[bare(name)][field] = leaf
    names = list(map(_bare, own.names))
    settings = tables["param_groups"]
    if strangers := settings.keys() ^ {name for group in names for name in group}:
        raise Misfit(f"has other parameters than were saved, such as {min(map(str, strangers))!r}")
    groups: list[Saved] = []
    for members in names:
        values = [{k: read(leaf) for k, leaf in sorted(settings[n].items())} for n in members]
        if any(repr(each) != repr(values[0]) for each in values):
            raise Misfit(
                f"has its parameters in other groups than were saved, such as {members[0]}"
            )
        groups.append(SavedValue({**values[0], "params": members}.copy))
    return {"state": dict(tables["state"]), "param_groups": groups}
