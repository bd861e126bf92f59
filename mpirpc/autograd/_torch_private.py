"""The private torch names that distributed autograd uses."""

from __future__ import annotations

from typing import Any

import torch

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def priority(node: Any) -> int:
    """Of the nodes that are ready, the engine runs the one with the highest priority."""
    return node._sequence_nr()


def set_priority(node: Any, value: int) -> None:
    node._set_sequence_nr(value)


def ddp_parameters(node: Any) -> list[torch.Tensor]:
    """If a DDP module made this node, as when it tolerates unused parameters, all of them."""
    module = getattr(node, "ddp_weakref", None)
    return [p for p in module().parameters() if p.requires_grad] if module and module() else []


def checkpointed_function(node: Any) -> Any:
    """What this node runs again, if it is a reentrant activation checkpoint."""
    return getattr(node, "run_function", None)


def set_checkpointed_function(node: Any, function: Any) -> None:
    node.run_function = function
