"""The private torch names that remote modules use, beside those that `RemoteChild` overrides."""

from __future__ import annotations

import torch


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a view is a view of. Any other tensor is its own base."""
    base = tensor._base
    return tensor if base is None else base
