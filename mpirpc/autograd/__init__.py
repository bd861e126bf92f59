"""Distributed autograd: backward passes that follow tensors across calls.

Gradients belong to a context, not to `.grad`, so that several trainers can share a parameter.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch

from mpirpc.autograd import _driver
from mpirpc.errors import MpirpcError
from mpirpc.rpc._agent import current
from mpirpc.rpc._threads.local import local

__all__ = ["backward", "context", "get_gradients"]


class context:
    """`with context() as context_id:` records the calls made in the block, on every rank."""

    def __enter__(self) -> int:
        self._agent = current.agent()
        self._outer = local.context
        # A handler may begin a context of its own inside its caller's.
        outer = self._outer
        if outer is not None and outer.opened_on == threading.get_ident() and not outer.ended:
            raise MpirpcError(
                "Already have an autograd context id for this thread: contexts do not nest"
            )
        self._context = local.context = self._agent.contexts.begin()
        self._context.opened_on = threading.get_ident()
        return self._context.id

    def __exit__(self, *_: object) -> None:
        local.context = self._outer
        self._agent.end_context(self._context.id)


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Run the backward pass from scalar `roots`, on every rank that they depend on."""
    if not (
        isinstance(context_id, int)
        and isinstance(roots, list | tuple)
        and all(isinstance(root, torch.Tensor) for root in roots)
    ):
        raise TypeError(
            "backward(): incompatible function arguments; it takes a context id and a list of "
            "tensors, as in backward(context_id, [loss])"
        )
    agent = current.agent()
    found = agent.contexts.find(context_id)
    if not roots:
        raise MpirpcError("No tensors provided for gradient computation: `roots` is empty")
    for at, root in enumerate(roots):
        if not root.requires_grad:
            raise MpirpcError(f"requires_grad not set on root {at}")
        if root.numel() != 1:
            raise MpirpcError(
                f"root {at}, of shape {list(root.shape)}, is not a scalar, all roots need to be "
                "scalar"
            )
        if root.grad_fn is None:
            raise MpirpcError(f"root {at} does not have a valid gradient function: it is a leaf")
    _driver.run(agent, found, roots, retain_graph)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradients that a context holds on this rank, by leaf tensor."""
    return dict(current.agent().contexts.find(context_id).gradients)
