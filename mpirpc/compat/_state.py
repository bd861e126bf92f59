"""torch's private views of the agent, of RRefs and of autograd contexts."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from mpirpc.compat import _rpc
from mpirpc.errors import MpirpcError
from mpirpc.rpc import _api, _current
from mpirpc.rpc._calls import Future
from mpirpc.rpc._failure import Failure
from mpirpc.rpc._local import local
from mpirpc.rpc._rref import UNSET, RRef
from mpirpc.rpc._torch_private import fail_with
from mpirpc.rpc._workers import Worker, WorkerInfo

_make_rref = RRef.__init__


class AgentView:
    """What `_get_current_rpc_agent` returns."""

    is_static_group = True

    def __init__(self) -> None:
        _require_agent()

    def get_worker_info(self, name: Worker | None = None) -> WorkerInfo:
        return _api.get_worker_info(name)

    def get_worker_infos(self) -> list[WorkerInfo]:
        return _api.workers()

    def get_debug_info(self) -> dict[str, str]:
        return {f"agent.{name}": str(count) for name, count in _api.stats().items()}

    get_metrics = get_debug_info

    def _get_backend_options(self) -> Any:
        return _rpc.options

    def _get_device_map(self, worker: WorkerInfo) -> dict[torch.device, torch.device]:
        return dict(_rpc.options.device_maps.get(worker.name, {}))


def _require_agent() -> None:
    if not _current.is_running():
        raise MpirpcError(
            "Current RPC agent is not set! Did you initialize the RPC framework with init_rpc?"
        )


def rref_counts() -> dict[str, str]:
    agent = _current.agent()
    counts = {
        "num_owner_rrefs": agent.references.counts.owned,
        "num_user_rrefs": agent.references.counts.held,
        "num_forks": agent.references.counts.owned,
        "num_pending_users": len(agent.creating),
        "num_pending_futures": len(agent.pending),
    }
    return {name: str(count) for name, count in counts.items()}


def autograd_counts() -> dict[str, int]:
    contexts = list(_current.agent().contexts.live.values())
    return {
        "num_autograd_contexts": len(contexts),
        "num_current_backward_passes": sum(len(context.passes) for context in contexts),
    }


class ContextView:
    """What `_retrieve_context` and `_current_context` return."""

    def __init__(self, context_id: int) -> None:
        self._context = _current.agent().contexts.find(context_id)

    def _context_id(self) -> int:
        return self._context.id

    def _known_worker_ids(self) -> set[int]:
        return set(self._context.called)


def current_context() -> ContextView:
    if local.context is None:
        raise MpirpcError("Current thread doesn't have a valid autograd context")
    return ContextView(local.context.id)


def new_context() -> ContextView:
    local.context = _current.agent().contexts.begin()
    return current_context()


def release_context(context_id: int) -> None:
    agent = _current.agent()
    if agent.contexts.find(context_id) is local.context:
        local.context = None
    agent.end_context(context_id)


def check_context(context_id: int) -> None:
    ContextView(context_id)


# RRef's private methods. They are added to mpirpc's class, whose instances arrive in messages.


@functools.wraps(_make_rref)
def make_rref(self: RRef[Any], value: Any, type_hint: Any = None) -> None:
    _require_agent()
    _make_rref(self, value, type_hint)


def get_type(self: RRef[Any], timeout: float = UNSET, blocking: bool = True) -> Any:
    future = _api.rpc_async(self.owner(), _type_of, (self,), None, timeout)
    return future.wait() if blocking else future


def _type_of(rref: RRef[Any]) -> type:
    return type(rref.local_value())


def get_future(self: RRef[Any]) -> Any:
    """A future that is done when the `remote` call that made this handle is."""
    agent, creation = self._live_agent("_get_future() on it"), self._creation
    future: Future[None] = Future()

    def finish() -> None:
        if creation is not None:
            agent.scheduler.wait(creation, None)
        if creation is not None and isinstance(creation.outcome, Failure):
            fail_with(future, Failure.throw, creation.outcome)
        else:
            future.set_result(None)

    if creation is None or creation.done:
        finish()
    else:
        threading.Thread(target=finish, name="mpirpc-creation", daemon=True).start()
    return future
