"""Makes the step of a plain optimizer over stand-ins one batch, and one turn on each owner.

Any optimizer gives the right weights without this file, at a round trip for each operation. torch's
step hooks would not do for starting a batch, since no hook runs if the step raises. So an
optimizer's class has its `step` wrapped when the optimizer is given a stand-in. `zero_grad` is
wrapped too. Signals are held during such a step, so a handler that saves the model, or the code
that catches a Ctrl-C, finds a whole step.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpirpc._parameters import pauses
from mpirpc._process.interrupts import indivisible
from mpirpc._stand_ins import batches, copies, gradients
from mpirpc._stand_ins.operations import StandIn
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import stand_ins

_COUPLE_ROWS = (torch.optim.Adafactor, torch.optim.Muon)

_with_stand_ins: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def note_copy(tensor: torch.Tensor, module: torch.nn.Module, rref: Any, identity: int) -> None:
    """Remember where a parameter has gone. An optimizer may have it, or a weight tied to it."""
    if isinstance(tensor, torch.nn.Parameter):
        _check_steps()
        copies.note(tensor, module, rref, identity)


@functools.cache
def _check_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_left_behind)


def _refuse_left_behind(optimizer: Optimizer, *_: Any) -> None:
    """Raise if the optimizer has the original of a parameter, and the copy gets the gradients."""
    sent = [(it, copy) for it in parameters_of(optimizer) for copy in copies.of(it)]
    found = [stand_ins.get(copy.parameter_id) for it, copy in sent if it.grad is None]
    if not found:
        return
    stepped = {id(it) for other in _with_stand_ins for it in parameters_of(other)}
    for copy in found:
        if copy is not None and id(copy) not in stepped and copy.grad is not None:
            raise MpirpcError(
                f"this optimizer has a weight of shape {list(copy.shape)} that "
                "RemoteModule.from_module has since sent to a worker. The worker's copy gets the "
                "gradients, so it would never be trained. Make the optimizer after from_module."
            )


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def watch() -> None:
    """Call this before the first stand-in exists."""
    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_notice(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        if any(isinstance(each, StandIn) for each in parameters_of(self)):
            try:
                _check(self)
            except ValueError:
                self.param_groups.pop()
                raise
            if self not in _with_stand_ins:
                _with_stand_ins.add(self)
                self.register_load_state_dict_post_hook(_move_state_to_owners)
            if not hasattr(type(self).step, "is_batched"):
                type(self).step = _as_one_turn(type(self).step)  # type: ignore[method-assign]

    Optimizer.add_param_group = add_and_notice  # type: ignore[method-assign]
    for cls in (Optimizer, torch.nn.Module):
        cls.zero_grad = _batched(cls.zero_grad)  # type: ignore[method-assign]


def _check(optimizer: Optimizer) -> None:
    parameters = parameters_of(optimizer)
    remote = [each for each in parameters if isinstance(each, StandIn)]
    chunks = (getattr(each, "_table_chunk", None) for each in remote)
    if isinstance(optimizer, _COUPLE_ROWS) and any(it and len(it.places) > 1 for it in chunks):
        raise ValueError(
            f"{type(optimizer).__name__} updates each row from the whole matrix, and no worker has "
            "the whole of a RemoteEmbedding. Give the table to another optimizer."
        )
    trained = {getattr(each, "_parameter_id", None) for each in remote}
    copies.refuse_broken_ties(trained, set(map(id, parameters)))


def _batched(zero_grad: Callable[..., None]) -> Any:
    @functools.wraps(zero_grad)
    def batched(self: Any, set_to_none: bool = True) -> None:
        gradients.forget()
        try:
            with batches.batched():
                gradients.clearing.is_on = bool(set_to_none)
                zero_grad(self, set_to_none)
                gradients.clearing.is_on = False
        finally:
            gradients.clearing.is_on = False
            gradients.forget()

    return batched


def _as_one_turn(step: Callable[..., Any]) -> Any:
    @functools.wraps(step)
    def batched(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self not in _with_stand_ins or batches.is_batched():
            return step(self, *args, **kwargs)
        return whole_step(self, *args, **kwargs)

    @indivisible
    def whole_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        local, shown, remote = [], [], defaultdict(list)
        for each in parameters_of(self):
            if isinstance(each, StandIn):
                shown.append(each)
                remote[each.handle.owner].append(each.handle.made())
            else:
                local.append(each)
        pause: list[pauses.StepPause] = []  # at most one

        def keep_readers_out() -> None:
            if not pause:
                rrefs = [rref for own in remote.values() for rref in own]
                pause.append(stack.enter_context(pauses.at_one_step(local, rrefs, is_load=True)))

        try:
            gradients.forget()
            gradients.ask_only_of(shown)
            with contextlib.ExitStack() as stack:
                # One message to one owner is a whole step by itself, and needs no pause.
                if len(remote) + bool(local) > 1:
                    keep_readers_out()
                with batches.batched(remote) as scope:
                    scope.before_turns = keep_readers_out
                    return step(self, *args, **kwargs)
        finally:
            gradients.ask_only_of(())
            gradients.forget()

    batched.is_batched = True  # type: ignore[attr-defined]
    return batched


def _move_state_to_owners(optimizer: Optimizer) -> None:
    """After `load_state_dict`. State that stayed here would travel at every step."""
    with batches.batched(), torch.no_grad():
        for parameter in parameters_of(optimizer):
            entry = optimizer.state.get(parameter, {}) if isinstance(parameter, StandIn) else {}
            for name, value in entry.items():
                is_local = type(value) is torch.Tensor and value.layout is torch.strided
                if is_local and value.dim() and value.shape == parameter.shape:
                    entry[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
