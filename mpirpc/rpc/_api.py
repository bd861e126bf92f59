"""The public calls. Each looks up the agent, so RPC can be started again after `shutdown`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from mpirpc._mpi import library
from mpirpc.errors import MpirpcError
from mpirpc.rpc._agent import current
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._agent.startup import make_agent
from mpirpc.rpc._calls.caller import Args, Kwargs
from mpirpc.rpc._handles.future import gather, wait_for_all
from mpirpc.rpc._handles.rref import UNSET, RRef
from mpirpc.rpc._options import Options
from mpirpc.rpc._workers import Worker, WorkerInfo

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm


class _Session:
    """Lets `with init_rpc():` shut down: gracefully, unless the block failed."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def __enter__(self) -> WorkerInfo:
        return self._agent.workers.me

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._agent.shutdown.has_begun:
            shutdown(graceful=error is None or (isinstance(error, SystemExit) and not error.code))


def init_rpc(
    name: str | None = None,
    backend: object = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Options | None = None,
    *,
    comm: Comm | None = None,
) -> _Session:
    """Start serving calls. Every rank of `comm`, by default the whole job, calls this.

    `backend` is accepted for torch's sake, and unused.
    """
    if current.is_running():
        raise MpirpcError("RPC is already initialized: call shutdown() before another init_rpc()")
    if not isinstance(rpc_backend_options, Options | None):
        raise TypeError(f"rpc_backend_options must be mpirpc.Options, not {rpc_backend_options!r}")
    agent = make_agent(name, rank, world_size, rpc_backend_options or Options(), comm)
    current.last = agent
    agent.shutdown.cancel_at_exit = library.at_exit(lambda: agent.shutdown.run(True, 0, True))
    agent.start()
    return _Session(agent)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Stop RPC. If `graceful`, serve until every rank has called this and no call is left."""
    agent = current.agent()
    agent.shutdown.run(graceful, agent.seconds(timeout))


def rpc_sync(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET,
) -> Any:
    """Run `func(*args, **kwargs)` on a worker, and return its result."""
    agent = current.agent()
    _check(func, args)
    return agent.call(agent.workers.rank_of(to), func, args, kwargs, timeout)


def rpc_async(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET,
    *,
    copy: bool = True,
) -> torch.futures.Future[Any]:
    """Start a call, and return a future for its result.

    With `copy=False` large arguments are sent from where they lie, and must not change until the
    call is answered.
    """
    agent = current.agent()
    _check(func, args)
    return agent.call_async(agent.workers.rank_of(to), func, args, kwargs, timeout, copy)


def remote(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET,
    *,
    copy: bool = True,
) -> RRef[Any]:
    """Start a call whose result stays on that worker, and return a reference to it."""
    agent = current.agent()
    _check(func, args)
    return agent.call_remote(agent.workers.rank_of(to), func, args, kwargs, timeout, copy)


def rpc_all(
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    workers: Iterable[Worker] | None = None,
    timeout: float = UNSET,
) -> list[Any]:
    """Make one call on many workers, by default all, and return the results in their order."""
    return wait_for_all(_call_all(func, args, kwargs, workers, timeout, copy=False))


def rpc_all_async(
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    workers: Iterable[Worker] | None = None,
    timeout: float = UNSET,
    *,
    copy: bool = True,
) -> torch.futures.Future[list[Any]]:
    """Like `rpc_all`, but returns a future for the list."""
    return gather(_call_all(func, args, kwargs, workers, timeout, copy))


def _call_all(
    func: Any, args: Args, kwargs: Kwargs, to: Iterable[Worker] | None, timeout: float, copy: bool
) -> list[Any]:
    agent = current.agent()
    _check(func, args)
    if isinstance(to, str):
        raise TypeError(f"workers must be a list of workers, such as [{to!r}]")
    ranks = [agent.workers.rank_of(worker) for worker in (agent.workers.all if to is None else to)]
    shared: dict[Any, Any] = {}
    return [
        agent.call_async(rank, func, args, kwargs, timeout, copy, shared=shared) for rank in ranks
    ]


def _check(func: object, args: object) -> None:
    if not callable(func):
        raise TypeError(f"function should be callable, and {type(func).__name__} is not")
    if args is not None and type(args) is not tuple and isinstance(args, str | torch.Tensor):
        raise TypeError(f"args is a {type(args).__name__}; for one argument, write args=(value,)")


def get_worker_info(worker_name: Worker | None = None) -> WorkerInfo:
    """The name and rank of a worker, by default this one."""
    workers = current.agent().workers
    return workers.me if worker_name is None else workers.all[workers.rank_of(worker_name)]


def workers() -> list[WorkerInfo]:
    """Every worker, by rank."""
    return list(current.agent().workers.all)


def stats() -> dict[str, int]:
    """This rank's counts, for the current or the last `init_rpc`."""
    agent = current.last or current.agent()
    scheduler, counts = agent.scheduler, agent.references.counts
    return {
        "pending_calls": len(agent.pending),
        "deadlines": len(agent.deadlines),
        "running_handlers": scheduler.running + scheduler.blocked,
        "queued_handlers": len(scheduler.nested) + len(scheduler.fresh),
        "owned_rrefs": counts.owned,
        "held_rrefs": counts.held,
        "leaked_rrefs": agent.shutdown.leaked_rrefs,
        "autograd_contexts": len(agent.contexts.live),
        "bytes_sent": agent.transport.bytes_sent,
        "bytes_received": agent.transport.bytes_received,
        "pooled_bytes": agent.pool.size,
    }
