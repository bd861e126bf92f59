"""The functions of torch.distributed.rpc that differ from mpirpc's own, and its view of the agent.

`init_rpc` takes torch's options, and may use only some of the job's ranks. The calls accept
scripted functions, and let pickle's own errors through.

The rules for devices are torch's too. It checks the device maps in its own way, and it refuses to
send a GPU tensor that no map covers, where mpirpc would deliver that on the CPU.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.distributed import rpc

import mpirpc
from mpirpc import Options, WorkerInfo, functions
from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.teams.team import Team
from mpirpc.compat import _pickling, _script, _session, _spawn, _torch_private
from mpirpc.errors import LaunchError, MpirpcError, SerializationError
from mpirpc.rpc.internal import (
    UNSET,
    Method,
    Runtime,
    Unmapped,
    Worker,
    current_function,
    is_running,
)

_ScriptFunction = torch.jit.ScriptFunction
_thread_state = _torch_private.wait_all_state  # it is empty except inside `with _wait_all()`

options: Any = None  # torch's options, as given to the latest `init_rpc`

# Torch knows only these types of device; mpirpc checks any others itself.
_CHECKED = {"cpu", "cuda"}


def init_rpc(
    name: str,
    backend: Any = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Any = None,
) -> None:
    global options
    given = _checked_options(backend, rpc_backend_options)
    if is_running():
        raise MpirpcError("RPC is already initialized: call shutdown() before another init_rpc()")
    native = Options(
        rpc_timeout=given.rpc_timeout,
        num_worker_threads=given.num_worker_threads,
        pickler=_pickling.CompatPickler(),
    )
    rank, size = operator.index(rank), operator.index(world_size or -1)
    _torch_private.forget_gathers()
    options = given
    with contextlib.closing(open_team("init_rpc", ranks=_members(name, rank, size))) as team:
        _check_device_maps(team, name, given)
        for callee, device_map in given.device_maps.items():
            native.set_device_map(callee, device_map)
        mpirpc.init_rpc(name, rank=rank, rpc_backend_options=native, comm=team.comm)
    Runtime().unlink_calls()
    Runtime().on_unmapped(_check_unmapped_in_call, _check_unmapped_in_result)
    _session.note_start()
    Runtime().on_handler_error(functools.partial(_print_error, mpirpc.get_worker_info()))
    _pickling.refresh()
    _torch_private.set_gatherers({worker.name for worker in mpirpc.workers()})


def _checked_options(backend: Any, given: Any) -> Any:
    # Registering a backend makes a new enum in the registry, while `rpc` keeps the old one.
    if not isinstance(backend, rpc.backend_registry.BackendType | rpc.BackendType | None):
        raise TypeError(f"Argument backend must be a member of BackendType, not {backend!r}")
    if backend is not None and backend.name != "TENSORPIPE":
        raise MpirpcError(f"mpirpc stands in for the TENSORPIPE backend only, not {backend.name}")
    if given is None:
        return rpc.TensorPipeRpcBackendOptions()
    if not isinstance(given, rpc.RpcBackendOptions):
        raise TypeError(
            f"Argument rpc_backend_options must be an instance of RpcBackendOptions, not {given!r}"
        )
    if not isinstance(given, rpc.TensorPipeRpcBackendOptions):
        raise TypeError(
            f"Could not infer backend for options {given!r}: use TensorPipeRpcBackendOptions"
        )
    return given


def _members(name: str, rank: int, size: int) -> list[int]:
    """Return the ranks of the job that are to be the workers. A rank that is left over exits."""
    world = library.start().COMM_WORLD
    ranks = list(_spawn.children or range(world.size))
    if size > len(ranks) and ranks[0] != 0:
        ranks = [0, *ranks]  # the parent of spawn(join=False) takes part
    if size > len(ranks):
        remedy = "spawn more" if _spawn.children else f"launch with -n {size}"
        raise LaunchError(
            f"init_rpc got world_size={size}, and there are {len(ranks)} processes: {remedy}"
        )
    if size == 1 and rank == 0:
        return [world.rank]
    ranks = ranks if size == -1 else ranks[:size]
    if world.rank in ranks:
        return ranks
    problem = f"init_rpc with world_size={len(ranks)} uses ranks {ranks[0]} to {ranks[-1]}"
    if 0 <= rank < len(ranks):
        raise LaunchError(f"rank {world.rank} cannot be {name}, with rank={rank}: {problem}")
    print(f"mpirpc: rank {world.rank} is spare, and exits: {problem}", file=sys.stderr)
    raise SystemExit(0)


def _print_error(me: mpirpc.WorkerInfo, error: BaseException) -> None:
    """Print a handler's exception on its own worker, as torch does."""
    text = "".join(traceback.format_exception(error))
    with contextlib.suppress(OSError, ValueError):  # the caller must get its answer regardless
        sys.stderr.write(f"On {me}:\n{text}")


