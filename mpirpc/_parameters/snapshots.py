"""Keeps the state dict of a model with remote parts at one step, when the model moves on.

The remote entries of such a dict are copies, but the local ones share the model's memory, as in
torch. After `best = model.state_dict()` and a few more steps, it would be a mixture of two models.
Copying the local entries at once would double their memory at every save, and lose a write that
the program makes through one. So each gets its own copy just before the next step or load.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpirpc._state import remote

_entries: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_models: dict[int, frozenset[int]] = {}  # for each entry: the addresses of its model's tensors


def address_of(value: Any) -> int:
    """Return where a dense tensor's data starts, and 0 for anything else."""
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    has_data = is_dense and not (torch.nn.parameter.is_lazy(value) or remote.is_stand_in(value))
    return value.data_ptr() if has_data else 0


def watch(entries: Iterable[Any], model_tensors: list[torch.Tensor]) -> None:
    """Remember the entries of a new state dict that share the memory of the model's tensors."""
    _hook_steps()
    own, addresses = set(map(id, model_tensors)), frozenset(map(address_of, model_tensors)) - {0}
    for entry in entries:
        if address_of(entry) in addresses and id(entry) not in own:
            _models[id(entry)], _entries[id(entry)] = addresses, entry
            weakref.finalize(entry, _models.pop, id(entry), None)


def before_writing(tensors: Iterable[object]) -> None:
    """Give their own memory to the entries of each model that has one of these tensors.

    An entry that is itself among them goes on sharing, so that the write reaches the model.
    """
    if not _entries:
        return
    written = {id(tensor): address_of(tensor) for tensor in tensors}
    is_written = functools.cache(lambda addresses: not addresses.isdisjoint(written.values()))
    copies: dict[object, torch.Tensor] = {}  # so that tied weights stay tied
    for key, entry in list(_entries.items()):
        if key not in written and is_written(_models[key]):
            view = entry.data_ptr(), entry.shape, entry.stride(), entry.dtype
            with torch.inference_mode(entry.is_inference()):
                entry.data = copies[view] = copies[view] if view in copies else entry.clone()
            _entries.pop(key, None)


@functools.cache
def _hook_steps() -> None:
    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        before_writing(it for group in optimizer.param_groups for it in group["params"])

    register_optimizer_step_pre_hook(before_step)
