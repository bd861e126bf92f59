"""What a RemoteModule's calls run on its owner.

A result leaves after its handler has returned, when the next load or step may have begun. So what
it holds of the module's own memory is copied first.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mpirpc import RRef
from mpirpc._parameters import pauses
from mpirpc._parameters.updates import ModuleLock, updating
from mpirpc._parameters.versions import update_lock
from mpirpc._state.modules import tensors_in
from mpirpc._state.remote import is_stand_in
from mpirpc.nn._arguments import Watch, mapped
from mpirpc.nn._attributes import AttributeWatch
from mpirpc.nn._hooks import Hooked, observe
from mpirpc.nn._proxy import LoadResult, State, loads_put_off, states_fetched
from mpirpc.nn._random import drawing_from
from mpirpc.nn._torch_private import base_of, convert
from mpirpc.rpc.internal import is_any_autocast_enabled

# Grad mode, inference mode, and each kind of device under autocast with its dtype.
Modes = tuple[bool, bool, list[tuple[str, torch.dtype]]]

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")  # a module on one may hold RemoteModules on another


def current_modes(device: str) -> Modes | None:
    """Return this thread's modes, or None if they are those that a handler starts with."""
    grad, inference, casts = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), []
    kinds: Sequence[str] = _AUTOCAST_DEVICES if is_any_autocast_enabled() else ()
    own = device.partition(":")[0]
    if own not in _AUTOCAST_DEVICES and torch.amp.is_autocast_available(own):
        kinds = (*kinds, own)
    for kind in filter(torch.is_autocast_enabled, kinds):
        casts.append((kind, torch.get_autocast_dtype(kind)))
    if grad and not (inference or casts):
        return None
    return grad, inference, casts


def _enter(modes: Modes, stack: contextlib.ExitStack) -> None:
    grad, inference, casts = modes
    if inference:
        stack.enter_context(torch.inference_mode())
    stack.enter_context(torch.enable_grad() if grad else torch.no_grad())
    for kind, dtype in casts:
        # Threads share autocast's cache, so it could hold another forward's cast of older weights.
        stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))


def build(
    module_cls: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    device: str,
    random_state: torch.Tensor | None,
) -> tuple[RRef[torch.nn.Module], torch.Tensor | None]:
    """Build a module with the caller's random state, if given. Also return the new state."""
    with drawing_from(random_state, device) as after:
        module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"and {module_cls!r} gave {type(module)}"
        )
    return RRef(module.to(device)), after.state


def adopt(module: torch.nn.Module, device: str) -> tuple[RRef[torch.nn.Module], list[int]]:
    """Keep a module that has been sent. Also return the ids of its parameters."""
    module = module.to(device)
    return RRef(module), [*map(id, tensors_in(module))]


def duplicate(rref: RRef[torch.nn.Module]) -> RRef[torch.nn.Module]:
    with ModuleLock(module := rref.local_value()):
        return RRef(copy.deepcopy(module))


class WithNewAttributes(NamedTuple):
    """The reply to a forward that has set an attribute of some layer."""

    reply: object


def forward(
    rref: RRef[torch.nn.Module],
    device: str,
    modes: Modes | None,
    can_send_back: bool | None,
    is_shown: bool,
    hooked: Hooked | None,
    around: Callable[..., object] | None,
    kwargs: dict[str, object] | None,
    *args: object,
) -> object:
    """Call a module. What a call does not use is None, so that most calls need no pickler.

    `can_send_back` says whether changes to the arguments can reach the caller. With None they are
    not looked for. If the caller `is_shown` the layers, it is told of changes to their attributes.
    If `around` is given, it is called with the module and the arguments instead.
    """
    module, kwargs = rref.local_value(), kwargs or {}
    run: Any = functools.partial(observe, hooked, module) if hooked else module
    if around is not None:
        run = functools.partial(around, run)
    if kwargs or device != "cpu" or not all(map(_is_on_cpu, args)):  # saves a walk over them
        args, kwargs = _moved((args, kwargs), device)
    watch = None if can_send_back is None else Watch(args, kwargs)
    attributes = (
        AttributeWatch(module) if is_shown and isinstance(module, torch.nn.Module) else None
    )
    with ModuleLock(module):
        if modes is None:
            result = _apart_from(module, run(*args, **kwargs))
        else:
            with contextlib.ExitStack() as stack:
                _enter(modes, stack)
                result = _apart_from(module, run(*args, **kwargs))
    if watch is not None:
        result = watch.reply(result, type(module).__name__, bool(can_send_back))
    return WithNewAttributes(result) if attributes and attributes.has_changed() else result


