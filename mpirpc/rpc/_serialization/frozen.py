"""Copies the result that an actor's `remote()` keeps, so that later methods cannot change it.

Some things are meant to be reached through an RRef, and stay as they are: parameters, modules and
optimizers, which trainers refer to, and mpirpc's own handles. So does what nothing else can reach,
and what cannot be copied, such as an object with a lock.
"""

from __future__ import annotations

import copy
import enum
import gc
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mpirpc._memory.pool import StoragePool
from mpirpc._memory.reach import ATOMS, Reach
from mpirpc.rpc._serialization.returned import Returned

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType)
_IMMUTABLE = (enum.Enum, torch.dtype, torch.device, torch.Size, np.generic, range)
_BY_REFERENCE = (torch.nn.Module, torch.optim.Optimizer, types.GeneratorType, *_CODE, *_IMMUTABLE)


def frozen(returned: Returned, actor: object, pool: StoragePool) -> object:
    """Return the value itself if it is private, and otherwise a deep copy."""
    if type(returned.value) in ATOMS:
        return returned.value
    private = _private_ids(returned, actor, pool)
    parts = {id(each): each for each in _parts_of(returned.value, actor)}
    if all(key in private or _stays(parts[key], actor) for key in parts):
        return returned.value
    memo: dict[int, Any] = {}
    clones: dict[object, torch.Tensor] = {}  # so that tied weights stay tied
    for key, part in parts.items():
        if _stays(part, actor) and type(part) is not tuple:
            memo[key] = part
        elif isinstance(part, torch.Tensor):
            memo[key] = part if key in private else _clone(part, clones)
        elif isinstance(part, np.ndarray) and key in private:
            memo[key] = part
        elif type(part) is list and ATOMS.issuperset(map(type, part)):
            memo[key] = part.copy()  # far quicker than `deepcopy`
    return _copied(returned.value, memo)


def _private_ids(returned: Returned, actor: object, pool: StoragePool) -> set[int]:
    kinds = {id(each): _kind_of(each) for each in _parts_of(returned.value, actor)}
    reach = Reach([returned], pool)

    def is_private(key: int, kind: int | type | None) -> bool:
        if type(kind) is int:
            return reach.is_private_storage(kind)
        return reach.is_private_array(key) if kind else reach.is_private(key)

    return {key for key, kind in kinds.items() if is_private(key, kind)}


def _kind_of(part: object) -> int | type | None:
    """Return the id of a dense tensor's storage, the class of an array, and None for the rest."""
    if isinstance(part, torch.Tensor):
        is_dense = type(part) is torch.Tensor and part.layout is torch.strided
        return id(part.untyped_storage()) if is_dense else 0
    return np.ndarray if isinstance(part, np.ndarray) else None


def _stays(part: object, actor: object) -> bool:
    if isinstance(part, torch.Tensor):
        return isinstance(part, torch.nn.Parameter) or (part.requires_grad and part.is_leaf)
    is_ours = type(part).__module__.partition(".")[0] == "mpirpc"
    return part is actor or is_ours or type(part) is tuple or isinstance(part, _BY_REFERENCE)


def _parts_of(value: object, actor: object) -> Iterator[Any]:
    """Yield the value and all that it refers to, but nothing inside what stays as it is."""
    queue, seen = [value], {id(value)}
    for part in queue:
        yield part
        if type(part) is tuple or not (_stays(part, actor) or isinstance(part, torch.Tensor)):
            children = gc.get_referents(part)
            for child in () if ATOMS.issuperset(map(type, children)) else children:
                if type(child) not in ATOMS and id(child) not in seen:
                    seen.add(id(child))
                    queue.append(child)


def _clone(tensor: torch.Tensor, clones: dict[object, torch.Tensor]) -> torch.Tensor:
    view: object = id(tensor)
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested:
        flags = tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg(), tensor.grad_fn
        view = tensor.data_ptr(), tensor.shape, tensor.stride(), flags
    if view not in clones:
        with torch.set_grad_enabled(tensor.requires_grad):
            clones[view] = tensor.clone()
        vars(clones[view]).update(vars(tensor))
    return clones[view]


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, dict(memo))  # a failure leaves half-made copies in its memo
    except (TypeError, ValueError, RuntimeError, copy.Error):
        if type(value) in (list, tuple):
            return type(value)(_copied(item, memo) for item in value)
        if type(value) is dict:
            return {key: _copied(item, memo) for key, item in value.items()}
        return value
