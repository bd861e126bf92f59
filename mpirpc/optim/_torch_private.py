"""The private parts of torch's GradScaler: its record of what it has done for each optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState

# Multiplies the gradients by its argument, and says whether any of them is not finite.
Unscale = Callable[[float], bool]
_NOWHERE = -1  # no context has this id


def _record(scaler: GradScaler, optimizer: object, action: str) -> dict[str, Any]:
    scaler._check_scale_growth_tracker(action)
    record = scaler._per_optimizer_states[id(optimizer)]
    if record["stage"] is OptState.STEPPED:
        raise RuntimeError(f"{action}() is being called after step(), with no update() between.")
    return record


def unscale_once(
    scaler: GradScaler, optimizer: object, unscale: Unscale, context_id: int | None = None
) -> None:
    record = _record(scaler, optimizer, "unscale_")
    if record["stage"] is OptState.UNSCALED:
        raise RuntimeError(
            "unscale_() has already been called on this optimizer since the last update()."
        )
    factor = torch.tensor(1 / scaler.get_scale(), dtype=torch.float32, device="cpu")  # as torch's
    found = torch.tensor(float(unscale(factor.item())), dtype=torch.float32, device="cpu")
    record.update(found_inf_per_device={found.device: found}, stage=OptState.UNSCALED)
    record["mpirpc_context"] = context_id


def has_overflowed(
    scaler: GradScaler, optimizer: object, unscale: Unscale, context_id: int | None = None
) -> bool:
    """Return whether a gradient is not finite. Unscale first, if that is still to be done."""
    record = _record(scaler, optimizer, "step")
    if record["stage"] is OptState.READY:
        unscale_once(scaler, optimizer, unscale, context_id)
    elif record.get("mpirpc_context", _NOWHERE) != context_id:
        raise RuntimeError(
            "unscale_() was applied to other gradients than this step would use. Give both the "
            "same context id, or call both outside any context."
        )
    return any(record["found_inf_per_device"].values())


def note_step(scaler: GradScaler, optimizer: object) -> None:
    scaler._per_optimizer_states[id(optimizer)]["stage"] = OptState.STEPPED
