"""GradScaler: torch's loss scaling, for gradients that lie in a context on many workers."""

from __future__ import annotations

import functools
from typing import Any

import torch

from mpirpc._public import exported_by
from mpirpc.autograd.internal import current_context
from mpirpc.errors import MpirpcError
from mpirpc.optim import _torch_private
from mpirpc.optim._optimizer import DistributedOptimizer, unscale_gradients


@exported_by("mpirpc.optim")
class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` for DistributedOptimizers, and for local optimizers beside them.

    `device` is where the loss is, and so is "cpu" by default.
    """

    def __init__(self, device: str = "cpu", *args: Any, **kwargs: Any) -> None:
        super().__init__(device, *args, **kwargs)

    def unscale_(self, optimizer: torch.optim.Optimizer, context_id: int | None = None) -> None:
        """Divide the gradients by the scale, as before clipping. The context is this thread's."""
        if not (self.is_enabled() and isinstance(optimizer, DistributedOptimizer)):
            super().unscale_(optimizer)
            return
        if context_id is None:
            if (context := current_context()) is None:
                raise MpirpcError(
                    "unscale_ needs the autograd context that holds the gradients: call it inside "
                    "the `with` block, or as unscale_(optimizer, context_id)"
                )
            context_id = context.id
        unscale = functools.partial(unscale_gradients, optimizer, context_id)
        _torch_private.unscale_once(self, optimizer, unscale)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """`step(optimizer, context_id)` steps on every owner, or after an overflow on none."""
        if not (self.is_enabled() and isinstance(optimizer, DistributedOptimizer)):
            return super().step(optimizer, *args, **kwargs)
        optimizer.step(*args, grad_scaler=self, **kwargs)  # as the base would, but with no warning
        _torch_private.note_step(self, optimizer)
        return None
