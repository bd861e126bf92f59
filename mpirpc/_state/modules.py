"""The structure of a module behind its state dict: its wrappers, its buffers and its versions.

DDP and `torch.compile` each wrap a module, and so put a name of their own into its keys: `module.`
and `_orig_mod.`. A key without those is its *plain* name.
"""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from mpirpc._memory import uninitialized
from mpirpc._state import _torch_private
from mpirpc._state._torch_private import metadata_of as metadata_of
from mpirpc._state._torch_private import modules_in as modules_in
from mpirpc._state._torch_private import named_modules_in as named_modules_in
from mpirpc._state._torch_private import own_buffers as own_buffers
from mpirpc._state._torch_private import tensors_in as tensors_in

_V = TypeVar("_V")

# The names under which wrappers keep the module that they wrap. Only DDP's is also a name that
# a model may give to a layer of its own.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DDP_WRAPPED = "module"

# The buffers of torch's normalization layers. In a bare state dict, only a name tells a buffer.
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class ModuleNote(NamedTuple):
    """What a checkpoint records of a module, beside its state dict."""

    versions: dict[str, int]  # each `_version` other than 1, by the module's `bare` name
    ddp_prefixes: list[str]  # of the keys under each DDP wrapper, such as "encoder.module."


def bare(name: str) -> str:
    """Return a name without any part that a wrapper could have put into it."""
    return ".".join(part for part in name.split(".") if part not in (*_WRAPPED, _DDP_WRAPPED))


def versions_in(metadata: Mapping[str, Any], prefix: str = "") -> dict[str, int]:
    entries = ((name, entry) for name, entry in metadata.items() if isinstance(entry, Mapping))
    return {
        bare(f"{prefix}{name}".removesuffix(".")): version
        for name, entry in entries
        if type(version := entry.get("version")) is int and version != 1
    }


def note_of(state: Mapping[Any, Any]) -> ModuleNote | None:
    """Return the note for a dict, if a module's `state_dict` made it."""
    metadata = metadata_of(state)
    if not isinstance(metadata, Mapping):
        return None
    return ModuleNote(versions_in(metadata), leading_ddp(state))


def leading_ddp(keys: Collection[Hashable]) -> list[str]:
    """Return the prefix of DDP's wrapper if all these keys start with it, as a list of one."""
    parts = str(next(iter(keys), "")).split(".")[:-1]
    wrappers = list(itertools.takewhile((*_WRAPPED, _DDP_WRAPPED).__contains__, parts))
    if _DDP_WRAPPED not in wrappers:
        return []
    prefix = ".".join(wrappers[: wrappers.index(_DDP_WRAPPED) + 1]) + "."
    return [prefix] if all(str(key).startswith(prefix) for key in keys) else []


def survey(module: torch.nn.Module, prefix: str) -> tuple[set[str], list[str]]:
    """Return the `bare` names of a module's buffers, and the prefixes that end in a DDP wrapper."""
    buffers: set[str] = set()
    ddp_prefixes = []
    for start, each in _torch_private.named_modules_in(module, prefix):
        buffers.update(bare(start + name) for name in _torch_private.own_buffers(each))
        if isinstance(each, DataParallel | DistributedDataParallel):
            ddp_prefixes.append(f"{start}{_DDP_WRAPPED}.")
    return buffers, ddp_prefixes


def is_statistic(key: Hashable) -> bool:
    return isinstance(key, str) and key.endswith(STATISTICS)


def plain_names(
    keys: Collection[Hashable], ddp_prefixes: Collection[str] | None = None
) -> dict[Hashable, Hashable]:
    """Map each key of a state dict to its plain name, or to itself if two would then be equal.

    Without `ddp_prefixes`, a `module.` counts as DDP's if it is the only child of its parent.
    """
    split = {key: key.split(".") for key in keys if isinstance(key, str)}
    children = defaultdict(set)
    if ddp_prefixes is None and any(_DDP_WRAPPED in parts for parts in split.values()):
        for parts in split.values():
            for depth, part in enumerate(parts):
                children[tuple(parts[:depth])].add(part)

    def is_wrapper(parts: list[str], depth: int) -> bool:
        if parts[depth] != _DDP_WRAPPED:
            return parts[depth] in _WRAPPED
        if ddp_prefixes is None:
            return len(children[tuple(parts[:depth])]) == 1
        return ".".join(parts[: depth + 1]) + "." in ddp_prefixes

    names: dict[Hashable, Hashable] = {key: key for key in keys}
    for key, parts in split.items():
        kept = [part for depth, part in enumerate(parts[:-1]) if not is_wrapper(parts, depth)]
        names[key] = ".".join([*kept, parts[-1]])
    return names if len(set(names.values())) == len(names) else {key: key for key in keys}


def with_keys_of(own: Collection[Hashable], saved: dict[Hashable, _V]) -> dict[Hashable, _V]:
    """Rename the keys of `saved` to those in `own` that differ from them only by wrappers.

    `saved` itself is returned unless that makes more keys match.
    """
    matching = sum(key in saved for key in own)
    if matching == len(own):
        return saved
    own_keys = {plain: key for key, plain in plain_names(own).items()}
    names = {key: own_keys.get(plain, key) for key, plain in plain_names(saved).items()}
    renamed = {names[key]: value for key, value in saved.items()}
    is_better = len(renamed) == len(saved) and sum(key in renamed for key in own) > matching
    return renamed if is_better else saved


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module inside any wrappers around this one."""
    while True:
        names: Iterable[str] = _WRAPPED
        if isinstance(module, DataParallel | DistributedDataParallel):
            names = [_DDP_WRAPPED]
        children = dict(torch.nn.Module.named_children(module))
        if (inner := next((children[name] for name in names if name in children), None)) is None:
            return module
        module = inner


def plain_copy(
    module: torch.nn.Module, tensor: Callable[[torch.Tensor], torch.Tensor] = lambda each: each
) -> Any:
    """Return a shallow copy of a model as it was built, with `tensor` applied to its tensors.

    The copy has no wrappers, and FSDP2's generated classes are the original ones again. Libraries
    that look a model up by its class, or a layer by its name, can then work on it.
    """
    module = unwrapped(module)
    generated = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    kind = next(each for each in type(module).__mro__ if not issubclass(each, generated))
    return _torch_private.rebuilt(module, kind, lambda child: plain_copy(child, tensor), tensor)


def unfilled_buffers(module: torch.nn.Module) -> list[str]:
    """Return the names of the buffers that have no values, and that no state dict holds."""
    if not any(map(uninitialized.buffers_of, modules_in(module))):
        return []
    named = _torch_private.named_modules_in(module)
    return [prefix + name for prefix, each in named for name in uninitialized.buffers_of(each)]


def non_persistent_names(module: torch.nn.Module) -> list[str]:
    named = _torch_private.named_modules_in(module)
    return [
        prefix + name
        for prefix, each in named
        for name, _ in uninitialized.non_persistent_buffers(each)
    ]


def stored_tensors_in(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return the parameters and buffers that a module's state dict would have on this rank."""
    pairs = (uninitialized.non_persistent_buffers(each) for each in modules_in(module))
    left_out = {id(buffer) for buffers in pairs for _, buffer in buffers}
    return [tensor for tensor in tensors_in(module) if id(tensor) not in left_out]