def convert_dtypes(rref: RRef[torch.nn.Module], dtypes: dict[torch.dtype, torch.dtype]) -> None:
    module = rref.local_value()
    with ModuleLock(module, is_load=True):
        convert(module, lambda tensor: tensor.to(dtypes.get(tensor.dtype, tensor.dtype)))


def parameter_rrefs(rref: RRef[torch.nn.Module], recurse: bool) -> list[RRef[torch.nn.Parameter]]:
    return [RRef(each) for each in rref.local_value().parameters(recurse) if not is_stand_in(each)]


def train(rref: RRef[torch.nn.Module], mode: bool) -> None:
    rref.local_value().train(mode)


def state_of(rref: RRef[torch.nn.Module], operation: str) -> State:
    module = rref.local_value()
    with pauses.continuing(operation), states_fetched(module), ModuleLock(module), update_lock:
        state = module.state_dict()
        return _apart_from(module, dict(state)), dict(getattr(state, "_metadata", {}))


def load(
    rref: RRef[torch.nn.Module], values: dict[str, Any], metadata: Any, assign_on: str | None
) -> LoadResult:
    module = rref.local_value()
    state: Any = OrderedDict(_moved(values, assign_on) if assign_on else values)
    state._metadata = metadata
    with ModuleLock(module, is_load=True):
        result = LoadResult([], [], [])
        with loads_put_off() as loads, updating(tensors_in(module)):
            try:
                keys = module.load_state_dict(state, strict=False, assign=bool(assign_on))
                result = LoadResult(keys.missing_keys, keys.unexpected_keys, [])
            except RuntimeError as error:
                result.errors.append(str(error))
        for load_remote in loads:  # these add to the same lists of keys
            result.errors.extend(load_remote())
    return result


def _is_on_cpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def _moved(value: Any, device: str) -> Any:
    return mapped(lambda t: t if t.is_cpu and device == "cpu" else t.to(device), value)


def _apart_from(module: torch.nn.Module, value: Any) -> Any:
    """Return the value, with a copy of each tensor that shares the module's own memory."""
    if type(value) is torch.Tensor and base_of(value).grad_fn is not None:
        return value  # as in training
    own: set[int] | None = None
    copies: dict[Hashable, torch.Tensor] = {}  # so that tied weights stay tied

    def apart(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal own
        if (
            base_of(tensor).grad_fn is not None
            or is_stand_in(tensor)
            or not (memory := _memory_of(tensor))
        ):
            return tensor  # which saves a walk over the module
        if own is None:
            own = set(map(_memory_of, tensors_in(module)))
        if memory not in own:
            return tensor
        if isinstance(tensor, torch.nn.Parameter):
            if tensor.requires_grad and torch.is_grad_enabled():
                return tensor.clone()  # a Parameter would arrive as a new leaf
            return torch.nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
        if tensor.requires_grad or tensor.layout is not torch.strided:
            return tensor.clone()
        view = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj())
        if view not in copies:
            copies[view] = tensor.clone()
        return copies[view]

    return mapped(apart, value)


def _memory_of(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that may share memory, or 0 if there is none."""
    if torch.nn.parameter.is_lazy(tensor):
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # it is sparse, or wraps other tensors
        return -1
