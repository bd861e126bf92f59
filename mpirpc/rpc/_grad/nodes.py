"""The two autograd nodes that join a graph on one rank to a graph on another.

They only record. In a backward pass they turn to the thread's `backward_pass`, which
mpirpc.autograd provides.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from mpirpc.errors import MpirpcError
from mpirpc.rpc._torch_private import direct_apply

Origin = tuple[int, int]  # a rank, and its id for a send
Upstream = tuple[int, list[Origin]]  # a send's context, and the sends at which its graph goes on
_MOST_NODES = 100  # walking more would cost a send as much as the round trip that it saves
_CPU = torch.device("cpu")
_ANCHOR = torch.empty(0, requires_grad=True, device="cpu")  # makes Recv's output require grad


class BackwardPass(Protocol):
    """One rank's part in a backward pass, which mpirpc.autograd provides."""

    context: Any  # its Context, which holds this in turn
    leaves: Any

    def await_gradient(self, send_id: int) -> torch.Tensor | None: ...

    def post_gradient(
        self, rank: int, send_id: int, gradient: torch.Tensor | None, home: str | None
    ) -> None: ...

    def nest(self, roots: Any, inputs: Any) -> Callable[[Any], None] | None: ...

    def abort(self, reason: str) -> None: ...


class _BackwardState(threading.local):
    backward_pass: BackwardPass | None = None
    is_replaying = False  # it runs a call that a backward pass has made again


running = _BackwardState()


class Send(torch.autograd.Function):
    """Ends the sender's graph as it was at the send, without keeping the tensor's memory."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, send_id: int) -> torch.Tensor:
        ctx.send_id, ctx.device = send_id, tensor.device
        return torch.empty((), dtype=torch.float32, device=_CPU)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        assert running.backward_pass is not None
        gradient = running.backward_pass.await_gradient(ctx.send_id)
        return gradient if gradient is None else gradient.to(ctx.device), None


class Recv(torch.autograd.Function):
    """Begins the receiver's graph. The tensor comes in a list so that the output is no view."""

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
            raise MpirpcError(
                "this graph continues on another rank: use mpirpc.autograd.backward(context_id, "
                "[loss]) in place of loss.backward(), or detach() the tensor that came by RPC"
            )
        rank, send_id = ctx.mpirpc_origin
        running.backward_pass.post_gradient(rank, send_id, gradients[0], ctx.home)
        return None, None, None


_send, _receive = direct_apply(Send), direct_apply(Recv)


def origin_of(node: Any) -> Origin | None:
    """The sending rank and its id for the send, if this node of a graph is a Recv."""
    return getattr(node, "mpirpc_origin", None)


def upstream_of(node: Any, context_id: int) -> list[Origin] | None:
    """Where the graph behind a Recv goes on, if its sender has said so in this context."""
    upstream: Upstream | None = node.upstream
    return upstream[1] if upstream is not None and upstream[0] == context_id else None


def origins_behind(end: torch.Tensor) -> list[Origin] | None:
    """What marking will find from the end of a send, since a node's edges never change.

    None if the graph is large, or has a tensor that a backward pass must refuse.
    """
    origins, nodes, seen = [], [end.grad_fn], set()
    for node in nodes:
        if node is None or node in seen:
            continue
        seen.add(node)
        if (origin := origin_of(node)) is None:
            nodes += [following for following, _ in node.next_functions]
        elif origin[0] < 0:
            return None
        else:
            origins.append(origin)
        if len(nodes) > _MOST_NODES:
            return None
    return origins


def edge_to_node(leaf: torch.Tensor) -> Any:
    """What holds a leaf's node from C++.

    If only Python does, an operation of torch 2.13 takes the GIL while it has the leaf locked.
    `Function.apply` takes the two in the other order, so on another thread it would deadlock.
    """
    with torch.inference_mode(False), torch.enable_grad():
        has_views = leaf.layout is torch.strided and not leaf.is_nested
        return (leaf.view_as(leaf) if has_views else leaf.clone()).grad_fn


def sent(tensor: torch.Tensor, send_id: int) -> torch.Tensor:
    """The end of the graph of a tensor that is being sent."""
    _edge = None if tensor.grad_fn else edge_to_node(tensor)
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
    """Rebuild a tensor that was sent in a context, from the device `home` if not from the CPU."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return linked(tensor, rank, send_id, upstream, home)
    return _receive(_ANCHOR, [tensor], ((rank, send_id), upstream, home))
