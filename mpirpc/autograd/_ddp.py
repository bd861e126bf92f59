"""Finds DDP's parameters. Its hooks are in C++, where a leaf does not show them."""

from __future__ import annotations

import functools
import gc

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel


def may_exist() -> bool:
    """Quick, and never false if there is a DDP module."""
    return dist.is_initialized() or bool(_made_without_default_group())


@functools.cache
def _made_without_default_group() -> set[bool]:
    made = {True} if _modules() else set()

    def note(parent: torch.nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            made.add(True)

    register_module_module_registration_hook(note)
    return made


def parameter_ids() -> set[int]:
    """Exact, but it looks through the whole heap."""
    return {id(parameter) for module in _modules() for parameter in module.parameters()}


def _modules() -> list[DistributedDataParallel]:
    classes: list[type] = [DistributedDataParallel]
    for each in classes:
        classes += each.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]
