"""The two autograd nodes that join a graph on one rank to a graph on another.

They only record. In a backward pass they turn to the thread's `backward_pass`, which
mpirpc.autograd provides.
"""

from __future__ import annotations

from typing import Any

import torch

from mpirpc.errors import MpirpcError
from mpirpc.rpc._grad.passes import running

_ANCHOR = torch.empty(0, requires_grad=True, device="cpu")  # makes Recv's output require grad


class Send(torch.autograd.Function):
    """Ends the sender's graph as it was at the send, without keeping the tensor's memory."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, send_id: int) -> torch.Tensor:
        ctx.send_id, ctx.device = send_id, tensor.device
        return torch.empty((), dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        assert running.backward_pass is not None
        gradient = running.backward_pass.await_gradient(ctx.send_id)
        return gradient if gradient is None else gradient.to(ctx.device), None


class Recv(torch.autograd.Function):
    """Begins the receiver's graph. The tensor comes in a list so that the output is no view."""

    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, tensor: list[torch.Tensor], origin: Any, home: str | None
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.mpirpc_origin, ctx.home = origin, home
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
        return None, None, None, None


def origin_of(node: Any) -> tuple[int, int] | None:
    """The sending rank and its id for the send, if this node of a graph is a Recv."""
    return getattr(node, "mpirpc_origin", None)


def linked(tensor: torch.Tensor, rank: int, send_id: int, home: str | None) -> torch.Tensor:
    """Rebuild a tensor that was sent in a context, from the device `home` if not from the CPU."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return linked(tensor, rank, send_id, home)
    return Recv.apply(_ANCHOR, [tensor], (rank, send_id), home)
