"""Steers the gradients of a backward pass into its context, while hooks and DDP still see `.grad`.

While any pass has reached a leaf, its own `.grad` is set aside. Hooks on its AccumulateGrad node
swap the context's gradient in just before the node runs, and out after the other hooks. Whatever is
in `.grad` when the pass ends was written by DDP, and is the average.

`grad_lock` is held whenever `.grad` holds something of a context's: from one hook to the other, and
for an optimizer's step. Held for a whole pass, it would deadlock two trainers on two servers.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from mpirpc.rpc._local import local

grad_lock = threading.RLock()
_borrowed: dict[int, _Leaf] = {}


class _Leaf:
    def __init__(self, node: Any) -> None:
        self.tensor = tensor = node.variable
        self.passes = 0
        self._node = node  # a tensor refers to its node only weakly
        self._own, tensor.grad = tensor.grad, None
        self._hooks = (node.register_prehook(self._swap_in), node.register_hook(self._swap_out))

    def _swap_in(self, _: Any) -> None:
        backward_pass = local.backward_pass
        if backward_pass is not None:
            grad_lock.acquire()
            backward_pass.leaves.swapped = self
            self.tensor.grad = backward_pass.context.gradients.get(self.tensor)

    def _swap_out(self, *_: Any) -> None:
        backward_pass = local.backward_pass
        if backward_pass is not None:
            backward_pass.leaves.swap_out()

    def restore(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.tensor.grad = self._own


class Leaves:
    """The leaves of one pass, borrowed for the length of a `with` block."""

    def __init__(self, context: Any) -> None:
        self.nodes: list[Any] = []
        self.swapped: _Leaf | None = None
        self._context = context
        self._leaves: list[_Leaf] = []

    def __enter__(self) -> None:
        with grad_lock:
            for node in self.nodes:
                leaf = _borrowed.get(id(node.variable))
                if leaf is None:
                    leaf = _borrowed[id(node.variable)] = _Leaf(node)
                leaf.passes += 1
                self._leaves.append(leaf)

    def swap_out(self) -> None:
        leaf, self.swapped = self.swapped, None
        if leaf is not None:
            self._take(leaf.tensor, leaf.tensor.grad)
            grad_lock.release()

    def _take(self, tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._context.gradients[tensor] = gradient
            tensor.grad = None

    def __exit__(self, *_: object) -> None:
        self.swap_out()  # if a hook failed between the two of ours
        with grad_lock:
            for leaf in self._leaves:
                if leaf.tensor.grad is not None:  # it may be a view of a bucket that DDP reuses
                    self._take(leaf.tensor, leaf.tensor.grad.clone())
                leaf.passes -= 1
                if not leaf.passes:
                    del _borrowed[id(leaf.tensor)]
                    leaf.restore()