def _raise_as_torch(error: SerializationError) -> NoReturn:
    """Raise pickle's own error in place of our wrapper for it, as torch does."""
    cause = error.__cause__
    if cause is None or isinstance(cause, RuntimeError):
        raise error
    raise cause from None


def rpc_sync(
    to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = UNSET
) -> Any:
    if type(func) is _ScriptFunction:
        func = _script.target(func, args, kwargs)
    try:
        return mpirpc.rpc_sync(to, func, args, kwargs, timeout)
    except SerializationError as error:
        _raise_as_torch(error)


def rpc_async(
    to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = UNSET
) -> Any:
    if type(func) is _ScriptFunction:
        func = _script.target(func, args, kwargs)
    try:
        future = mpirpc.rpc_async(to, func, args, kwargs, timeout)
    except SerializationError as error:
        _raise_as_torch(error)
    if _thread_state.__dict__:  # inside `with _wait_all()`, which collects this thread's futures
        _thread_state.future_list.append(future)
    return future


def remote(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = UNSET) -> Any:
    if type(func) is _ScriptFunction:
        func = _script.target(func, args, kwargs)
    try:
        return mpirpc.remote(to, func, args, kwargs, timeout)
    except SerializationError as error:
        _raise_as_torch(error)


def async_execution(fn: Callable[..., Any]) -> Callable[..., Any]:
    if type(fn) is _ScriptFunction:
        return _script.async_target(fn)
    return functions.async_execution(fn)


def get_rpc_timeout() -> float:
    return Runtime().timeout


def set_rpc_timeout(seconds: float) -> None:
    Runtime().timeout = seconds


def _check_device_maps(team: Team, name: str, options: Any) -> None:
    """Raise torch's ValueError on every worker, if the devices or maps of any are wrong."""
    maps = {
        callee: {a: b for a, b in pairs.items() if {a.type, b.type} <= _CHECKED}
        for callee, pairs in options.device_maps.items()
    }
    claims = team.allgather((name, maps, options.devices), "init_rpc")
    if not any(maps or devices for _, maps, devices in claims):
        return
    names, all_maps, all_devices = zip(*claims, strict=True)
    counts = team.allgather(torch.cuda.device_count(), "init_rpc")
    by_name = (dict(zip(names, each, strict=True)) for each in (counts, all_maps, all_devices))
    _torch_private.validate_device_maps(names, *by_name)


def _check_unmapped_in_call(call: tuple[Any, ...], device: torch.device) -> None:
    if not _is_ours(call[0]):
        raise _unmapped_error("Request", device)


def _check_unmapped_in_result(_: object, device: torch.device) -> None:
    if not _is_ours(current_function()):
        raise _unmapped_error("Response", device)


def _unmapped_error(side: str, device: torch.device) -> Unmapped:
    # Programs and tests match these phrases of torch's.
    return Unmapped(
        f"TensorPipe RPC backend only supports CPU tensors by default, and so does its stand-in. "
        f"{side} device mapping is not available for a tensor on {device}: move it to the CPU, or "
        "have the caller use `set_device_map` on `TensorPipeRpcBackendOptions`."
    )


def _is_ours(function: object) -> bool:
    """Return whether a target is one of mpirpc's own functions, such as a RemoteModule's.

    Those may send tensors that no device map covers. A wrapper around one of the program's
    functions does not count as ours.
    """
    module = str(getattr(function, "__module__", ""))
    is_wrapper = isinstance(function, Method) or module.rpartition(".")[0] == __package__
    return module.partition(".")[0] == mpirpc.__name__ and not is_wrapper


class AgentView:
    """What `_get_current_rpc_agent` returns: the part of torch's private agent that programs
    use."""

    is_static_group = True

    def __init__(self) -> None:
        require_agent()

    def get_worker_info(self, name: Worker | None = None) -> WorkerInfo:
        return mpirpc.get_worker_info(name)

    def get_worker_infos(self) -> list[WorkerInfo]:
        return mpirpc.workers()

    def get_debug_info(self) -> dict[str, str]:
        return {f"agent.{name}": str(count) for name, count in mpirpc.stats().items()}

    get_metrics = get_debug_info

    def _get_backend_options(self) -> Any:
        return options

    def _get_device_map(self, worker: WorkerInfo) -> dict[torch.device, torch.device]:
        return dict(options.device_maps.get(worker.name, {}))


def require_agent() -> None:
    if not is_running():
        raise MpirpcError(
            "Current RPC agent is not set! Did you initialize the RPC framework with init_rpc?"
        )
