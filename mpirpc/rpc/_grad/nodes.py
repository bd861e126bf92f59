"""The two autograd nodes that join a graph on one rank to a graph on another.

    sender:    ... -> tensor -> Send            Recv -> tensor -> ...    :receiver
                                  ^               |
                                  +-- gradient ---+

A tensor that is sent in a context gets a `Send` node on its sender, and arrives as the output of a
`Recv` node. In the forward pass the nodes only record each other's whereabouts. In the backward
pass they turn to the current thread's `running.backward_pass`, which `mpirpc.autograd` provides:
Recv posts its gradient there, and Send waits there for it.

A Parameter must arrive as a leaf, or no module could be rebuilt from a message. So it gets no Recv
node. Its context has a `ReceivedLeaf` for it instead, and the pass posts the leaf's gradient.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from mpirpc.errors import MpirpcError
from mpirpc.rpc._torch_private import (
    AccumulateGrad,
    direct_apply,
    empty_on_cpu,
    is_full_pass,
    keeps_graph,
    node_type,
)

Origin = tuple[int, int]  # names a Send node: its rank, and that rank's id for the send
Upstream = tuple[int, list[Origin]]  # a send's context, and the sends that lie directly behind it
# Walking a larger graph at each send costs more than the round trip that it saves.
_MOST_NODES = 100
# An input that makes a node's outputs require grad. A pass that wants its gradient runs the node.
ANCHOR = torch.empty(0, requires_grad=True, device="cpu")


class ReceivedLeaf(NamedTuple):
    """A Parameter that has arrived in a context, with what a Recv node would know of it."""

    tensor: torch.Tensor
    origin: Origin
    home: str | None


class BackwardPass(Protocol):
    """One rank's part in a backward pass. `mpirpc.autograd` has the implementation."""

    context: Any  # its `Context`, whose file imports this one
    leaves: Any
    received: dict[int, ReceivedLeaf]

    def await_gradient(self, send_id: int) -> torch.Tensor | None: ...

    def post_gradient(
        self, rank: int, send_id: int, gradient: torch.Tensor | None, home: str | None
    ) -> None: ...

    def post_leaf(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> None: ...

    def nest(self, roots: Any, inputs: Any) -> Callable[[Any], None] | None: ...

    def abort(self, reason: str) -> None: ...


class _BackwardState(threading.local):
    backward_pass: BackwardPass | None = None  # the one that this thread is running
    is_replaying = False  # this thread's handler runs a call that a backward pass has repeated


running = _BackwardState()


class Send(torch.autograd.Function):
    """Ends the sender's graph.

    Its output is a scalar. Holding that keeps the graph as it was at the send, even if the tensor
    is later changed in place, and does not keep the tensor's memory.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, send_id: int) -> torch.Tensor:
        ctx.send_id, ctx.device = send_id, tensor.device
        return empty_on_cpu((), (), torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        assert running.backward_pass is not None
        gradient = running.backward_pass.await_gradient(ctx.send_id)
        return gradient if gradient is None else gradient.to(ctx.device), None


class Recv(torch.autograd.Function):
    """Begins the receiver's graph.

    The tensor is passed inside a list. If autograd saw it as an input, it would make the output a
    view of it, which could not be changed in place.
    """

    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, tensor: list[torch.Tensor], link: tuple[Any, ...]
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.mpirpc_origin, ctx.upstream, ctx.home = link
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if running.backward_pass is None:
            if not is_full_pass():  # it has been checked, and asks for nothing behind this node
                return None, None, None
            raise MpirpcError(
                "this graph continues on another rank: use mpirpc.autograd.backward(context_id, "
                "[loss]) in place of loss.backward(). Only if nothing there needs a gradient, "
                "detach() the tensor that came by RPC."
            )
        rank, send_id = ctx.mpirpc_origin
        ctx.is_spent = not keeps_graph()
        running.backward_pass.post_gradient(rank, send_id, gradients[0], ctx.home)
        return None, None, None


_send, _receive = direct_apply(Send), direct_apply(Recv)
RecvNode = node_type(Recv)


def origin_of(node: Any) -> Origin | None:
    """Return the send that a node's tensor came from, or None if the node is not a Recv."""
    return node.mpirpc_origin if type(node) is RecvNode else None


def upstream_of(node: Any, context_id: int) -> list[Origin] | None:
    """Return the sends behind a Recv's own, or None unless its sender listed them in this
    context."""
    upstream: Upstream | None = node.upstream
    return upstream[1] if upstream is not None and upstream[0] == context_id else None


def origins_behind(end: torch.Tensor, received: Mapping[int, ReceivedLeaf]) -> list[Origin] | None:
    """Return the origins of the Recv nodes and received leaves behind a Send node.

    A node's edges never change, so this is what a later backward pass would find. Return None if
    the graph is large.
    """
    nodes: list[Any] = [end.grad_fn]
    origins, seen = [], set()
    for node in nodes:
        if node is None or node in seen:
            continue
        seen.add(node)
        if type(node) is AccumulateGrad:
            if received and id(node.variable) in received:
                origins.append(received[id(node.variable)].origin)
        elif type(node) is RecvNode:
            origins.append(node.mpirpc_origin)
        else:
            for following, _ in node.next_functions:
                nodes.append(following)
        if len(nodes) > _MOST_NODES:
            return None
    return origins


def records_graphs() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def edge_to_node(leaf: torch.Tensor) -> Any:
    """Return an object that holds a leaf's AccumulateGrad node from C++.

    If only Python holds that node, an operation of torch 2.13 on the leaf takes the GIL while it
    has the leaf's mutex. `Function.apply` takes the two in the other order, so two threads could
    deadlock.
    """
    if not records_graphs():
        with torch.inference_mode(False), torch.enable_grad():
            return edge_to_node(leaf)
    has_views = leaf.layout is torch.strided and not leaf.is_nested
    return (leaf.view_as(leaf) if has_views else leaf.clone()).grad_fn


def sent(tensor: torch.Tensor, send_id: int) -> torch.Tensor:
    """Return the output of a new Send node for a tensor, whatever this thread's grad mode."""
    _edge = None if tensor.grad_fn else edge_to_node(tensor)  # held until this function returns
    if torch.is_grad_enabled():
        return _send(tensor, send_id)
    with torch.inference_mode(False), torch.enable_grad():
        return _send(tensor, send_id)


def linked(
    tensor: torch.Tensor,
    rank: int,
    send_id: int,
    upstream: Upstream | None,
    home: str | None = None,
) -> torch.Tensor:
    """On the receiver, give a tensor that was sent in a context its Recv node.

    `home` is the device to which its gradient must go back, or None for the CPU.
    """
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return linked(tensor, rank, send_id, upstream, home)
    return _receive(ANCHOR, [tensor], ((rank, send_id), upstream, home))
