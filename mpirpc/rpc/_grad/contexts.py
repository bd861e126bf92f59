"""The autograd contexts that have reached this rank, and the tensors that were sent in them.

A context exists on a rank from the first request that names it. When it ends on a rank, that rank
sends CONTEXT_END to each rank that it has called in it. Messages between two ranks keep their
order, so the CONTEXT_END arrives after those calls. A late call from a third rank may revive the
context, but that rank's own CONTEXT_END then ends it again.

There is no lock, since each change here is a single operation on a dict or a set.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from mpirpc._protocol.wire import Message
from mpirpc.errors import MpirpcError
from mpirpc.rpc._grad.constants import Contextless
from mpirpc.rpc._grad.nodes import BackwardPass, ReceivedLeaf, Upstream, origins_behind, sent
from mpirpc.rpc._grad.partial_passes import nodes_behind
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._torch_private import AccumulateGrad, without_subclasses

_RANK_SHIFT = 48  # a context's id is the rank that began it, shifted by this, plus a serial number
# What travels with a Parameter: its context, the rank and id of its send, and its GPU if any.
LeafLink = tuple[int, int, int, str | None]


class Delivery(Latch):
    """A latch for a message that goes straight to the thread that waits for it, with no handler.

    Gradients travel this way.
    """

    message: Message | None = None


class Context:
    """One autograd context, as this rank sees it."""

    def __init__(self, context_id: int, table: Contexts) -> None:
        self.id, table.has_been_used = context_id, True
        self.ended = False
        self.opened_on: int | None = None  # the thread of its `with` block; None on other ranks
        self.called: set[int] = set()  # the ranks that this one has called in it
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}  # by leaf
        self.stepped: set[int] = set()  # the ids of the leaves that an optimizer has dealt with
        self.has_run_backward = False  # as far as this rank knows
        # What must run before this rank's next call in the context, but need not if there is none.
        self.deferred: dict[Hashable, Callable[[], object]] = {}
        self.passes: dict[Hashable, BackwardPass] = {}
        # By id, the passes that have failed elsewhere, and why.
        self.stopped: dict[Hashable, str] = {}
        self.deliveries: dict[Hashable, Delivery] = {}
        self.send_ids: list[int] = []
        self.received: dict[int, ReceivedLeaf] = {}  # by the tensor's id
        self.has_freed_graph = False  # a pass without `retain_graph` has run here
        self._table = table
        self._has_large_graphs = False  # once one was too large to walk, later ones are not tried

    def delivery(self, label: Hashable) -> Delivery:
        """Return the delivery for a label. The message or its waiter makes it, whichever is
        first."""
        return self.deliveries.get(label) or self.deliveries.setdefault(label, Delivery())

    def run_deferred(self) -> None:
        deferred, self.deferred = self.deferred, {}
        for function in deferred.values():
            function()

    def record_leaf(self, parameter: torch.Tensor) -> LeafLink:
        """`record_send`, for a tensor that is to arrive as a leaf."""
        rank, send_id, _ = self.record_send(parameter)
        return self.id, rank, send_id, None if parameter.is_cpu else str(parameter.device)

    def record_send(self, tensor: torch.Tensor) -> tuple[int, int, Upstream | None]:
        """Give a tensor that is being sent a Send node, to which its gradient will come back.

        Return this rank and the send's id, which together name that node. The third item lists the
        sends that lie behind it, if that is known, and saves the backward pass a round trip.
        """
        table = self._table
        send_id = next(table.send_ids)
        self.send_ids.append(send_id)
        end = table.sends[send_id] = sent(tensor, send_id)
        if self.ended:
            table.sends.pop(send_id, None)  # another thread may have cleared the context already
        # The rank that calls `backward` walks its own graph anyway, and that is nearly always the
        # rank that opened the context. So there the list is not worth making.
        if self.opened_on is not None or self._has_large_graphs:
            return table.rank, send_id, None
        origins = origins_behind(end, self.received)
        self._has_large_graphs = origins is None
        return table.rank, send_id, None if origins is None else (self.id, origins)


# What a message does with tensors that require grad. With None they arrive as new leaves.
Linking = Context | Contextless | None


class _RecordingState(threading.local):
    context: Context | None = None


recording = _RecordingState()  # its `context` is the one in which this thread's calls are made


def refuse_context(what: str) -> None:
    """Raise if this thread is in an autograd context, since no gradient can flow through `what`."""
    if recording.context is not None and not recording.context.ended:
        raise MpirpcError(f"an autograd context cannot follow {what}: start it outside the context")


class Contexts:
    """All the contexts that are live on this rank."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.live: dict[int, Context] = {}
        self.sends: dict[int, torch.Tensor] = {}  # by send id, the output of each Send node
        self.send_ids = itertools.count()
        self.has_been_used = False  # a context has reached this rank
        self._once_sent: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # of leaves
        self.latest_id: int | None = None  # of the contexts that this rank has begun
        # The leaves whose gradients ended unused with a context, the latest to have any. Each is
        # known by its id, and by a weak reference to its storage, in case the id is used again. One
        # to the tensor itself would make `torch.utils.swap_tensors` refuse it.
        self.unstepped: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._ids = itertools.count(rank << _RANK_SHIFT)

    def new_id(self) -> int:
        self.latest_id = context_id = next(self._ids)
        return context_id

    def join(self, context_id: int) -> Context:
        """Return the context with this id, making it if it is new on this rank."""
        context = self.live.get(context_id)
        return context or self.live.setdefault(context_id, Context(context_id, self))

    def find(self, context_id: int) -> Context:
        context = self.live.get(context_id)
        if context is None:
            raise MpirpcError(
                f"rank {self.rank}: Could not find autograd context with id: {context_id}. Use an "
                "id inside its own `with autograd.context()` block, on a rank that it reached."
            )
        return context

    def end(self, context_id: int) -> Context | None:
        """Take a context out of use, and return it. Return None if it was not live.

        The caller must then pass it to `clear`, from a thread that may run users' code.
        """
        context = self.live.pop(context_id, None)
        if context is not None:
            context.ended = True
            if not context.stepped.issuperset(map(id, leaves := [*context.gradients])):
                self.unstepped = {
                    id(leaf): weakref.ref(storage)
                    for leaf in leaves
                    if id(leaf) not in context.stepped and (storage := _storage(leaf)) is not None
                }
        return context

    def ended_unstepped(self, leaf: torch.Tensor) -> bool:
        """Whether a leaf is among the `unstepped`. It then leaves them."""
        storage = self.unstepped.pop(id(leaf), None)
        return storage is not None and storage() is _storage(leaf)

    def clear(self, context: Context) -> None:
        """Free an ended context's graphs, which can run users' finalizers."""
        if context.send_ids and not context.has_freed_graph:
            self._remember_sent(context)
        for send_id in context.send_ids:
            self.sends.pop(send_id, None)
        context.received = {}
        for backward_pass in list(context.passes.values()):
            backward_pass.abort("its autograd context has ended")
        context.gradients = {}
        context.deliveries.clear()
        context.deferred.clear()

    def _remember_sent(self, context: Context) -> None:
        """Mark what lies behind a context's sends, for a `torch.autograd.grad` after its end."""
        ends = [self.sends.get(send_id) for send_id in context.send_ids]
        for node in nodes_behind(end.grad_fn for end in ends if end is not None):
            if type(node) is not AccumulateGrad:
                node.metadata[Contexts] = True
            elif (storage := _storage(node.variable)) is not None:
                self._once_sent.add(storage)

    def was_behind_a_send(self, node: Any) -> bool:
        """Whether a node lay behind a send when its context ended with its graph still whole."""
        if type(node) is not AccumulateGrad:
            return Contexts in node.metadata
        return (storage := _storage(node.variable)) is not None and storage in self._once_sent

    def receive_leaf(self, leaf: torch.Tensor, link: LeafLink) -> None:
        context_id, rank, send_id, home = link
        if (context := self.live.get(context_id)) is not None:
            context.received[id(leaf)] = ReceivedLeaf(leaf, (rank, send_id), home)

    def begun_by(self, rank: int) -> list[int]:
        """Return the ids of the live contexts whose `with` blocks are on that rank."""
        return [context_id for context_id in list(self.live) if context_id >> _RANK_SHIFT == rank]


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return a tensor's storage, if it has one. This runs none of a subclass's code."""
    with without_subclasses():
        try:
            return torch.Tensor.untyped_storage(tensor)
        except RuntimeError:
            return None
