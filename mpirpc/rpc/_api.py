"""The public functions of RPC: starting it, ending it, and making calls.

They check their arguments, and leave the work to the agent. Each looks the agent up anew, so RPC
can be started again after `shutdown`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from mpirpc._mpi import library
from mpirpc._process import children, interrupts
from mpirpc.errors import MpirpcError
from mpirpc.rpc._agent.agent import Agent, is_running
from mpirpc.rpc._agent.startup import make_agent
from mpirpc.rpc._calls.caller import SharedEncodings, seal
from mpirpc.rpc._handles import waits
from mpirpc.rpc._handles.future import UNSET, Args, Future, Kwargs, gather, on_failure, wait_for_all
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._options import Options
from mpirpc.rpc._threads.thread_state import current_request
from mpirpc.rpc._workers import Worker, WorkerInfo

if TYPE_CHECKING:
    from mpirpc._mpi.teams.members import Members

_T = TypeVar("_T")


class _Session:
    """What `init_rpc` returns. As a context manager it shuts down: gracefully, unless it failed."""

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
        # A signal's handler that called `sys.exit(0)` has ended one graceful wait. Begin no other.
        is_signalled = error is not None and agent.shutdown.was_interrupted
        try:
            agent.shutdown.run(graceful=is_success and not is_signalled, timeout=0)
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
    """Start serving calls. Every rank of `comm` calls this.

    Args:
        name: Unique, and under 128 of `A-Z a-z 0-9 _ : -`. By default `worker{rank}`.
        backend: Ignored. It is accepted for torch's sake.
        rank: This worker's id, from 0. By default its rank in `comm`, but any order will do.
        world_size: If given, it must be the size of `comm`.
        rpc_backend_options: This worker's settings.
        comm: An mpi4py communicator, a process group or a list of ranks. By default the whole job.

    Returns:
        A context manager, which need not be used. It gives this worker's `WorkerInfo`, and shuts
        down at its end: gracefully, unless the block raised.

    Raises:
        LaunchError: MPI cannot start. Or, on every rank, one's name, rank, size or device map is
            wrong.
        DeadlineError: Some ranks did not call this within 30 minutes.
        MpirpcError: RPC is running already.
        TypeError: `rpc_backend_options` is not an `Options`.
        ValueError: This rank is not in `comm`, or `comm` lists ranks that the job lacks.
    """
    # Finish closing an agent that has failed, or whose shutdown was interrupted.
    if (last := Agent.last) and (last.lifetime.is_over or last.shutdown.was_interrupted):
        last.shutdown.close(is_quiet=False)
    if is_running():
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
    agent.make_current()
    agent.shutdown.cancel_at_exit = library.at_exit(agent.shutdown.at_exit)
    agent.start()
    return agent


def shutdown(graceful: bool = True, timeout: float = 0, *, abandon: bool = False) -> None:
    """Stop RPC on this worker. Its RRefs are unusable afterwards, and `init_rpc` works again.

    Args:
        graceful: Serve until every worker has called this and no call is left anywhere.
        timeout: Seconds to wait for that; 0 for no limit.
        abandon: If any worker gives this, all stop once all have called this, whatever still runs.

    Raises:
        DeadlineError: The timeout ran out. RPC has then ended on this worker.
        MpirpcError: RPC is not running, or a handler or a callback asked for a graceful shutdown.
        ValueError: `abandon` is given without `graceful`, or the timeout is invalid.
    """
    if abandon and not graceful:
        raise ValueError(
            "abandon=True cannot be combined with graceful=False: the first waits for every "
            "worker to call shutdown, and the second waits for none"
        )
    last = Agent.last
    if last is not None and last.shutdown.may_be_repeated:
        last.shutdown.may_be_repeated = False
        return
    agent = Agent.current()
    try:
        agent.shutdown.run(graceful, agent.caller.seconds(timeout), abandon=abandon)
    except BaseException as error:
        is_signal = interrupts.came_from_handler(error)
        agent.shutdown.may_be_repeated = is_signal and agent.shutdown.is_closed
        raise


def cancelled() -> bool:
    """Return whether this handler's caller has cancelled the call or closed the stream.

    The handler may then as well stop. In a generator it is also true once the generator's actor is
    being closed, or `shutdown` closes the stream. Outside a handler this is False. An `async def`
    call that has used this is left to stop by itself, and is not cancelled at its `await`.
    """
    request = current_request()
    if request is None:
        return False
    if (stream := request.stream_listener) is not None:
        return stream.tells_to_stop()
    request.has_asked = True
    return request.is_cancelled


def rpc_sync(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET,
) -> Any:
    """Run `func(*args, **kwargs)` on a worker, and wait for it.

    Args:
        to: The worker's name, id or `WorkerInfo`. It may be this one.
        func: Any callable. A module-level one goes by name, and others by value.
        args: Its positional arguments. Large tensors must not change until the call is over.
        kwargs: Its keyword arguments.
        timeout: Seconds; -1 for `Options.rpc_timeout`, and 0 for no limit.

    Returns:
        A copy of the result.

    Raises:
        Exception: Whatever `func` raised, with the remote traceback as its `__cause__`.
        DeadlineError: The timeout ran out. That does not stop the handler.
        WorkerLostError: The worker has died or left.
        SerializationError: The call or its result cannot be pickled or unpickled.
        LimitError: The call is too large or too deeply nested, or a worker has no memory for it.
        MpirpcError: RPC is not running, or there is no such worker.
        TypeError, ValueError: An argument is of the wrong kind, or the timeout is invalid.
    """
    agent = Agent.current()
    # The usual case is tested inline, which saves a Python call.
    if not (callable(func) and (args is None or type(args) is tuple)):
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
    """Start `func(*args, **kwargs)` on a worker.

    Args:
        to, func, args, kwargs, timeout: As in `rpc_sync`.
        copy: If False, large arguments are sent from where they lie, and must not change until the
            call is answered.

    Returns:
        A `torch.futures.Future` for the result, which can also be awaited and cancelled.

    Raises:
        MpirpcError, TypeError, ValueError: As in `rpc_sync`, if the call cannot be sent. Later
            errors come from the future.
    """
    agent = Agent.current()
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
    """Start `func(*args, **kwargs)` on a worker, and leave the result there.

    Args:
        to, func, args, kwargs, copy: As in `rpc_async`.
        timeout: Seconds to make the value in; -1 for `Options.rpc_timeout`, and 0 for no limit.

    Returns:
        An RRef to the result, which can be used at once.

    Raises:
        DeadlineError: `Options.max_calls_in_flight` held the call back for its whole timeout.
        MpirpcError, TypeError, ValueError: As in `rpc_sync`, if the call cannot be sent. Later
            errors come from using the RRef.
    """
    agent = Agent.current()
    check_call(func, args)
    return agent.caller.call_remote(agent.workers.rank_of(to), func, args, kwargs, timeout, copy)


def put(value: _T) -> RRef[_T]:
    """Keep a frozen copy of a value, for many readers.

    `to_here` brings the value to each host once, into memory that the host's workers share. Each
    call of it gives a value of its own, whose large tensors and arrays are copied only where they
    are written to. Memory for those writes is not checked beforehand, and such a tensor cannot grow
    by `resize_`. A method that is called through the RRef runs on a fresh copy.

    A value under 1 MiB is copied to each worker, and one of up to 16 KiB is fetched at each read.
    Each shared value keeps a file open. Once those take a quarter of `ulimit -n`, or half for
    values of 64 MiB or more, further values are copied at each read. So are all values on a system
    other than Linux.

    Args:
        value: Anything that a call can carry. It is copied now.

    Returns:
        An RRef that this worker owns.

    Raises:
        LimitError: The host has no memory for the copy.
        SerializationError: The value cannot be pickled.
        MpirpcError: RPC is not running.
    """
    return Agent.current().shared.put(value)


def rpc_all(
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    workers: Iterable[Worker] | None = None,
    timeout: float = UNSET,
) -> list[Any]:
    """Run `func(*args, **kwargs)` on many workers at once, and wait for all.

    Args:
        func, args, kwargs, timeout: As in `rpc_sync`.
        workers: By default all, this one included.

    Returns:
        The results, in the order of `workers`.

    Raises:
        Exception: As in `rpc_sync`: the first of the errors, once every call has ended.
    """
    shared: SharedEncodings = {}
    futures: list[Future[Any]] = []
    try:
        futures += _call_all(func, args, kwargs, workers, timeout, copy=False, shared=shared)
        return wait_for_all(futures)
    except BaseException as error:
        if interrupts.came_from_handler(error):
            seal(shared)
            # As after an interrupted `rpc_sync`, do not warn of failures that nobody waited for.
            # `on_failure` reads a future's error, which marks it as seen.
            for future in futures:
                on_failure(future, lambda: None)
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
    """Start `func(*args, **kwargs)` on many workers at once.

    Args:
        func, args, kwargs, timeout, copy: As in `rpc_async`.
        workers: By default all, this one included.

    Returns:
        A future for the results in the order of `workers`, or for the first of their errors.

    Raises:
        MpirpcError, TypeError, ValueError: As in `rpc_sync`, if a call cannot be sent.
    """
    return gather(_call_all(func, args, kwargs, workers, timeout, copy=copy, shared={}))


def _call_all(
    func: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    to: Iterable[Worker] | None,
    timeout: float,
    copy: bool,
    shared: SharedEncodings,
) -> list[Future[Any]]:
    agent = Agent.current()
    check_call(func, args)
    if isinstance(to, str):
        raise TypeError(f"workers must be a list of workers, such as [{to!r}]")
    ranks = [agent.workers.rank_of(worker) for worker in (agent.workers.all if to is None else to)]
    return [
        agent.caller.call_async(rank, func, args, kwargs, timeout, copy, shared=shared)
        for rank in ranks
    ]


def check_call(func: object, args: object) -> None:
    """Refuse a target that is not callable, and `args=x` where `args=(x,)` was meant."""
    if not callable(func):
        raise TypeError(f"function should be callable, and {type(func).__name__} is not")
    if args is not None and type(args) is not tuple and isinstance(args, str | torch.Tensor):
        raise TypeError(f"args is a {type(args).__name__}; for one argument, write args=(value,)")


def get_worker_info(worker_name: Worker | None = None) -> WorkerInfo:
    """Return a worker's name and id.

    Args:
        worker_name: Its name, id or `WorkerInfo`. By default this worker.

    Raises:
        MpirpcError: RPC is not running, or there is no such worker.
        ValueError: `worker_name` is of another type.
    """
    workers = Agent.current().workers
    return workers.me if worker_name is None else workers.all[workers.rank_of(worker_name)]


def workers(alive: bool = False) -> list[WorkerInfo]:
    """Return every worker's `WorkerInfo`, in the order of their ids.

    Args:
        alive: Leave out the workers that are known to be lost.

    Raises:
        MpirpcError: RPC is not running.
    """
    agent = Agent.current()
    return [it for it in agent.workers.all if not (alive and it.id in agent.pending.lost)]


def stats() -> dict[str, int]:
    """Return counts of this worker's calls, RRefs, contexts and bytes, by name.

    They are those of the current `init_rpc`, or after `shutdown` those of the last one. docs/api.md
    describes each.

    Raises:
        MpirpcError: `init_rpc` has never been called.
    """
    agent = Agent.last or Agent.current()
    endpoint, admission = agent.endpoint, agent.scheduler.admission
    counts = endpoint.rrefs.counts
    of_background: Counter[str] = Counter(actors=0, queued_actor_calls=0, streams=0, queued_tasks=0)
    for work in endpoint.background_work.copy():
        of_background.update(work.counts())
    running = admission.computing + admission.waiting + len(agent.callee.awaited)
    return {
        "pending_calls": len(agent.pending.calls),
        "deadlines": len(agent.pending.watched()),
        "running_handlers": running + of_background.pop("running_handlers", 0),
        "queued_handlers": admission.queued,
        "owned_rrefs": counts.owned,
        "held_rrefs": counts.held,
        "leaked_rrefs": agent.shutdown.leaked_rrefs,
        "autograd_contexts": len(endpoint.contexts.live),
        "bytes_sent": endpoint.channel.bytes_sent,
        "bytes_received": endpoint.channel.bytes_received,
        "pooled_bytes": endpoint.pool.size,
        "shared_bytes": agent.shared.size,
        "child_processes": children.count(),
        **of_background,
    }
