"""Distributed autograd: backward passes that follow tensors across calls.

Gradients belong to a context, not to `.grad`, so that several trainers can share a parameter.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.streams import gpu_tensors
from mpirpc._process.interrupts import uninterruptible
from mpirpc.autograd import _driver, _local_passes, _unstepped
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import Runtime, recording

__all__ = ["backward", "context", "get_gradients"]

_local_passes.install()
_unstepped.install()


class context:
    """`with context() as context_id:` records the calls made in the block, on every rank.

    The context holds their graphs and gradients, and frees them when the block ends. That waits for
    no other rank.

    Raises:
        MpirpcError: On entry, if RPC is not running or this thread is in such a block already.
    """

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
        except BaseException:  # a signal's; `with` calls `__exit__` only if this method returns
            self.__exit__()
            raise

    @uninterruptible
    def __exit__(self, *_: object) -> None:
        recording.context = self._outer
        self._runtime.end_context(self._id)


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Run the backward pass on every rank that `roots` depend on, and wait for all of them.

    Args:
        context_id: The context that takes the gradients, adding them to those that it has.
        roots: A list or tuple of computed scalars, such as `[loss]`.
        retain_graph: Keep the graph on every rank, for another pass.

    Raises:
        TypeError: An argument has the wrong type.
        MpirpcError: The context is not live here, a root is no computed scalar that requires grad,
            or the graph has a tensor that was sent in a context that has ended.
        DeadlineError: A rank's part took longer than `Options.rpc_timeout`.
        WorkerLostError: A rank that takes part was lost.
        Exception: What a node or a hook raised on any rank. The others then stop, and the context
            may have some of this pass's gradients.
    """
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
    """Return the gradients that a context holds on this rank, in a new dict by leaf tensor.

    The gradients themselves are not copies.

    Args:
        context_id: A context that has reached this rank and has not ended.

    Raises:
        MpirpcError: The context is not live here.
    """
    gradients = dict(Runtime().contexts.find(context_id).gradients)
    if streams.is_started():
        streams.follow_default()
        streams.claim(gpu_tensors(gradients))
    return gradients
