"""GradScaler: torch's loss scaling, for gradients that lie on many workers.

torch's own GradScaler leaves the work of its `step` to a DistributedOptimizer. But its `unscale_`
looks for tensors in `param_groups`, and finds RRefs. So that method is wrapped here.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from mpirpc._public import exported_by
from mpirpc.autograd.internal import current_context
from mpirpc.optim import _torch_private
from mpirpc.optim._optimizer import DistributedOptimizer, unscale_gradients

_unscale_locally = torch.amp.GradScaler.unscale_


@functools.wraps(_unscale_locally)
def _unscale(
    self: torch.amp.GradScaler, optimizer: torch.optim.Optimizer, context_id: int | None = None
) -> None:
    if not (self.is_enabled() and isinstance(optimizer, DistributedOptimizer)):
        _unscale_locally(self, optimizer)
        return
    if context_id is None and (context := current_context()) is not None:
        context_id = context.id
    unscale = functools.partial(unscale_gradients, optimizer, context_id)
    _torch_private.unscale_once(self, optimizer, unscale, context_id)


torch.amp.GradScaler.unscale_ = _unscale  # type: ignore[method-assign]


@exported_by("mpirpc.optim")
class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` for DistributedOptimizers, and for local optimizers beside them.

    Args:
        device: Where the loss is.
        *args: As for torch's.
        **kwargs: As for torch's.
    """

    def __init__(self, device: str = "cpu", *args: Any, **kwargs: Any) -> None:
        super().__init__(device, *args, **kwargs)

    def unscale_(self, optimizer: torch.optim.Optimizer, context_id: int | None = None) -> None:
        """Divide an optimizer's gradients by the scale, as before clipping.

        Args:
            optimizer: A DistributedOptimizer or a local one.
            context_id: The context that holds the gradients. By default this thread's, and
                outside any context they are in `.grad`.

        Raises:
            MpirpcError: There is no such context, or the gradients are elsewhere.
            RuntimeError: This or `step` has had that optimizer since the last `update`.
            ValueError: A gradient is in float16.
        """
        _unscale(self, optimizer, context_id)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Unscale if that is still to be done, and step on every owner, or after an overflow none.

        Args:
            optimizer: A DistributedOptimizer or a local one.
            *args: For its `step`: the id of the context that holds the gradients, if any.
            **kwargs: For its `step`.

        Returns:
            What a local optimizer's `step` returned, or else None.

        Raises:
            RuntimeError: That optimizer has stepped since the last `update`.
        """
        if not (self.is_enabled() and isinstance(optimizer, DistributedOptimizer)):
            return super().step(optimizer, *args, **kwargs)
        optimizer.step(*args, grad_scaler=self, **kwargs)  # as the base would, but with no warning
        _torch_private.note_step(self, optimizer)
        return None
