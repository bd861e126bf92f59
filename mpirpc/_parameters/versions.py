"""Versioned parameters, which several trainers share without waiting for each other.

With plain parameters, one trainer's step would overwrite the weights that another's graph has saved
for its backward pass. So an autograd context that first uses a versioned parameter *pins* the
present data of all of them. Its operations act on that data from then on, in the backward pass too.
A write first moves a parameter to a copy of its data, if another context has pinned it.

`update_lock` is held while something writes parameters, versioned or not, or copies them. Its
holder waits for no call and takes no other lock, so it cannot be part of a deadlock. It also
guards `_latest`, `_pins` and `_origins`.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.nn import Parameter, functional
from torch.utils.weak import WeakIdKeyDictionary

from mpirpc._state.in_use import Target
from mpirpc.autograd.internal import Context, current_context
from mpirpc.rpc.internal import update_lock as update_lock
from mpirpc.rpc.internal import updates_begun

# To find a leaf's autograd node, torch locks the leaf, and from 2.13 it may then take the GIL. A
# thread that holds the GIL and waits for the leaf, as in `Function.apply`, would deadlock with
# that. So only one thread at a time looks for such a node.
_node_lock = threading.RLock()

# Each version is a tensor with a count of in-place changes of its own, which autograd checks.
_latest = WeakIdKeyDictionary()
_pins: weakref.WeakKeyDictionary[Context, dict[torch.Tensor, torch.Tensor]]
_pins = weakref.WeakKeyDictionary()
# For the storage of any version, old or latest: the parameters that lay in it, each with its
# offset.
_origins: weakref.WeakKeyDictionary[torch.UntypedStorage, WeakIdKeyDictionary]
_origins = weakref.WeakKeyDictionary()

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
_LOOKUPS = (functional.embedding, functional.embedding_bag)  # with `max_norm` they write the table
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
                    _renew(args[0])
            return None
        if _finds_node(func, args):
            with _node_lock:
                return Parameter.__torch_function__(func, types, args, kwargs)
        if kwargs.get("max_norm") is not None and func in _LOOKUPS:
            ids, weight = args[:2]
            if type(weight) is VersionedParameter and weight in _latest:
                _renormalize(weight, ids, kwargs["max_norm"], kwargs.get("norm_type", 2.0))
                kwargs = {**kwargs, "max_norm": None}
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
    """Return the versioned parameters that an operation writes."""
    name, written = getattr(func, "__name__", ""), kwargs.get("out")
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if is_in_place or kwargs.get("inplace"):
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
    """Return the version for this thread. None for a deep copy, which has the class only."""
    context = current_context()
    if context is not None and (version := _pins.get(context, {}).get(parameter)) is not None:
        return version
    with update_lock:
        if context is None or context.ended or parameter not in _latest:
            return _latest.get(parameter)
        pins = _pins[context] = {**dict(_latest.items()), **_pins.get(context, {})}
        return pins[parameter]


def _renormalize(weight: torch.Tensor, ids: torch.Tensor, max_norm: float, norm: float) -> None:
    """Do the write of a lookup with `max_norm`, to the latest version and to this context's own.

    torch would write only the version that the lookup is given, which other contexts may share.
    """
    ids = ids.values() if ids.is_nested else ids
    with update_lock:
        own, context = _version_of(weight), current_context()
        assert own is not None
        is_latest = own.data_ptr() == _latest[weight].data_ptr()
        with writing([weight]):
            torch.embedding_renorm_(weight.detach(), ids, max_norm, norm)
        if context is not None and context in _pins:
            if not is_latest:
                own = torch.embedding_renorm_(own.clone(), ids, max_norm, norm)
            _pins[context][weight] = _latest[weight] if is_latest else own


def _renew(parameter: torch.Tensor) -> None:
    """Make a parameter's present data its latest version."""
    _latest[parameter] = data = parameter.data
    storage = data.untyped_storage()
    if storage not in _origins:
        _origins[storage] = WeakIdKeyDictionary()
    _origins[storage][parameter] = data.storage_offset()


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
                _renew(parameter)
                parameter.__class__ = VersionedParameter


@contextlib.contextmanager
def writing(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """The block may write these parameters in place. This thread's context then sees the result."""
    with update_lock:
        updates_begun[0] += 1
        latest = [(p, _latest.get(p)) for p in parameters if type(p) is VersionedParameter]
        versioned = [parameter for parameter, version in latest if version is not None]
        outer, _thread.is_writing = _thread.is_writing, True
        try:
            if versioned:
                _unpin(versioned)
            yield
        finally:
            for parameter, version in latest:
                if version is not None:
                    if version.data_ptr() == parameter.data_ptr():
                        increment_version(version)  # graphs that saved it must now fail
                    _renew(parameter)
            _thread.is_writing = outer


@contextlib.contextmanager
def writing_through(targets: Sequence[Target]) -> Iterator[list[Target]]:
    """`writing`, for a load that writes through views. Yield the targets that are not versioned.

    A state dict's tensor is a view of some version, which another context may have pinned. So each
    such view is pointed at the parameter's latest data, after that has been unpinned.
    """
    with update_lock:
        found = [(target, _origin_of(target.into)) for target in targets]
        versioned = [(target, origin) for target, origin in found if origin is not None]
        with writing([parameter for _, (parameter, _) in versioned]):
            for (_, value, _, into), (parameter, offset) in versioned:
                data = parameter.data
                into.data = data.as_strided(
                    into.shape, into.stride(), data.storage_offset() + offset
                )
                if type(given := getattr(value, "tensor", value)) is torch.Tensor:  # or a Region's
                    given.data = into
            yield [target for target, origin in found if origin is None]


def _origin_of(view: torch.Tensor) -> tuple[torch.Tensor, int] | None:
    """Return the versioned parameter that a view shows a part of, and the view's offset in it."""
    if _origins:
        for parameter, start in _origins.get(view.untyped_storage(), {}).items():
            if 0 <= (offset := view.storage_offset() - start) < parameter.numel():
                return parameter, offset
    return None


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
