"""The private names of torch that a state needs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


def modules_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Like `modules()`, but several times quicker, and it also enters modules that refuse that."""
    if not isinstance(module, torch.nn.Module):  # init_from_module_rref takes any callable
        return []
    found, seen = [module], {id(module)}
    for parent in found:
        for child in list(parent._modules.values()):  # a forward may add one meanwhile
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def tensors_in(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return the parameters and buffers that a module has on this rank."""
    return [
        tensor
        for each in modules_in(module)
        for tensor in (*each._parameters.values(), *each._buffers.values())
        if tensor is not None
    ]


def named_modules_in(
    module: torch.nn.Module, prefix: str = ""
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield each module with the prefix of its keys. A shared module comes under each prefix."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules_in(child, f"{prefix}{name}.")


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def rebuilt(
    module: torch.nn.Module,
    kind: type[torch.nn.Module],
    child: Callable[[torch.nn.Module], torch.nn.Module],
    tensor: Callable[[torch.Tensor], torch.Tensor],
) -> torch.nn.Module:
    """Return a shallow copy of a module, of the class `kind`, with other children and tensors."""
    copy = object.__new__(kind)
    vars(copy).update(vars(module))
    for table, replace in (("_modules", child), ("_parameters", tensor), ("_buffers", tensor)):
        old: dict[str, Any] = vars(module)[table]
        vars(copy)[table] = {k: None if v is None else replace(v) for k, v in old.items()}
    return copy


def has_loading_code(module: torch.nn.Module) -> bool:
    """Whether a module does more, when its parent loads, than copy tensors of its own shapes."""
    kind = type(module)
    return (
        bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
        or not kind._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        or kind.set_extra_state is not torch.nn.Module.set_extra_state
    )


def metadata_of(state: object) -> Any:
    """Return what a state dict records of the modules that made it, by their names, or None."""
    return getattr(state, "_metadata", None)


def set_metadata(state: object, metadata: object) -> None:
    vars(state)["_metadata"] = metadata


def count_of_writes(tensor: torch.Tensor) -> int:
    """Return autograd's count of the in-place changes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and the values. Coalescing them would change the next step's rounding."""
    return tensor._indices(), tensor._values()


class Gathered(NamedTuple):
    """A parameter of FSDP2 whose module holds a gathered copy in its place, as after a forward."""

    owner: Any  # the FSDPModule whose `reshard()` drops the copy
    sharded: Any  # the DTensor that is the real parameter
    copy: torch.Tensor


def gathered_parameters() -> list[Gathered]:
    """Return every such parameter in this process."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    from torch.distributed._composable_state import _module_state_mapping

    found = []
    for module in list(_module_state_mapping):
        if isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            # torch 2.11 has one group for each module, and later releases have a list.
            groups = getattr(state, "_fsdp_param_groups", None)
            for group in [state._fsdp_param_group] if groups is None else groups:
                if group is not None and not group.is_sharded:
                    for each in group.fsdp_params:
                        copy = getattr(each._module_info.module, each._module_info.param_name)
                        found.append(Gathered(module, each.sharded_param, copy))
    return found
