"""The private methods and the quirks of torch's RRef, which `install` adds to mpirpc's RRef.

A subclass would not do, because the RRefs that arrive in messages are of mpirpc's own class.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

import mpirpc
from mpirpc import RRef
from mpirpc.compat import _session
from mpirpc.compat._rpc import require_agent
from mpirpc.rpc.internal import UNSET, Failure, Future, Runtime, fail_with

_make_rref = RRef.__init__
_remote_proxy = RRef.remote
# The handles that `RRef(value)` has made. A WeakSet could not be read while other threads add to
# it.
_made_here: set[weakref.ref[RRef[Any]]] = set()


def rref_counts() -> dict[str, str]:
    """Replaces `_rref_context_get_debug_info`."""
    runtime, stats = Runtime(), mpirpc.stats()
    # torch counts a value only while something other than its maker's own handle refers to it.
    forks = runtime.forks(_alive())
    counts = {
        "num_owner_rrefs": sum(map(bool, forks)),
        "num_user_rrefs": stats["held_rrefs"],
        "num_forks": sum(forks),
        "num_pending_users": runtime.pending_creations(),
        "num_pending_futures": stats["pending_calls"],
    }
    return {name: str(count) for name, count in counts.items()}


@functools.wraps(_make_rref)
def make_rref(self: RRef[Any], value: Any, type_hint: Any = None) -> None:
    require_agent()
    _make_rref(self, value, type_hint)
    _made_here.add(weakref.ref(self, _made_here.discard))


def _alive() -> list[RRef[Any]]:
    return [rref for weak in _made_here.copy() if (rref := weak()) is not None]


class RemoteProxy:
    """What `rref.remote()` returns under compat.

    As in torch, the first call of a method waits for the value, and raises if it has no such
    method.
    """

    def __init__(self, rref: RRef[Any], timeout: float = UNSET) -> None:
        self.__target = (rref, timeout)

    def __getattr__(self, name: str) -> Any:
        # `copy` and pickle ask an empty instance for attributes, which would recurse for ever.
        if name == "_RemoteProxy__target":
            raise AttributeError(name)
        rref, timeout = self.__target
        invoke = getattr(_remote_proxy(rref, timeout), name)
        known = vars(rref).setdefault("_known_methods", set())

        def check_and_invoke(*args: Any, **kwargs: Any) -> Any:
            if name not in known:
                mpirpc.rpc_sync(rref.owner(), _look_up, (rref, name), None, timeout)
                known.add(name)
            return invoke(*args, **kwargs)

        return check_and_invoke


def remote_proxy(self: RRef[Any], timeout: float = UNSET) -> Any:
    return (_remote_proxy if _session.is_native() else RemoteProxy)(self, timeout)


def _look_up(rref: RRef[Any], name: str) -> None:
    getattr(rref.local_value(), name)


def get_type(self: RRef[Any], timeout: float = UNSET, blocking: bool = True) -> Any:
    future = mpirpc.rpc_async(self.owner(), _type_of, (self,), None, timeout)
    return future.wait() if blocking else future


def _type_of(rref: RRef[Any]) -> type:
    return type(rref.local_value())


def get_future(self: RRef[Any]) -> Any:
    """Return a future that is done when the `remote` call that made this handle is settled."""
    host, creation = self._live_host("_get_future() on it"), self._creation
    future: Future[None] = Future()

    def finish() -> None:
        if creation is not None:
            host.wait(creation, None)
        if creation is not None and isinstance(creation.outcome, Failure):
            fail_with(future, Failure.throw, creation.outcome)
        else:
            future.set_result(None)

    if creation is None or creation.done:
        finish()
    else:
        threading.Thread(target=finish, name="mpirpc-creation", daemon=True).start()
    return future
