"""Distributed autograd: backward passes that follow tensors across calls.

Gradients belong to a context, not to `.grad`, so that several trainers can share a parameter.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.fence import gpu_tensors
from mpirpc._process.interrupts import uninterruptible
from mpirpc.autograd import _driver
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import Runtime, recording

__all__ = ["backward", "context", "get_gradients"]


class context:
    """`with context() as context_id:` records the calls made in the block, on every rank."""

    def __enter__(self) -> int:
        self._runtime = Runtime()
        self._outer = outer = recording.context
        # A handler may begin a context of its own inside its caller's.
        if outer is not None and outer.opened_on == threading.get_ident() and not outer.ended:
            raise MpirpcError(
                "Already have an autograd context id for this thread: contexts do not nest"
            )
        self._id = self._runtime.contexts.new_id()
        try:
            recording.context = self._runtime.contexts.join(self._id)
            recording.context.opened_on = threading.get_ident()
            return self._id
        except BaseException:  # a signal's, after which `with` would not call this
            self.__exit__()
            raise

    @uninterruptible
    def __exit__(self, *_: object) -> None:
        recording.context = self._outer
        self._runtime.end_context(self._id)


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
    runtime = Runtime()
    found = runtime.contexts.find(context_id)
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
    _driver.run(runtime, found, roots, retain_graph)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradients that a context holds on this rank, by leaf tensor."""
    gradients = dict(Runtime().contexts.find(context_id).gradients)
    if streams.is_started():
        streams.follow_default()
        streams.claim(gpu_tensors(gradients))
    return gradients
