"""Steers the gradients of a backward pass into its context, while hooks and DDP still see `.grad`.

While any pass has reached a leaf, its own `.grad` is set aside. Hooks on its AccumulateGrad node
swap the context's gradient in just before the node runs, and out after the other hooks. Whatever is
in `.grad` when the pass ends was written by DDP, and is the average. Where DDP may read a `.grad`
outside that parameter's own hook, the context's gradient stays in it for the whole pass.

`grad_lock` is held whenever `.grad` holds something of a context's: from one hook to the other, and
for an optimizer's step. Held for a whole pass, it would deadlock two trainers on two servers.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from mpirpc._process.interrupts import uninterruptible
from mpirpc.autograd import _torch_private
from mpirpc.rpc.internal import Context, running

grad_lock = threading.RLock()
_borrowed: dict[int, _Leaf] = {}


class _Leaf:
    def __init__(self, node: Any) -> None:
        self.tensor = tensor = node.variable
        self.passes = 0
        self._node = node  # a tensor refers to its node only weakly
        self._own, tensor.grad = tensor.grad, None
        self._hooks = (node.register_prehook(self._swap_in), node.register_hook(self._swap_out))

    @uninterruptible
    def _swap_in(self, _: Any) -> None:
        backward_pass = running.backward_pass
        if backward_pass is not None and id(self.tensor) not in backward_pass.leaves.pinned:
            grad_lock.acquire()
            backward_pass.leaves.swapped = self
            self.tensor.grad = backward_pass.context.gradients.get(self.tensor)

    @uninterruptible
    def _swap_out(self, *_: Any) -> None:
        backward_pass = running.backward_pass
        if backward_pass is not None:
            backward_pass.leaves.swap_out()

    def restore(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.tensor.grad = self._own


class _Recomputation:
    """A reentrant checkpoint's function. Its leaves show only when the backward pass reruns it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *inputs: Any) -> Any:
        result = self._function(*inputs)
        if running.backward_pass is not None:
            outputs = result if isinstance(result, tuple | list) else (result,)
            running.backward_pass.leaves.borrow_below(outputs, inputs)
        return result


class Leaves:
    """The leaves of one pass, borrowed for the length of a `with` block."""

    def __init__(self, context: Context) -> None:
        self.nodes: list[Any] = []
        self.swapped: _Leaf | None = None
        self.pinned: dict[int, torch.Tensor] = {}  # these are never swapped out
        self._context = context
        self._leaves: list[_Leaf] = []

    def visit(self, node: Any) -> None:
        """Look for leaves that the node of a custom Function hides from the graph."""
        for parameter in _torch_private.ddp_parameters(node):
            self.nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
            self.pinned[id(parameter)] = parameter
        function = _torch_private.checkpointed_function(node)
        if function is not None and type(function) is not _Recomputation:
            _torch_private.set_checkpointed_function(node, _Recomputation(function))

    def __enter__(self) -> None:
        self._borrow()

    def borrow_below(self, outputs: Any, inputs: Any) -> None:
        """Add the leaves of a graph made during the pass, whose `inputs` keep their own `.grad`."""
        nodes: list[Any] = [each.grad_fn for each in outputs if isinstance(each, torch.Tensor)]
        seen: set[Any] = {None}
        own = set(map(id, inputs))
        while nodes:
            node = nodes.pop()
            if node in seen:
                continue
            seen.add(node)
            if isinstance(node, torch.autograd.function.FunctionCtx):
                self.visit(node)
            elif type(node) is _torch_private.AccumulateGrad and id(node.variable) not in own:
                self.nodes.append(node)
            nodes += [following for following, _ in node.next_functions]
        self._borrow()

    @uninterruptible
    def _borrow(self) -> None:
        nodes, self.nodes = self.nodes, []
        with grad_lock:
            for node in nodes:
                tensor = node.variable
                leaf = _borrowed.get(id(tensor))
                if leaf is None:
                    leaf = _borrowed[id(tensor)] = _Leaf(node)
                leaf.passes += 1
                self._leaves.append(leaf)
                if id(tensor) in self.pinned and tensor.grad is None:
                    tensor.grad = self._context.gradients.get(tensor)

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
