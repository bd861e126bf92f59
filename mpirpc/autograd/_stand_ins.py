"""Stand-ins: tensors that take the place of a parameter on another worker.

A stand-in is a leaf, so a loss that uses one directly, as a weight penalty does, gives it a
gradient on this rank. The rest of that parameter's gradient is in the context on its owner, where
optimizers look. So each rank sends its stand-ins' gradients there as its part of a pass ends.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from mpirpc.autograd._guard import grad_lock
from mpirpc.autograd._leaves import accumulate
from mpirpc.rpc.internal import Context, RRef, Runtime, recording, wait_for_all


def remote_parameter_of(value: Any) -> RRef[torch.Tensor] | None:
    """Return an RRef to the parameter that a stand-in stands for, or None for any other value."""
    return value.__remote_parameter__() if hasattr(type(value), "__remote_parameter__") else None


def hand_over(runtime: Runtime, context: Context, stand_ins: Iterable[torch.Tensor]) -> None:
    """Move these stand-ins' gradients to their owners. The thread must be in the context."""
    owned = defaultdict(list)
    for stand_in in stand_ins:
        with grad_lock:
            gradient = context.gradients.pop(stand_in, None)
        if gradient is not None and (rref := remote_parameter_of(stand_in)) is not None:
            if type(gradient) is not torch.Tensor:  # it is remote too
                plain = torch.empty(gradient.shape, dtype=gradient.dtype, device="cpu")
                gradient = plain.copy_(gradient)
            owned[rref.owner().id].append((rref, gradient))
    wait_for_all([runtime.start_service(owner, _add, pairs) for owner, pairs in owned.items()])


def _add(pairs: list[tuple[RRef[torch.Tensor], torch.Tensor]]) -> None:
    assert recording.context is not None
    held = recording.context.gradients
    for rref, gradient in pairs:
        leaf = rref.local_value()
        with grad_lock:
            held[leaf] = accumulate(leaf, held.get(leaf), gradient.to(leaf.device), False)
