"""Whether a saved optimizer suits the one that loads it, and which state is which parameter's.

torch checks only the sizes of the groups. It would load the rest, and fail later or never.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from mpirpc._state.source import Saved, SavedSparse, SavedTensor
from mpirpc._state.stateful import OptimizerState, overrides

Group = dict[str, Any]

# State that has its parameter's shape in every optimizer of torch's that keeps it.
LIKE_PARAMETER = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "step_size"}

# Settings that torch fills in when it loads what an older release saved.
_SWITCHES = {"foreach", "fused", "capturable", "differentiable", "maximize"}
_DECOUPLED = "decoupled_weight_decay"  # all that tells AdamW from Adam
# Those optimizers whose settings are also those of another, and the state that tells them apart.
_NEEDS = {"Adamax": "exp_inf", "RAdam": "exp_avg_sq", "SparseAdam": "exp_avg_sq"}
_TELLING = {"amsgrad", "betas", "centered", "dampening", "lr_decay", "momentum_decay", "rho"}
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Misfit(Exception):
    """Its message goes on from the optimizer's key."""


def check_class(
    own: OptimizerState, saved_kind: str | None, groups: Sequence[Group], states: Iterable[Saved]
) -> list[str]:
    """Raise if the optimizer could not step after the load. Otherwise gives any warnings."""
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
    return [f"{saved_by}, and its state and settings were loaded into {own.kind}"] * differs


def is_torchs(own: OptimizerState) -> bool:
    return type(own.optimizer).__module__.startswith("torch.optim")


def in_own_order(own: OptimizerState, groups: list[Group]) -> tuple[list[Group], list[str]]:
    """The saved groups, with their parameters where the optimizer has them, and any warnings."""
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
    """torch.distributed.checkpoint names parameters where an optimizer numbers them."""
    names = group.get("param_names") or group["params"]
    is_named = len(names) == len(group["params"]) and all(isinstance(n, str) for n in names)
    return _bare(names) if is_named else []


def _bare(names: Iterable[str]) -> list[str]:
    """Names without what DDP, torch.compile and the like put into them."""
    return [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]


def _reordered(names: list[str], theirs: list[list[str]], groups: list[Group]) -> Group:
    for saved, group in zip(theirs, groups, strict=True):
        if sorted(saved) == sorted(names):
            keys = dict(zip(saved, group["params"], strict=True))
            return {**group, "params": [keys[name] for name in names]}
    raise Misfit(f"has its parameters in other groups than were saved, such as {names[:1]}")


def wrong_shape(own: OptimizerState, parameter: Any, entry: Mapping[Hashable, Saved]) -> str:
    """Why saved state cannot be this parameter's, or nothing."""
    if not is_torchs(own) or torch.nn.parameter.is_lazy(parameter):
        return ""
    for name in LIKE_PARAMETER & entry.keys():
        child = entry[name]
        if isinstance(child, SavedTensor | SavedSparse) and child.shape != parameter.shape:
            return (
                f"is for a parameter of the shape {list(parameter.shape)}, but "
                f"{list(child.shape)} was saved"
            )
    return ""
