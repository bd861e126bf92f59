"""The public calls. Each looks up the agent, so RPC can be started again after `shutdown`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from mpirpc._mpi import library
from mpirpc._process import interrupts
from mpirpc.errors import MpirpcError
from mpirpc.rpc._agent import current
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._agent.startup import make_agent
from mpirpc.rpc._calls.caller import Shared, seal
from mpirpc.rpc._handles import waits
from mpirpc.rpc._handles.future import Future, gather, on_failure, wait_for_all
from mpirpc.rpc._handles.host import UNSET, Args, Kwargs
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._options import Options
from mpirpc.rpc._threads.local import current_request
from mpirpc.rpc._workers import Worker, WorkerInfo

if TYPE_CHECKING:
    from mpirpc._mpi.teams.members import Members


class _Session:
    """Lets `with init_rpc():` shut down: gracefully, unless the block failed."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def __enter__(self) -> WorkerInfo:
        return self._agent.workers.me

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        agent = self._agent
        if agent.lifetime.failure is not None and error is None:
            raise agent.lifetime.error()
        if agent.lifetime.is_over or agent.status.is_in_shutdown:
            return
        is_success = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            agent.shutdown.run(is_success and not (error and agent.shutdown.was_interrupted), 0)
        finally:
            if agent.shutdown.was_interrupted:
                agent.shutdown.close(is_quiet=False)


def init_rpc(
    name: str | None = None,
    backend: object = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Options | None = None,
    *,
    comm: Members | None = None,
) -> _Session:
    """Start serving calls. Every rank of `comm`, by default the whole job, calls this.

    `backend` is accepted for torch's sake, and unused.
    """
    if (last := current.last) and (last.lifetime.is_over or last.shutdown.was_interrupted):
        last.shutdown.close(is_quiet=False)
    if current.is_running():
        raise MpirpcError("RPC is already initialized: call shutdown() before another init_rpc()")
    if not isinstance(rpc_backend_options, Options | None):
        raise TypeError(f"rpc_backend_options must be mpirpc.Options, not {rpc_backend_options!r}")
    interrupts.install()
    waits.install()
    return _Session(_start(name, rank, world_size, rpc_backend_options or Options(), comm))


@interrupts.uninterruptible
def _start(
    name: str | None, rank: int, world_size: int | None, options: Options, comm: Members | None
) -> Agent:
    agent = make_agent(name, rank, world_size, options, comm)
    current.use(agent)
    agent.shutdown.cancel_at_exit = library.at_exit(agent.shutdown.at_exit)
    agent.start()
    return agent


def shutdown(graceful: bool = True, timeout: float = 0, *, abandon: bool = False) -> None:
    """Stop RPC. If `graceful`, serve until every rank has called this and no call is left.

    If any rank gives `abandon`, all stop once every rank has called this, whatever still runs.
    """
    if abandon and not graceful:
        raise ValueError("abandon=True waits for every rank to arrive, and graceful=False for none")
    last = current.last
    if last is not None and last.shutdown.may_be_repeated:
        last.shutdown.may_be_repeated = False
        return
    agent = current.agent()
    try:
        agent.shutdown.run(graceful, agent.caller.seconds(timeout), abandon=abandon)
    except BaseException as error:
        agent.shutdown.may_be_repeated = agent.shutdown.is_closed and interrupts.came_from_handler(
            error
        )
        raise


def cancelled() -> bool:
    """In a handler, whether its caller has cancelled the call or closed the stream."""
    request = current_request()
    if request is not None and request.step is not None:
        request = current.last and current.last.callee.unanswered.get(request.key)
    return request is not None and request.is_cancelled


def rpc_sync(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET,
) -> Any:
    """Run `func(*args, **kwargs)` on a worker, and return its result."""
    agent = current.agent()
    check_call(func, args)
    return agent.caller.call(agent.workers.rank_of(to), func, args, kwargs, timeout)


def rpc_async(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET,
    *,
    copy: bool = True,
) -> Future[Any]:
    """Start a call, and return a future for its result.

    With `copy=False` large arguments are sent from where they lie, and must not change until the
    call is answered.
    """
    agent = current.agent()
    check_call(func, args)
    return agent.caller.call_async(agent.workers.rank_of(to), func, args, kwargs, timeout, copy)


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
    check_call(func, args)
    return agent.caller.call_remote(agent.workers.rank_of(to), func, args, kwargs, timeout, copy)


def rpc_all(
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    workers: Iterable[Worker] | None = None,
    timeout: float = UNSET,
) -> list[Any]:
    """Make one call on many workers, by default all, and return the results in their order."""
    shared: Shared = {}
    futures: list[Future[Any]] = []
    try:
        futures += _call_all(func, args, kwargs, workers, timeout, False, shared)
        return wait_for_all(futures)
    except BaseException as error:
        if interrupts.came_from_handler(error):
            seal(shared)
            for future in futures:  # as after `rpc_sync`, their failures are no news
                on_failure(future, int)
        raise


def rpc_all_async(
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    workers: Iterable[Worker] | None = None,
    timeout: float = UNSET,
    *,
    copy: bool = True,
) -> Future[list[Any]]:
    """Like `rpc_all`, but returns a future for the list."""
    return gather(_call_all(func, args, kwargs, workers, timeout, copy, {}))


def _call_all(
    func: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    to: Iterable[Worker] | None,
    timeout: float,
    copy: bool,
    shared: Shared,
) -> list[Future[Any]]:
    agent = current.agent()
    check_call(func, args)
    if isinstance(to, str):
        raise TypeError(f"workers must be a list of workers, such as [{to!r}]")
    ranks = [agent.workers.rank_of(worker) for worker in (agent.workers.all if to is None else to)]
    return [
        agent.caller.call_async(rank, func, args, kwargs, timeout, copy, shared=shared)
        for rank in ranks
    ]


def check_call(func: object, args: object) -> None:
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
    endpoint, admission = agent.endpoint, agent.scheduler.admission
    counts = endpoint.rrefs.counts
    tenants: Counter[str] = Counter(actors=0, queued_actor_calls=0, streams=0, queued_tasks=0)
    for tenant in endpoint.tenants.copy():
        tenants.update(tenant.counts())
    return {
        "pending_calls": len(agent.pending.calls),
        "deadlines": len(agent.pending.deadlines),
        "running_handlers": admission.computing + admission.waiting + len(agent.callee.awaited),
        "queued_handlers": admission.queued,
        "owned_rrefs": counts.owned,
        "held_rrefs": counts.held,
        "leaked_rrefs": agent.shutdown.leaked_rrefs,
        "autograd_contexts": len(endpoint.contexts.live),
        "bytes_sent": endpoint.channel.bytes_sent,
        "bytes_received": endpoint.channel.bytes_received,
        "pooled_bytes": endpoint.pool.size,
        **tenants,
    }
