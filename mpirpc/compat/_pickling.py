"""Makes mpirpc honour the picklers of a program that was written for torch's RPC.

A program can register reducers with torch's standard pickler. Those become rules for our own
pickler. Or it can swap in a whole pickler with `_use_rpc_pickler`. Each call is then serialized by
that pickler, and the bytes travel inside our own pickle. As in torch, such a pickler is used for
the rank's calls, and not for results.
"""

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
    """Our rule for scripted functions, plus the reducers registered with torch's standard pickler.

    torch's own reducers in that pickler's table are left out, and so are those of `copyreg`.
    """

    def __init__(self) -> None:
        theirs = {
            cls: reduce
            for cls, reduce in _torch_private.reducers_of(_standard).items()
            if getattr(reduce, "__self__", None) is not _standard
            and copyreg.dispatch_table.get(cls) is not reduce
        }
        self.dispatch_table = {torch.jit.ScriptFunction: _script.reduce_function, **theirs}


def refresh() -> None:
    """Give the running RPC the program's current reducers and pickler."""
    if is_running() and not _session.is_native():
        is_standard = _torch_private.active_pickler() is _standard
        Runtime().use_pickling(CompatPickler().dispatch_table, None if is_standard else _wrap)


@contextlib.contextmanager
def use(pickler: Any) -> Iterator[None]:
    """Replaces torch's `_use_rpc_pickler`."""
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
    """An object that pickles as whatever `reduce()` returns at that moment."""

    def __init__(self, reduce: Callable[[], Any]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> Any:
        return self._reduce()


def _wrap(value: Any) -> Any:
    """Return what to pickle in place of a value. Only a call of the user's is changed."""
    if type(value) is not tuple or len(value) != 3:
        return value
    function, args, kwargs = value
    if not (_is_users_target(function) and isinstance(kwargs, dict | None)):
        return value
    pickler = _torch_private.active_pickler()
    call = _torch_private.PythonUDF(function, args, {} if kwargs is None else kwargs)
    reader = None if _torch_private.reads_as_standard(pickler) else type(pickler)
    # Put off the serializing until the message is being pickled, since only then can RRefs be.
    return _Reduced(lambda: (_read_call, (reader, kwargs is None, *pickler.serialize(call))))


def _is_users_target(function: Any) -> bool:
    if isinstance(function, Method):
        return True
    module = str(getattr(function, "__module__", ""))
    return callable(function) and not module.startswith(("mpirpc.autograd", "mpirpc.checkpoint"))


def _read_call(reader: type | None, no_kwargs: bool, data: bytes, tensors: list[Any]) -> Any:
    """On the callee, deserialize a call with a pickler of the class `reader`, or the standard
    one."""
    pickler: Any = _standard
    if reader is not None:
        active = _torch_private.active_pickler()
        pickler = active if isinstance(active, reader) else reader()
    call = pickler.deserialize(data, tensors)
    # torch's pickler returns the error, and does not raise it, if the function is not found.
    if isinstance(call, AttributeError):
        raise call
    return call.func, call.args, None if no_kwargs else call.kwargs


# torch's picklers call these two on an RRef, as `_serialize` and `_deserialize`. The result of the
# first unpickles as the RRef itself, so the second has nothing left to do.


def serialize_rref(rref: RRef[Any]) -> Any:
    rref._live_host("fork an UserRRef")
    return _Reduced(rref.__reduce__)


def deserialize_rref(rref: RRef[Any]) -> RRef[Any]:
    return rref
