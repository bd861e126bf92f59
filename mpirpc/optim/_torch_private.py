"""The private parts of torch's optimizers and GradScaler. Tests fail when torch changes one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

# Multiplies the gradients by its argument, and says whether any of them is not finite.
Unscale = Callable[[float], bool]
_NOWHERE = -1  # no context has this id
_STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__


def step(optimizer: Any, idle_hook: object) -> None:
    """Take a step, without torch's wrapper around it if that has nothing to do.

    The wrapper runs the step hooks and marks the step for the profiler, and the mark takes as long
    as a small step does. `idle_hook` is a global pre-hook that does nothing for this optimizer.
    """
    method = optimizer.step
    if (
        getattr(method, "__code__", None) is _STEP_WRAPPER
        and "step" not in vars(optimizer)
        and [*_global_optimizer_pre_hooks.values()] == [idle_hook]
        and not (_global_optimizer_post_hooks or torch.autograd.profiler._is_profiler_enabled)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    ):
        method.__wrapped__(optimizer)
    else:
        method()


def _record(scaler: GradScaler, optimizer: object, action: str) -> dict[str, Any]:
    """Return the scaler's record of what it has done for an optimizer."""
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
