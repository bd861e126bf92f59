"""Decides which modules of a model go to which worker."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

import mpirpc
from mpirpc._state.modules import tensors_in
from mpirpc.nn.internal import parse_place
from mpirpc.rpc.internal import is_running


class Place(NamedTuple):
    rank: int
    device: str

    def __str__(self) -> str:
        return f"{mpirpc.get_worker_info(self.rank).name}/{self.device} (rank {self.rank})"


def _place_named(text: str) -> Place:
    worker, device = parse_place(text)
    try:
        return Place(mpirpc.get_worker_info(worker).id, device or "cpu")
    except (LookupError, ValueError, RuntimeError) as error:
        if not is_running():
            raise
        raise ValueError(f"there is no place {text!r}: {error}") from error


def parse(devices: Sequence[str] | Mapping[str, str]) -> list[Place] | dict[str, Place]:
    if isinstance(devices, str) or not devices:
        raise ValueError(
            'devices must be a list of places, such as ["worker1/cuda:0", "worker2/cuda:0"], or a '
            f"dict from a module's name to its place, and not {devices!r}"
        )
    if isinstance(devices, Mapping):
        return {name: _place_named(text) for name, text in devices.items()}
    return [*map(_place_named, devices)]


def bytes_in(*modules: Module) -> int:
    tensors = {id(tensor): tensor for module in modules for tensor in tensors_in(module)}
    return sum(tensor.nbytes for tensor in tensors.values())


def _blocks_in(module: Module, prefix: str, classes: set[str]) -> Iterator[str]:
    """Yield the names of the outermost modules that are of these classes."""
    if prefix and type(module).__name__ in classes:
        yield prefix
        return
    for name, child in module.named_children():
        yield from _blocks_in(child, f"{prefix}.{name}".lstrip("."), classes)


def _is_inside(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _groups(model: Module, names: list[str]) -> tuple[list[list[str]], dict[str, str]]:
    """Group the modules that share weights.

    Those that share one with the rest of the model are left out. They are returned too, each with
    the name that the rest has for that weight.
    """
    known, group_of = set(names), {name: [name] for name in names}
    first_holders: dict[int, str] = {}  # by a tensor's id
    outside: dict[int, str] = {}
    named = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    for key, tensor in named:
        prefixes = itertools.accumulate(key.split("."), "{}.{}".format)
        if (name := next(filter(known.__contains__, prefixes), None)) is None:
            outside[id(tensor)] = key
            continue
        group, own = group_of[first_holders.setdefault(id(tensor), name)], group_of[name]
        if own is not group:
            group += own
            group_of.update(dict.fromkeys(own, group))
    tied = {
        name: key
        for identity, key in outside.items()
        for name in group_of.get(first_holders.get(identity, ""), ())
    }
    groups = {id(group_of[name]): group_of[name] for name in names if name not in tied}
    return [*groups.values()], tied


def _must_stay(model: Any, name: str) -> bool:
    """torch cannot pickle a parametrized layer. transformers resizes and ties the token table."""
    layers = [*model.get_submodule(name).modules()]
    try:
        return any(map(is_parametrized, layers)) or model.get_input_embeddings() in layers
    except (AttributeError, NotImplementedError):
        return False


def plan(model: Any, places: list[Place] | dict[str, Place]) -> dict[str, Place]:
    """Return the place of each module that is to leave the caller, by its name."""
    classes = {
        name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()
    }
    blocks = [name for name in _blocks_in(model, "", classes) if not _must_stay(model, name)]
    if isinstance(places, dict):
        return _as_asked(model, blocks, places)
    groups, _ = _groups(model, blocks)
    sizes = [bytes_in(*map(model.get_submodule, group)) for group in groups]
    if not (total := sum(sizes)):
        raise ValueError(
            f"{type(model).__name__} cannot be spread over {', '.join(map(str, places))}: its "
            "_no_split_modules names no block with weights of its own. Give devices as a dict, "
            "from the name of each module that is to move to its place."
        )
    # Each group goes to the place whose equal share of the bytes has that group's middle.
    middles = (end - size / 2 for end, size in zip(itertools.accumulate(sizes), sizes, strict=True))
    numbers = [min(int(middle / total * len(places)), len(places) - 1) for middle in middles]
    return {name: places[at] for group, at in zip(groups, numbers, strict=True) for name in group}


def _as_asked(model: Module, blocks: list[str], places: dict[str, Place]) -> dict[str, Place]:
    """A name that has blocks in it stands for those. The longest name that fits decides."""
    modules = dict(model.named_modules(remove_duplicate=False))
    result: dict[str, Place] = {}
    for name, place in sorted(places.items(), key=lambda pair: len(pair[0])):
        inside = [block for block in blocks if not name or _is_inside(block, name)]
        outer = [it for it in (*blocks, *result) if it != name and _is_inside(name, it)]
        if name not in modules:
            problem = "the model has no such module"
        elif outer:
            problem = f"it is a part of {outer[0]!r}, which cannot be split"
        elif not inside and (not name or type(modules[name]).forward is torch.nn.Module.forward):
            problem = "it only contains other modules, so name those"
        else:
            result.update(dict.fromkeys(inside or [name], place))
            continue
        raise ValueError(f"cannot put {name!r} on {place}: {problem}")
    groups, tied = _groups(model, [*result])
    for group in groups:
        tied.update({name: group[0] for name in group if result[name] != result[group[0]]})
    for name, other in tied.items():
        raise ValueError(
            f"cannot put {name!r} on {result[name]}: it shares a weight with {other!r}, which "
            "would be elsewhere"
        )
    return result
