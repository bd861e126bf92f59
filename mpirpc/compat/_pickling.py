"""Programs' own picklers. As in torch, one is used for a rank's calls, and not for results."""

from __future__ import annotations

import contextlib
import copyreg
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mpirpc import Pickler, RRef
from mpirpc.compat import _script, _session, _torch_private
from mpirpc.rpc.internal import Method, Runtime, is_running

_standard = _torch_private.standard_pickler
_register = _torch_private.register_reducer


class CompatPickler(Pickler):
    """Ours for TorchScript, and the reducers that a program has given torch's standard pickler."""

    def __init__(self) -> None:
        theirs = {
            cls: reduce
            for cls, reduce in _torch_private.reducers_of(_standard).items()
            if getattr(reduce, "__self__", None) is not _standard
            and copyreg.dispatch_table.get(cls) is not reduce
        }
        self.dispatch_table = {torch.jit.ScriptFunction: _script.reduce_function, **theirs}


def refresh() -> None:
    if is_running() and not _session.is_native():
        is_standard = _torch_private.active_pickler() is _standard
        Runtime().use_pickling(CompatPickler().dispatch_table, None if is_standard else _wrap)


@contextlib.contextmanager
def use(pickler: Any) -> Iterator[None]:
    outer = _torch_private.active_pickler()
    try:
        _torch_private.set_active_pickler(pickler)
        refresh()
        yield
    finally:
        _torch_private.set_active_pickler(outer)
        refresh()


def register_reducer(pickler: Any, cls: type, reducer: Callable[[Any], Any]) -> None:
    _register(pickler, cls, reducer)
    refresh()


class _Reduced:
    def __init__(self, reduce: Callable[[], Any]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> Any:
        return self._reduce()


def _wrap(value: Any) -> Any:
    if type(value) is not tuple or len(value) != 3:
        return value
    function, args, kwargs = value
    if not (_is_users_target(function) and isinstance(kwargs, dict | None)):
        return value
    pickler = _torch_private.active_pickler()
    call = _torch_private.PythonUDF(function, args, {} if kwargs is None else kwargs)
    reader = None if _torch_private.reads_as_standard(pickler) else type(pickler)
    # Serialized while the message is being pickled, which is when RRefs can be.
    return _Reduced(lambda: (_read_call, (reader, kwargs is None, *pickler.serialize(call))))


def _is_users_target(function: Any) -> bool:
    if isinstance(function, Method):
        return True
    module = str(getattr(function, "__module__", ""))
    return callable(function) and not module.startswith(("mpirpc.autograd", "mpirpc.checkpoint"))


def _read_call(reader: type | None, no_kwargs: bool, data: bytes, tensors: list[Any]) -> Any:
    pickler: Any = _standard
    if reader is not None:
        active = _torch_private.active_pickler()
        pickler = active if isinstance(active, reader) else reader()
    call = pickler.deserialize(data, tensors)
    if isinstance(call, AttributeError):  # how torch's reports a function that is not there
        raise call
    return call.func, call.args, None if no_kwargs else call.kwargs


# What torch's picklers call on an RRef.


def serialize_rref(rref: RRef[Any]) -> Any:
    rref._live_host("fork an UserRRef")
    return _Reduced(rref.__reduce__)


def deserialize_rref(rref: RRef[Any]) -> RRef[Any]:
    return rref
