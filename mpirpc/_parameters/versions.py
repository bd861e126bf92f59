"""Versioned parameters, which several trainers share without waiting for each other.

An autograd context that uses one pins the present data of all, and its operations act on that data
from then on, in the backward pass too. A write moves a parameter to a copy if another context has
pinned it.

`update_lock` is held while something writes parameters, versioned or not, or copies them. Its
holder waits for no call and takes no other lock, so it cannot be part of a deadlock.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from mpirpc.autograd.internal import Context, current_context

update_lock = threading.RLock()  # also guards the two tables

# To find a leaf's node, torch locks the leaf, and from 2.13 may then take the GIL. A thread that
# looks for it with the GIL, as `apply` does, would deadlock with one that does without.
_node_lock = threading.RLock()

# Each version is a tensor with a count of in-place changes of its own, which autograd checks.
_latest = WeakIdKeyDictionary()
_pins: weakref.WeakKeyDictionary[Context, dict[torch.Tensor, torch.Tensor]]
_pins = weakref.WeakKeyDictionary()

# These concern the parameter's place in autograd, and not its data.
_ON_THE_LEAF = frozenset(
    [
        "__deepcopy__",
        "__delete__",
        "__repr__",
        "__set__",
        "backward",
        "grad",
        "register_hook",
        "register_post_accumulate_grad_hook",
        "requires_grad_",
        "retain_grad",
    ]
)
_IN_PLACE_OPERATORS = frozenset(
    ["__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"]
)
_VIEW_ATTRIBUTES = frozenset(("data", "T", "mT", "H", "mH", "real", "imag"))


class _Thread(threading.local):
    is_writing = False


_thread = _Thread()


class _Pinned(torch.autograd.Function):
    """A version's data, whose gradient goes to the parameter."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, version: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return version[0].detach()  # it comes in a list so that the output is no view

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


class VersionedParameter(Parameter):
    """Hands each operation the version of the data that the thread's context has pinned."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _thread.is_writing:
            return Parameter.__torch_function__(func, types, args, kwargs)
        if func == _SET_DATA:
            with writing([]):
                func(*args)
                if args[0] in _latest:
                    _latest[args[0]] = args[0].data
            return None
        if _finds_node(func, args):
            with _node_lock:
                return Parameter.__torch_function__(func, types, args, kwargs)
        if _uses_data(func):
            if targets := _targets(func, args, kwargs):  # a write to an old version would be lost
                with writing(targets):
                    return func(*args, **kwargs)
            replaced: dict[int, torch.Tensor] = {}
            new_args = _with_versions(args, replaced)
            new_kwargs = {key: _with_versions(value, replaced) for key, value in kwargs.items()}
            if replaced:
                result = func(*new_args, **new_kwargs)
                return replaced.get(id(result), result)  # as `to` and `contiguous` return `self`
        return Parameter.__torch_function__(func, types, args, kwargs)


_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


def _finds_node(func: Any, args: Sequence[Any]) -> bool:
    """Whether this is how torch finds a leaf's node."""
    return getattr(func, "__name__", "") in ("view_as", "expand_as") and args[0] is args[-1]


def _uses_data(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") in _VIEW_ATTRIBUTES
    return name not in _ON_THE_LEAF


def _targets(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The versioned parameters that an operation writes."""
    name, written = getattr(func, "__name__", ""), kwargs.get("out")
    if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        written = args[0] if args else kwargs.get("tensor")  # as torch.nn.init passes it
    candidates = written if type(written) in (tuple, list) else [written]
    return [each for each in candidates or () if type(each) is VersionedParameter]


def _with_versions(value: Any, replaced: dict[int, torch.Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_with_versions(item, replaced) for item in value])
    if type(value) is not VersionedParameter or (version := _version_of(value)) is None:
        return value
    if torch.is_grad_enabled():
        with _node_lock:
            version = _Pinned.apply(value, [version])
    replaced[id(version)] = value
    return version


def _version_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """None for a copy of a versioned parameter, which has the class but no versions."""
    context = current_context()
    if context is not None and (version := _pins.get(context, {}).get(parameter)) is not None:
        return version
    with update_lock:
        if context is None or context.ended or parameter not in _latest:
            return _latest.get(parameter)
        pins = _pins[context] = {**dict(_latest.items()), **_pins.get(context, {})}
        return pins[parameter]


def check_versionable(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        if type(parameter) not in (Parameter, VersionedParameter):
            raise TypeError(
                "concurrent=True needs each parameter to be a torch.nn.Parameter, and one is a "
                f"{type(parameter).__qualname__}"
            )


def keep_versions(parameters: Iterable[torch.Tensor]) -> None:
    """Make these parameters versioned, for as long as they live."""
    with update_lock:
        for parameter in parameters:
            if parameter not in _latest:
                _latest[parameter] = parameter.data
                parameter.__class__ = VersionedParameter


@contextlib.contextmanager
def writing(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """The block may write these parameters in place. This thread's context then sees the result."""
    with update_lock:
        versioned = [p for p in parameters if type(p) is VersionedParameter and p in _latest]
        outer, _thread.is_writing = _thread.is_writing, True
        try:
            if versioned:
                _unpin(versioned)
            yield
        finally:
            for parameter in versioned:
                if _latest[parameter].data_ptr() == parameter.data_ptr():
                    increment_version(_latest[parameter])  # graphs that saved it must now fail
                _latest[parameter] = parameter.data
            _thread.is_writing = outer


def _unpin(parameters: Sequence[torch.Tensor]) -> None:
    """Drop this context's pins, and move to a copy what other contexts have pinned."""
    for context in [context for context in _pins if context.ended]:
        del _pins[context]
    own = current_context()
    others = [pins for context, pins in _pins.items() if context is not own]
    for parameter in parameters:
        if own is not None:
            _pins.get(own, {}).pop(parameter, None)
        pinned = (pins[parameter] for pins in others if parameter in pins)
        if any(version.data_ptr() == parameter.data_ptr() for version in pinned):
            parameter.data = parameter.data.clone()
