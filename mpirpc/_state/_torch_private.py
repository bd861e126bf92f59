"""The private names of torch that a state needs."""

from __future__ import annotations

import torch


def has_loading_code(module: torch.nn.Module) -> bool:
    """Whether a module does more, when its parent loads, than copy tensors of its own shapes."""
    kind = type(module)
    return (
        bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
        or not kind._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        or kind.set_extra_state is not torch.nn.Module.set_extra_state
    )


def versions_in(state: object) -> object:
    """The versions of the modules that made a state dict, or None."""
    return getattr(state, "_metadata", None)


def set_versions(state: object, versions: object) -> None:
    vars(state)["_metadata"] = versions


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values, not coalesced: that would round differently at the next step."""
    return tensor._indices(), tensor._values()
