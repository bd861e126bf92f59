"""Refuses a step on `.grad` when the gradients are in a context.

A distributed backward pass leaves `.grad` alone, and torch's optimizers and clipping skip a
parameter that has none. So they would do nothing, and say nothing. The same holds once the context
has ended, which is why each rank remembers the leaves whose gradients ended unused.

A context's gradient is not always meant to be stepped. A GAN's generator is trained through the
discriminator, which may have a local loss of its own, and a program may copy `get_gradients` into
`.grad`. So a rank objects only if none of the parameters with such a gradient has a `.grad`.
"""

from __future__ import annotations

import enum
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpirpc.autograd import _torch_private
from mpirpc.autograd._guard import is_guarded
from mpirpc.autograd._stand_ins import remote_parameter_of
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import Context, RRef, Runtime, call_each, is_running, recording


class User(enum.Enum):
    """What is about to use `.grad`."""

    OPTIMIZER = enum.auto()  # it may leave parameters to a DistributedOptimizer that has them too
    CLIPPING = enum.auto()
    # It could be given the context. So it objects to any gradient in this thread's, even beside a
    # `.grad`.
    DISTRIBUTED_OPTIMIZER = enum.auto()


# For each optimizer, this rank's latest context at the time that its owners were last asked.
_asked: weakref.WeakKeyDictionary[Optimizer, int | None] = weakref.WeakKeyDictionary()


def owners_may_have_unstepped(optimizer: Optimizer) -> bool:
    """Whether this rank has used a context since the last time that this was asked."""
    context, latest = _live_context(), Runtime().contexts.latest_id
    if context is not None:
        _asked[optimizer] = None  # so that the first step after this context asks too
        return True
    if latest == _asked.get(optimizer):
        return False
    _asked[optimizer] = latest
    return True


def _live_context() -> Context | None:
    context = recording.context
    return None if context is None or context.ended else context


def would_miss(parameters: Iterable[torch.Tensor], user: User) -> bool:
    """Whether a use of the `.grad` of these local parameters would miss a context's gradients."""
    contexts, context = Runtime().contexts, _live_context()
    waiting = set() if context is None else set(map(id, [*context.gradients])) - context.stepped
    if not (waiting or contexts.unstepped):
        return False
    found = [each for each in parameters if contexts.ended_unstepped(each) or id(each) in waiting]
    if user is User.DISTRIBUTED_OPTIMIZER and not waiting.isdisjoint(map(id, found)):
        return True
    if any(each.grad is not None for each in found):
        if context is not None:
            context.stepped.update(map(id, found))
        return False
    return not all(map(is_guarded, found)) if user is User.OPTIMIZER else bool(found)


def _would_miss_on_owner(rrefs: list[RRef[torch.Tensor]], user: User) -> bool:
    return would_miss([rref.local_value() for rref in rrefs], user)


def _check(what: str, user: User, parameters: Sequence[torch.Tensor], asks_owners: bool) -> None:
    is_missed, owned = would_miss(parameters, user), defaultdict(list)
    for rref in map(remote_parameter_of, parameters) if asks_owners else ():
        if rref is not None:
            owned[rref.owner().id].append(rref)
    calls = [(owner, (rrefs, user)) for owner, rrefs in owned.items()]
    if any(call_each(_would_miss_on_owner, calls) if calls else ()) or is_missed:
        raise MpirpcError(
            f"{what} uses `.grad`, but the gradients of its parameters went to an autograd "
            "context. Give these parameters to a DistributedOptimizer, and pass the context's id "
            "to its clip_grad_norm_ and step. Or use loss.backward(), and no context. Freeze "
            "layers that are not meant to train."
        )


def _check_optimizer(optimizer: Optimizer) -> None:
    asks_owners = owners_may_have_unstepped(optimizer)
    if asks_owners or Runtime().contexts.unstepped:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        _check(f"{type(optimizer).__name__}.step", User.OPTIMIZER, parameters, asks_owners)


def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch's hook. `args` begins with the optimizer."""
    if hasattr(optimizer, "_mpirpc_is_part") or torch.compiler.is_compiling() or not is_running():
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _check_optimizer(optimizer)
        return None

    @functools.wraps(closure)
    def checked(*args: Any, **kwargs: Any) -> Any:  # the gradients are made only now
        loss = closure(*args, **kwargs)
        _check_optimizer(optimizer)
        return loss

    if len(args) > 1:
        return (optimizer, checked, *args[2:]), kwargs
    return args, {**kwargs, "closure": checked}


def _checking(clip: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(clip)
    def checked(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _live_context() is not None:
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else [*parameters]
            _check("torch's clipping", User.CLIPPING, parameters, asks_owners=True)
        return clip(parameters, *args, **kwargs)

    return checked


def install() -> None:
    register_optimizer_step_pre_hook(before_step)
    _torch_private.wrap_clipping(_checking)
