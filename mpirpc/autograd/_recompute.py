"""Reentrant activation checkpoints, whose graphs show only when a backward pass reruns them.

torch then runs a local backward pass from the function's outputs. If the function has made calls,
it is given stand-ins for those outputs, whose node runs a distributed pass inside the outer one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mpirpc.autograd import _torch_private
from mpirpc.rpc.internal import recording, running


def intercept(node: Any) -> None:
    """Does nothing unless this node is such a checkpoint."""
    function = _torch_private.checkpointed_function(node)
    if function is not None and type(function) is not _Recomputation:
        _torch_private.set_checkpointed_function(node, _Recomputation(function))


class _Recomputation:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *inputs: Any) -> Any:
        outer_pass, outer = running.backward_pass, recording.context
        if outer_pass is None:
            return self._function(*inputs)
        try:
            recording.context = outer_pass.context
            result = self._function(*inputs)
        finally:
            recording.context = outer
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        places = [
            at for at, it in enumerate(outputs) if isinstance(it, torch.Tensor) and it.requires_grad
        ]
        roots = [outputs[at] for at in places]
        finish = outer_pass.nest(roots, inputs)
        if finish is None:
            return result
        stand_ins = _StandIns.apply(torch.empty(0, requires_grad=True), roots, finish)
        for at, stand_in in zip(places, stand_ins, strict=True):
            outputs[at] = stand_in
        return tuple(outputs) if isinstance(result, tuple | list) else outputs[0]


class _StandIns(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, roots: list[torch.Tensor], finish: Callable[..., None]
    ) -> Sequence[torch.Tensor]:
        ctx.finish = finish
        return tuple(root.detach() for root in roots)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        ctx.finish(gradients)
        return None, None, None
