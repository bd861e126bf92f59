"""The private torch names that remote modules use, beside those that `RemoteChild` overrides."""

from __future__ import annotations

import torch


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that a view was made from, or the tensor itself if it is no view."""
    base = tensor._base
    return tensor if base is None else base
