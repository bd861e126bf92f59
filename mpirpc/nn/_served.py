"""What a RemoteModule's calls run on its owner.

A result leaves after its handler has returned, when the next load or step may have begun. So what
it holds of the module's own memory is copied first.
"""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch.nn.utils.rnn import PackedSequence

from mpirpc import RRef
from mpirpc._parameters import pauses
from mpirpc._parameters.updates import ModuleLock, updating
from mpirpc._parameters.versions import update_lock
from mpirpc._state.modules import tensors_in
from mpirpc._state.remote import is_stand_in
from mpirpc.nn._arguments import Watch
from mpirpc.nn._proxy import LoadResult, State, loads_put_off, states_fetched
from mpirpc.nn._torch_private import base_of, convert
from mpirpc.rpc.internal import nesting_depth

# Grad mode, inference mode, and each kind of device under autocast with its dtype.
Modes = tuple[bool, bool, list[tuple[str, torch.dtype]]]

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")  # a module on one may hold RemoteModules on another


def current_modes(device: str) -> Modes | None:
    """Return this thread's modes, or None if they are those that a handler starts with."""
    kinds: Sequence[str] = _AUTOCAST_DEVICES
    if (own := device.partition(":")[0]) not in kinds and torch.amp.is_autocast_available(own):
        kinds = (*kinds, own)
    casts = [(k, torch.get_autocast_dtype(k)) for k in kinds if torch.is_autocast_enabled(k)]
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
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


_building = threading.Lock()  # held while the default generator has a caller's state


def build(
    module_cls: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    device: str,
    random_state: torch.Tensor | None,
) -> tuple[RRef[torch.nn.Module], torch.Tensor | None]:
    """Build a module with the caller's random state, if given. Also return the new state."""
    with contextlib.ExitStack() as stack:
        if random_state is not None:
            _borrow_generators(random_state, torch.device(device), stack)
        module = module_cls(*args, **kwargs)
        random_state = random_state if random_state is None else torch.get_rng_state()
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"and {module_cls!r} gave {type(module)}"
        )
    return RRef(module.to(device)), random_state


def _borrow_generators(
    state: torch.Tensor, device: torch.device, stack: contextlib.ExitStack
) -> None:
    if nesting_depth() == 1:  # a build inside a build would wait for itself
        stack.enter_context(_building)
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    torch.set_rng_state(state)
    kind = torch.get_device_module(device) if device.type not in ("cpu", "meta") else None
    if kind is not None and hasattr(kind, "default_generators"):
        stack.callback(kind.set_rng_state, kind.get_rng_state(device), device)
        seed = xxhash.xxh3_64_intdigest(state.numpy().data)
        kind.default_generators[device.index or kind.current_device()].manual_seed(seed)


def adopt(module: torch.nn.Module, device: str) -> tuple[RRef[torch.nn.Module], list[int]]:
    """Keep a module that has been sent. Also return the ids of its parameters."""
    module = module.to(device)
    return RRef(module), [*map(id, tensors_in(module))]


def forward(
    rref: RRef[torch.nn.Module],
    path: str,
    device: str,
    modes: Modes | None,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    can_send_back: bool | None,
) -> object:
    """Call a module, or the layer at `path` in it.

    `can_send_back` says whether changes to the arguments can reach the caller. With None they are
    not looked for.
    """
    module = rref.local_value().get_submodule(path) if path else rref.local_value()
    if kwargs or device != "cpu" or not all(map(_is_on_cpu, args)):  # saves a walk over them
        args, kwargs = _moved((args, kwargs), device)
    watch = None if can_send_back is None else Watch(args, kwargs)
    with ModuleLock(module):
        if modes is None:
            result = _apart_from(module, module(*args, **kwargs))
        else:
            with contextlib.ExitStack() as stack:
                _enter(modes, stack)
                result = _apart_from(module, module(*args, **kwargs))
    if watch is None:
        return result
    return watch.reply(result, type(module).__name__, bool(can_send_back))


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


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply a function to the tensors in tuples, lists and dicts, and rebuild those that change."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (dict, OrderedDict):
        items = _mapped(function, old := list(value.values()))
        return value if items is old else type(value)(zip(value, items, strict=True))
    if isinstance(value, PackedSequence):  # its batch sizes stay on the CPU
        data, sizes, *indices = value
        return PackedSequence(function(data), sizes, *_mapped(function, indices))
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_mapped(function, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return value


def _is_on_cpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def _moved(value: Any, device: str) -> Any:
    return _mapped(lambda t: t if t.is_cpu and device == "cpu" else t.to(device), value)


def _apart_from(module: torch.nn.Module, value: Any) -> Any:
    """Return the value, with a copy of each tensor that shares the module's own memory."""
    own: set[int] | None = None
    copies: dict[Hashable, torch.Tensor] = {}  # so that tied weights stay tied

    def apart(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal own
        if (
            base_of(tensor).grad_fn is not None
            or is_stand_in(tensor)
            or not (memory := _memory_of(tensor))
        ):
            return tensor  # as in training, where this saves a walk over the module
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

    return _mapped(apart, value)


def _memory_of(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that may share memory, or 0 if there is none."""
    if torch.nn.parameter.is_lazy(tensor):
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # it is sparse, or wraps other tensors
        return -1
