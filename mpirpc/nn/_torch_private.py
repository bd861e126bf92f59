"""The private torch names that remote modules use, beside those that `RemoteChild` overrides."""

from __future__ import annotations

import torch


def modules_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Like `modules()`, but several times quicker, and it passes through those that refuse that."""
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
    """The parameters and buffers that a module has on this rank."""
    return [
        tensor
        for each in modules_in(module)
        for tensor in (*each._parameters.values(), *each._buffers.values())
        if tensor is not None
    ]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a view is a view of. Any other tensor is its own base."""
    base = tensor._base
    return tensor if base is None else base
