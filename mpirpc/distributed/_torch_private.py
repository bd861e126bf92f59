"""Every private name of torch that the backend uses or overrides.

`tests/unit/distributed/test_torch_private.py` fails when torch changes one.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled
# What `split_group` gives a rank that is in none of its groups.
NOT_IN_SPLIT: Any = dist.GroupMember.NON_GROUP_MEMBER if torch.__version__ >= "2.14" else None


def start_profiler_range(name: str, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Open a range that records the tensors' shapes. The function returned ends it anywhere."""
    handle = torch.autograd._record_function_with_args_enter(name, *tensors)
    ended: torch.futures.Future[None] = torch.futures.Future()
    with torch._C.DisableTorchFunctionSubclass():
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(handle, ended)
    return lambda: ended.set_result(None)


def scale_of(op: dist.ReduceOp) -> float | torch.Tensor:
    """Return the factor of a PREMUL_SUM."""
    return op.__getstate__()[1]  # type: ignore[index]


def supply_mpi_backend(
    open_store: Callable[[str, int, int, timedelta], dist.Store],
    make_group: Callable[[dist.Store, Sequence[int], int, int, timedelta], dist.ProcessGroup],
) -> None:
    """Stand in for the `ProcessGroupMPI` that a torch built with MPI has.

    torch calls `ProcessGroupMPI.create` with nothing but the ranks, and gives the default group a
    store that cannot be used. We also need a store, the timeout and the group's name. So the
    function that calls `create` is wrapped too: the wrapper supplies the store, and leaves its own
    arguments in a thread-local for `create` to find.
    """
    c10d: Any = distributed_c10d
    new_group = c10d._new_process_group_helper
    signature = inspect.signature(new_group)
    call = threading.local()

    @functools.wraps(new_group)
    def new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        given = call.arguments = signature.bind(*args, **kwargs).arguments
        try:
            if given["backend"] == dist.Backend.MPI and not dist.is_initialized():
                # `init_process_group` passes none of these on, so they are read from its frame.
                init = _variables_of(c10d.init_process_group)
                method, rank = init.get("init_method") or "", init.get("rank", -1)
                size = init.get("world_size", -1)
                given["store"] = open_store(method, rank, size, given["timeout"])
            return new_group(**given)
        except BaseException:
            # torch names groups by counting them. Ranks on which this start succeeds count from 0
            # again when they destroy the group, so this rank must too.
            if not dist.is_initialized():
                c10d._world.group_count = 0
            raise
        finally:
            del call.arguments

    class ProcessGroupMPI:
        @staticmethod
        def create(ranks: Sequence[int]) -> dist.ProcessGroup:
            given = call.arguments
            store = dist.PrefixStore(f"{given['group_name']}/", given["store"])
            rank, size = given["group_rank"], given["group_size"]
            return make_group(store, ranks, rank, size, given["timeout"])

    c10d._new_process_group_helper = new_process_group_helper
    c10d.ProcessGroupMPI = ProcessGroupMPI
    c10d._MPI_AVAILABLE = True


def allow_mixing(ours: Sequence[str], url: str) -> None:
    """Make a backend such as "cpu:mpi,cuda:nccl" work, with `url` as its default init method.

    torch makes a group's backends one after another. Once one of them turns out to be a whole
    group, as ours is, torch uses that group and drops the rest. So we reorder the list to have ours
    made last, and ours then takes over the others, which it gets from `group_being_made`.
    """
    c10d: Any = distributed_c10d
    new_group, rendezvous = c10d._new_process_group_helper, c10d.rendezvous
    signature = inspect.signature(new_group)

    def is_own_entry(entry: str) -> bool:
        return entry.partition(":")[2] in ours

    @functools.wraps(new_group)
    def new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        backend = given["backend"]
        entries = str(backend).split(",")
        if not any(map(is_own_entry, entries)):
            return new_group(**given)
        given["backend"] = ",".join(sorted(entries, key=is_own_entry))
        group, store = new_group(**given)
        if store is not None:
            c10d._world.pg_map[group] = backend, store  # what `get_backend` gives
        return group, store

    @functools.wraps(rendezvous)
    def meet(given: str, *args: Any, **kwargs: Any) -> Any:
        entries = str(sys._getframe(1).f_locals.get("backend")).split(",")
        is_mixed = given == "env://" and any(map(is_own_entry, entries))
        return rendezvous(url if is_mixed else given, *args, **kwargs)

    c10d._new_process_group_helper, c10d.rendezvous = new_process_group_helper, meet


