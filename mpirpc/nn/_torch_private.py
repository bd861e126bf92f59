"""The private torch names that remote modules use, beside those that `RemoteChild` overrides."""

from __future__ import annotations

from collections.abc import Callable

import torch


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that a view was made from, or the tensor itself if it is no view."""
    base = tensor._base
    return tensor if base is None else base


# The attributes in which a module keeps its parameters and its buffers, its children and its hooks.
TENSOR_TABLES = ("_parameters", "_buffers")
CHILDREN = "_modules"
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
FORWARD_HOOKS = HOOKS[0]


def hook_tables(module: torch.nn.Module) -> dict[str, object]:
    """Return a module's tables of forward and backward hooks, with those of their options."""
    names = (name for name in vars(torch.nn.Module()) if name.startswith(HOOKS))
    return {name: vars(module)[name] for name in names}


def convert(module: torch.nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    module._apply(function)


def forward_hooks(module: torch.nn.Module) -> list[tuple[Callable[..., object], bool]]:
    """Return each forward hook, and whether it takes the call's keyword arguments."""
    with_kwargs = module._forward_hooks_with_kwargs
    return [(hook, key in with_kwargs) for key, hook in module._forward_hooks.items()]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad
