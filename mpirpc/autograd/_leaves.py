"""Steers the gradients of a distributed backward pass into its context, and away from `.grad`.

Most leaves are *bare*: they have no hook of the program's, and belong to no DDP module. If all the
leaves of a pass are bare, the engine returns their gradients, as it does for `torch.autograd.grad`.
Otherwise a hook on each leaf's AccumulateGrad node takes the gradient before the node sees it.
Either way `.grad` is never touched, and a local backward pass on another thread may use it.

That is not enough for a leaf that is *watched*: one for which DDP or a user's hook expects to find
the gradient in `.grad`. While any pass is using such a leaf, its own `.grad` is set aside. The
context's gradient is swapped in just before the node runs, and out again after the other hooks.
Whatever is in `.grad` when the pass ends was written by DDP, and is the average over its ranks.

A DDP module that tolerates unused parameters may read a `.grad` outside that parameter's own hooks.
Its parameters are *pinned*: the context's gradient stays in `.grad` for the whole pass.

`grad_lock` guards the state in this file. It is also held from the swap in to the swap out, and for
an optimizer's step. It is not held for a whole pass, which would deadlock two trainers that use the
same two servers.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from mpirpc._process.interrupts import uninterruptible
from mpirpc.autograd import _torch_private
from mpirpc.autograd._guard import LocalPasses, grad_lock
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import Context, running

_ONLY_OURS = frozenset([LocalPasses])  # hooks of these types do not make a leaf watched
_BARE_TYPES = (torch.Tensor, torch.nn.Parameter)
_borrowed: dict[int, _Leaf] = {}  # by the tensor's id, the leaves that some pass is using


class _Leaf:
    """The hooks on one leaf's node.

    They stay on the node between passes, since adding hooks costs more than running them. This
    object holds the node itself only while a pass is using it.
    """

    # These defaults are on the class, since a hook may run on another thread before `__init__`
    # ends.
    is_watched = False
    _node: Any = None

    def __init__(self, node: Any) -> None:
        self.tensor = node.variable
        self.passes = 0  # how many are using this leaf
        self._unshared = _torch_private.fewest_holders()
        self._prehook = node.register_prehook(self._before)
        # torch cannot list a node's hooks, but the handle of a removed one still leads to them.
        self._hook = node.register_hook(self._after)
        self._hook.remove()

    def has_programs_hooks(self) -> bool:
        for hook in _torch_private.all_hooks(self.tensor, self._prehook, self._hook):
            if type(getattr(hook, "__self__", hook)) not in (LocalPasses, _Leaf):
                return True
        return False

    def take(self, node: Any, tensor: torch.Tensor, is_ddps: bool) -> None:
        """Begin to steer this leaf's gradients, and find out whether it is watched."""
        self.tensor, self._node = tensor, node
        # Ours must be the last hook before the node, since a later one would get no gradient.
        if not _torch_private.runs_last(self._prehook):
            self._prehook.remove()
            self._prehook = node.register_prehook(self._before)
        others = _torch_private.other_hooks(tensor, self._hook)
        if is_ddps or not _ONLY_OURS.issuperset(map(type, others)):
            self._hook = node.register_hook(self._after)
            self.is_watched = True
            self._own, tensor.grad = tensor.grad, None

    def _before(self, gradients: tuple[torch.Tensor | None]) -> tuple[None] | None:
        if self._node is None:
            return None
        return self._steer(_torch_private.holders(gradients) == self._unshared, gradients[0])

    @uninterruptible
    def _steer(self, is_unshared: bool, gradient: torch.Tensor | None) -> tuple[None] | None:
        """Take a gradient into the context, or swap the context's gradient into `.grad`.

        As for any such hook, returning None lets the node add the gradient to `.grad`, and
        returning `(None,)` leaves it nothing to add.
        """
        backward_pass, tensor = running.backward_pass, self.tensor
        if backward_pass is None:
            if self.is_watched:
                raise MpirpcError(
                    f"a local backward pass has reached a weight of shape {list(tensor.shape)} "
                    "while a distributed one is using it. DDP or a hook reads its `.grad`, which "
                    "cannot hold both gradients: run the two passes one after the other."
                )
            return None
        if id(tensor) in backward_pass.received:
            backward_pass.post_leaf(tensor, gradient)
            is_unshared = False  # it may be sent from where it lies
        with grad_lock:
            held = backward_pass.context.gradients
            if not self.is_watched:
                if gradient is not None:
                    held[tensor] = accumulate(tensor, held.get(tensor), gradient, is_unshared)
                return (None,)
            if id(tensor) not in backward_pass.leaves.pinned:
                grad_lock.acquire()  # until `swap_out`
                backward_pass.leaves.swapped = self
                tensor.grad = held.get(tensor)
            return None

    def _after(self, *_: Any) -> None:
        if self.is_watched and running.backward_pass is not None:
            running.backward_pass.leaves.swap_out()

    def restore(self) -> None:
        if self.is_watched:
            self._hook.remove()
            self.tensor.grad, self.is_watched, self._own = self._own, False, None
        self._node = None


def _leaf_of(node: Any) -> _Leaf:
    return node.metadata.get(_Leaf) or node.metadata.setdefault(_Leaf, _Leaf(node))


def accumulate(
    leaf: torch.Tensor, held: torch.Tensor | None, gradient: torch.Tensor, is_unshared: bool
) -> torch.Tensor:
    """Return the context's new gradient for a leaf, given the one that it `held`.

    The result is what torch would put in `.grad`: memory of its own, laid out as the leaf is. The
    gradient is used without a copy only if it `is_unshared`.
    """
    is_strided = gradient.layout is torch.strided
    if held is not None:
        return (
            gradient + held
            if is_strided and held.layout is not torch.strided
            else held.add_(gradient)
        )
    if not is_strided or gradient.is_nested:
        return gradient.clone()
    if is_unshared and gradient.stride() == leaf.stride() and _is_dense(gradient):
        return gradient.detach()
    return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


class Leaves:
    """The leaves of one pass, and of the passes nested in it.

    They are borrowed when a `with` block begins, and given back when the outermost block ends.
    """

    def __init__(self, context: Context) -> None:
        self.nodes: list[Any] = []  # those that marking has found, until `borrow` takes them on
        self.swapped: _Leaf | None = None  # the leaf whose gradient is swapped in just now
        self.pinned: dict[int, torch.Tensor] = {}  # by id
        self.stand_ins: list[torch.Tensor] = []  # see `_stand_ins.py`
        # By id, the inputs of activation checkpoints. They are leaves of the recomputed graph, and
        # the checkpoint reads their `.grad` itself.
        self._inputs: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
        self._context = context
        self._leaves: list[_Leaf] = []
        self._depth = 0

    def leave_alone(self, inputs: Iterable[object]) -> None:
        if self._inputs is None:
            self._inputs = weakref.WeakValueDictionary()
        self._inputs.update({id(it): it for it in inputs if isinstance(it, torch.Tensor)})

    def pin(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self.nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
            self.pinned[id(parameter)] = parameter

    def take_if_bare(self) -> list[GradientEdge] | None:
        """If the engine may return the gradients of all `nodes`, take them out as edges for it.

        It returns them all at once. So if the context has gradients already, to which these must be
        added, hooks do that one at a time, in half the memory.
        """
        edges = []
        if self.nodes:
            if self._context.gradients:
                return None
            with grad_lock:
                of_ddp = _ddp_finder.parameter_ids()
                for node in self.nodes:
                    tensor = node.variable
                    if type(tensor) not in _BARE_TYPES or _leaf_of(node).has_programs_hooks():
                        return None
                    if of_ddp and any(id(tensor) in ids for ids in of_ddp):
                        return None
                    edges.append(GradientEdge(node, 0))
            self.nodes = []
        return edges

    def add(self, edges: list[GradientEdge], gradients: list[torch.Tensor | None]) -> None:
        """Move the gradients that the engine has returned for these leaves into the context."""
        # Ask before any is dropped: one may be a view of another, and so count as its holder.
        are_unshared = _torch_private.held_only_by(gradients)
        with grad_lock:
            held = self._context.gradients
            for at, edge in enumerate(edges):
                gradient, gradients[at] = gradients[at], None
                if gradient is not None:
                    tensor = edge.node.variable  # type: ignore[attr-defined]
                    held[tensor] = accumulate(tensor, held.get(tensor), gradient, are_unshared[at])

    @uninterruptible
    def __enter__(self) -> None:
        self._depth += 1
        if self.nodes:
            self.borrow()

    @uninterruptible
    def borrow(self) -> None:
        """Begin to steer the leaves that have been added to `nodes` since the last time."""
        nodes, self.nodes = self.nodes, []
        with grad_lock:
            of_ddp = _ddp_finder.parameter_ids()
            for node in nodes:
                tensor = node.variable
                if self._inputs is not None and id(tensor) in self._inputs:
                    continue
                leaf = _borrowed.get(id(tensor))
                if leaf is None:
                    is_ddps = bool(of_ddp) and any(id(tensor) in ids for ids in of_ddp)
                    leaf = _leaf_of(node)
                    leaf.take(node, tensor, is_ddps)
                    _borrowed[id(tensor)] = leaf
                leaf.passes += 1
                self._leaves.append(leaf)
                if hasattr(type(tensor), "__remote_parameter__"):
                    self.stand_ins.append(tensor)
                if id(tensor) in self.pinned and tensor.grad is None:
                    tensor.grad = self._context.gradients.get(tensor)

    @uninterruptible
    def swap_out(self) -> None:
        leaf, self.swapped = self.swapped, None
        if leaf is not None:
            self._take(leaf.tensor, leaf.tensor.grad)
            grad_lock.release()

    def _take(self, tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._context.gradients[tensor] = gradient
            tensor.grad = None

    @uninterruptible
    def __exit__(self, *_: object) -> None:
        if self.swapped is not None:  # another hook has raised between the swap in and the swap out
            self.swap_out()
        self._depth -= 1
        if self._depth or not self._leaves:
            return
        with grad_lock:
            for leaf in self._leaves:
                if leaf.is_watched and leaf.tensor.grad is not None:
                    # It may be a view of a bucket that DDP reuses.
                    self._take(leaf.tensor, leaf.tensor.grad.clone())
                leaf.passes -= 1
                if not leaf.passes:
                    del _borrowed[id(leaf.tensor)]
                    leaf.restore()


class _DdpFinder:
    """Finds the parameters of DDP modules. One thread at a time may use it.

    DDP's hooks are in C++, so a leaf does not show that it has them. torch keeps no list of DDP
    modules, and searching the heap for them is too slow to do in every pass.

    But each instance holds a reference to its class. So a registration hook notes the modules that
    are built, and the heap is searched only when the classes have more references than the known
    modules explain. That happens at the first use, and after a module has been unpickled or copied.
    """

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[torch.nn.Module, set[int]]
        self._known = weakref.WeakKeyDictionary()
        self._other_references = -1  # references to the classes that are not from known modules
        self._hook: object = None

    def parameter_ids(self) -> list[set[int]]:
        """Return, for each DDP module that exists, the ids of its parameters."""
        self._hook = self._hook or register_module_module_registration_hook(self._on_child)
        classes: list[type] = [DistributedDataParallel]
        # The list grows as it is read, and so ends up with the subclasses at every depth.
        for at, _ in enumerate(classes):
            classes += classes[at].__subclasses__()
        references = sum(map(sys.getrefcount, classes))
        if references == self._other_references and not self._known:
            return []
        if references - len(self._known) > self._other_references:
            for found in gc.get_referrers(*classes):
                if type(found) in classes:
                    is_built = "_modules" in vars(found)
                    self._known[found] = set(map(id, found.parameters() if is_built else ()))
        self._other_references = references - len(self._known)
        return list(self._known.copy().values())

    def _on_child(self, parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None:
            self._known[parent] = self._known.get(parent, set()).union(map(id, child.parameters()))


_ddp_finder = _DdpFinder()
