"""With TORCH_DISTRIBUTED_DEBUG=DETAIL, ranks compare their calls before any data moves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from mpirpc._text import name_ranks


@dataclass
class Terms:
    """One rank's side of a collective."""

    call: str  # must be the same on every rank
    sends: Mapping[int, str] = field(default_factory=dict)  # by rank; must match its `receives`
    receives: Mapping[int, str] = field(default_factory=dict)


def describe(tensor: torch.Tensor) -> str:
    layout = "sparse " if tensor.is_sparse else ""
    return f"{layout}{tensor.dtype} of shape {list(tensor.shape)}"


def disagreement(terms: Sequence[Terms]) -> str | None:
    """Both sides of the first difference among the ranks' terms."""
    callers: dict[str, list[int]] = {}
    for rank, each in enumerate(terms):
        callers.setdefault(each.call, []).append(rank)
    if len(callers) > 1:
        return "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in callers.items())
    for sender, each in enumerate(terms):
        for receiver, sent in each.sends.items():
            if (expected := terms[receiver].receives.get(sender)) != sent:
                return (
                    f"in {each.call}, rank {sender} sends {sent}, "
                    f"but rank {receiver} expects {expected}"
                )
    return None