@contextlib.contextmanager
def naming_groups(name: str) -> Iterator[None]:
    """Give this name to the group that the block makes, and leave torch's count of groups alone."""
    c10d: Any = distributed_c10d
    original, c10d._process_group_name = c10d._process_group_name, lambda *_, **__: name
    try:
        yield
    finally:
        c10d._process_group_name = original


def group_being_made() -> tuple[dist.ProcessGroup, set[str]]:
    """Return the group that torch is building, and the device types of its backends so far."""
    group = _variables_of(distributed_c10d._new_process_group_helper)["pg"]
    return group, {device.type for device in group._device_types}


def _variables_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the local variables of the innermost running call of one of torch's functions."""
    code = inspect.unwrap(function).__code__
    stack = traceback.walk_stack(sys._getframe())
    return next(frame for frame, _ in stack if frame.f_code is code).f_locals


def before_each_batch(prepare: Callable[[Sequence[dist.P2POp]], object]) -> None:
    """Have `batch_isend_irecv` call `prepare` first.

    We wrap the check that it begins with. Replacing the function itself would miss the programs and
    libraries that have already imported it by name.
    """
    c10d: Any = distributed_c10d
    check = c10d._check_p2p_op_list

    @functools.wraps(check)
    def check_and_prepare(operations: Sequence[dist.P2POp]) -> None:
        check(operations)
        prepare(operations)

    c10d._check_p2p_op_list = check_and_prepare


def at_end_of_init(callback: Callable[[], object]) -> None:
    """Have `init_process_group` call `callback` once it has set the default group.

    We wrap the question that it ends with, for the reason given in `before_each_batch`.
    """
    c10d: Any = distributed_c10d
    ask, init = c10d._is_barrier_after_init, inspect.unwrap(c10d.init_process_group).__code__

    @functools.wraps(ask)
    def call_and_ask() -> int:
        if sys._getframe(1).f_code is init:
            callback()
        return int(ask())

    c10d._is_barrier_after_init = call_and_ask


def hide_from_compiler(cls: type) -> None:
    """Have torch.compile skip the class's methods and all that they call, as it skips C++ ones.

    `torch.compiler.disable` would take seconds to import, and microseconds on each call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in filter(inspect.isfunction, vars(cls).values()):
        frames.set_code_exec_strategy(method.__code__, skip)
        method._torchdynamo_disable = True  # type: ignore[attr-defined]


class PythonWork(dist.Work):
    """A `Work` written in Python, with the private method that `dist.recv` calls."""

    def __init_subclass__(cls) -> None:
        hide_from_compiler(cls)

    def _source_rank(self) -> int:
        return self.source_rank()


class PythonGroup(dist.ProcessGroup):
    """A `ProcessGroup` written in Python.

    torch's own group passes many questions on to its C++ backends. This group has none, and so
    answers them itself.
    """

    supports_splitting = supports_coalescing = supports_time_estimate = False
    _name = _description = ""

    def __init_subclass__(cls) -> None:
        hide_from_compiler(cls)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> Any:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    _set_group_name, group_name = setGroupName, property(getGroupName)
    _set_group_desc, group_desc = setGroupDesc, property(getGroupDesc)  # type: ignore[assignment]

    @property
    def _device_types(self) -> list[torch.device]:
        accelerator = torch.accelerator.current_accelerator()  # of the build; this starts nothing
        return [torch.device("cpu"), *([accelerator] if accelerator else [])]

    def _get_sequence_number_for_group(self) -> int:
        return self.collectives_entered()

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_batch()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.end_batch()

    def _allgather_base(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self.reduce_scatter_single(*args, **kwargs)

    def collectives_entered(self) -> int:
        raise NotImplementedError

    def start_batch(self) -> None:
        raise NotImplementedError

    def end_batch(self) -> dist.Work:
        raise NotImplementedError


class SharesDevices:
    """A mixin that passes torch's private calls for the devices in `other_types` on to `others`.

    It must come before PythonGroup among a class's bases.
    """

    others: Any
    other_types: set[str]

    def setGroupName(self: Any, name: str) -> None:
        self._name = name
        self.others._set_group_name(name)

    def setGroupDesc(self: Any, description: str) -> None:
        self._description = description
        self.others._set_group_desc(description)

    _set_group_name, _set_group_desc = setGroupName, setGroupDesc

    def _get_backend(self, device: torch.device) -> Any:
        return self.others._get_backend(device) if device.type in self.other_types else self

    def _start_coalescing(self: Any, device: torch.device) -> None:
        if device.type in self.other_types:
            return self.others._start_coalescing(device)
        return self.start_batch()

    def _end_coalescing(self: Any, device: torch.device) -> dist.Work:
        if device.type in self.other_types:
            return self.others._end_coalescing(device)
        return self.end_batch()
