"""Finds the object that a state dict came from.

Programs often load into `{"optim": optimizer.state_dict()}`. A module's state dict shares the
module's memory, so that works for a local model. But an optimizer's or a scheduler's is a copy, as
is that of a remote layer. Filling it would report success, and training would go on with no
momentum, the first learning rate, or untrained layers.

So importing this file wraps `Optimizer.state_dict`, to remember each optimizer's latest. That
happens as soon as both mpirpc and torch are imported.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections import OrderedDict
from typing import Any

import torch

# The list under "param_groups", since a dict can have no weak reference, and may be large.
_latest: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
# By a state dict's id: the model with remote parts that gave it, and the keys that it had then.
_models: dict[int, tuple[weakref.ref[torch.nn.Module], list[str]]] = {}


def note_module(module: torch.nn.Module, state: dict[str, Any]) -> None:
    if type(state) is OrderedDict:
        _models[id(state)] = weakref.ref(module), [*state]
        weakref.finalize(state, _models.pop, id(state), None)


def source_of(state: dict[Any, Any]) -> Any:
    """Return the live object whose `state_dict()` gave this dict, if the dict is a copy."""
    if (noted := _models.get(id(state))) is not None:
        return noted[0]() if noted[1] == [*state] else None
    if (groups := state.get("param_groups")) is not None:
        return next((each for each, own in list(_latest.items()) if own is groups), None)
    if "last_epoch" not in state:
        return None
    # A scheduler's state dict shares its lists. Each class has its own method, so search the heap.
    lists = {key: value for key, value in state.items() if type(value) is list}
    kind = torch.optim.lr_scheduler.LRScheduler
    for each in gc.get_objects():
        if issubclass(type(each), kind) and any(vars(each).get(k) is v for k, v in lists.items()):
            return each
    return None


def _wrap_state_dict() -> None:
    original = torch.optim.Optimizer.state_dict

    @functools.wraps(original)
    def state_dict(self: torch.optim.Optimizer) -> dict[str, Any]:
        state = original(self)
        if type(self).__hash__ is not None:
            _latest[self] = state.get("param_groups")
        return state

    torch.optim.Optimizer.state_dict = state_dict  # type: ignore[method-assign]


_wrap_state_dict()
