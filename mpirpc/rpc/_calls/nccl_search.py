"""Finds the GPU tensors that handlers are likely to use, so that they can be noted at a collective.

A tensor that this misses has no note, so a handler that uses it waits for the collective. That is
safe. The search runs none of the program's code, and takes no lock: it asks the garbage collector
what each object refers to, which no other thread can disturb.
"""

from __future__ import annotations

import collections
import functools
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.notes import MOST_TENSORS, Found, Watch, dense_parts, watch
from mpirpc.rpc._serialization.fingerprint import is_of_library
from mpirpc.rpc._torch_private import without_subclasses

_CODE = (type, types.ModuleType, types.FunctionType)
# The search looks into these, and into instances of the program's own classes.
_HOLDERS = (
    *(list, tuple, dict, set, frozenset, collections.deque, types.SimpleNamespace),
    *(types.CellType, types.MethodType, functools.partial, staticmethod, classmethod),
    *(types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType),
    *(nn.Module, torch.optim.Optimizer),
)
_OUR_HOLDERS = ("nn", "optim", "sharding", "_parameters")  # and of these packages of mpirpc
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (*_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


@functools.lru_cache(maxsize=1024)
def _is_programs(module: str) -> bool:
    package = module.partition(".")[0]
    return package != "mpirpc" and not is_of_library(package)


@functools.lru_cache(maxsize=1)
def _programs_modules(count_of_all: int) -> list[types.ModuleType]:
    """The argument only renews the cache after an import."""
    modules = sys.modules.copy().items()
    return [it for name, it in modules if type(it) is types.ModuleType and _is_programs(name)]


def in_globals() -> Found:
    names = [vars(module).copy() for module in _programs_modules(len(sys.modules))]
    return in_values(*(it for each in names for key, it in each.items() if key[:2] != "__"))


def in_values(*values: object) -> Found:
    """Search these values. Their own attributes count whatever their classes are."""
    tensors: list[torch.Tensor] = []
    # torch counts no write to a norm layer's running statistics. A batch norm also adds to its
    # count of batches, which serves as their proxy. The others have None.
    proxies: dict[int, torch.Tensor | None] = {}
    with without_subclasses():
        for each in _tensors_and_norms(values):
            if isinstance(each, nn.Module):
                buffers = dict(nn.Module.named_buffers(each, recurse=False))
                batches = buffers.pop("num_batches_tracked", None)
                proxy = batches if isinstance(each, _BATCH_NORMS) else None
                proxies |= dict.fromkeys(map(id, buffers.values()), proxy)
            elif each.device.type == streams.KIND and len(tensors) < MOST_TENSORS:
                tensors.append(each)
        parameters = [each for each in tensors if each.is_leaf and each.requires_grad]
        gradients = [grad for each in parameters if (grad := each.grad) is not None]
        return Found(_watches(tensors, proxies), _watches(gradients, {}), bool(parameters))


def _watches(tensors: list[torch.Tensor], proxies: dict[int, torch.Tensor | None]) -> list[Watch]:
    counted = (it for it in tensors if proxies.get(id(it), it) is not None)
    found = (watch(part, proxies.get(id(it))) for it in counted for part in dense_parts(it))
    return [each for each in found if each is not None]


def _tensors_and_norms(values: tuple[object, ...]) -> Iterator[Any]:
    seen: dict[int, object] = {}  # it keeps them alive, so that no id is reused
    # The cache lasts only for this search, since it keeps classes alive.
    is_holder: Any = functools.cache(_is_holder)
    opened = [it for it in values if not issubclass(type(it), (*_CODE, torch.Tensor))]
    level: list[Any] = [*values, *gc.get_referents(*opened)]
    while level:
        holders: list[object] = []
        each: Any
        for each in filter(gc.is_tracked, level):
            if id(each) in seen:
                continue
            seen[id(each)], kind = each, type(each)
            if issubclass(kind, (torch.Tensor, *_NORMS)):
                yield each
            if kind is types.FunctionType:
                if _is_programs(str(each.__module__)):
                    holders += each.__closure__, each.__defaults__, each.__kwdefaults__, vars(each)
            elif issubclass(kind, type):
                if _is_programs(_module_of(each)):
                    holders.append(each)
            elif is_holder(kind):
                holders.append(each)
        level = gc.get_referents(*holders)


def _module_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "builtins"))


def _is_holder(cls: type) -> bool:
    if issubclass(cls, (torch.Tensor, types.ModuleType)):
        return False
    module = _module_of(cls)
    package, _, rest = module.partition(".")
    is_ours = package == "mpirpc" and rest.partition(".")[0] in _OUR_HOLDERS
    return is_ours or issubclass(cls, _HOLDERS) or _is_programs(module)
