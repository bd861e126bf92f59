"""The process group: turns torch's calls, in each form that it makes them, into operations.

    Group.allreduce, ... --> an Operation (_operations.py) --> the queue (_queue.py) --> MPI
                       +---> Shortcut, for a blocking barrier or small sum ---^
    Group.send, recv ------> a Transfer (_transfers.py), which does not queue

Arguments are checked on the caller's thread, before anything is sent. A group has no lock of its
own: the queue and the transfers have theirs.
"""

# One method here stands for several overloads in torch's stubs.
# mypy: disable-error-code="override,assignment"

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from mpirpc._mpi import library
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer import collectives, p2p
from mpirpc._mpi.transfer.agreement import CallSummary, Rider, rider_for
from mpirpc._mpi.transfer.collectives import Collectives
from mpirpc._mpi.transfer.failures import is_interruption
from mpirpc._process import interrupts
from mpirpc.distributed import _operations as operations
from mpirpc.distributed._access import TensorAccess
from mpirpc.distributed._operations import Operation
from mpirpc.distributed._queue import GroupState, OperationQueue, QueuedWork
from mpirpc.distributed._reductions import NATIVE
from mpirpc.distributed._torch_private import PythonGroup, is_profiling
from mpirpc.distributed._transfers import Transfer, Transfers
from mpirpc.distributed._work import Batch, Work, profile, seconds_of
from mpirpc.errors import MpirpcError

Tensors = Tensor | Sequence[Tensor]
TensorLists = Sequence[Tensor] | Sequence[Sequence[Tensor]]
_P = ParamSpec("_P")
_R = TypeVar("_R")

_DONE = Work("", [])  # what a blocking call returns if it has run on the caller's thread
_DONE.finish()

_NO_TIMEOUT = dist.BarrierOptions().timeout  # how torch's options say "use the group's"
_SUM = dist.ReduceOp.SUM

_open: dict[Group, None] = {}  # the groups that have not been shut down, oldest first


class _CollectiveOptions(Protocol):
    """The fields that we read from torch's classes of options. No one class has them all."""

    asyncOp: bool
    timeout: timedelta
    rootRank: int
    reduceOp: dist.ReduceOp


def _operation(
    method: Callable[Concatenate[Group, _P], _R],
) -> Callable[Concatenate[Group, _P], _R]:
    """Decorate a method so that the group fails if the call is interrupted.

    That holds even if nothing has been sent yet. The program cannot tell how far the call got, and
    its next call might pair with the other ranks' side of this one.
    """

    @functools.wraps(method)
    def operation(group: Group, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return method(group, *args, **kwargs)
        except BaseException as error:
            if group._closed or not is_interruption(error):
                raise
            ours = group._state.fail(method.__name__, error)
            raise ours from ours.__cause__

    return operation


class Group(PythonGroup):
    """A process group on a team of its own. The methods with torch's names are called by torch."""

    def __init__(
        self,
        backend: str,
        team: Team,
        store: dist.Store,
        after_shutdown: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(team.rank, team.size)  # type: ignore[call-arg]
        self._backend, self._team, self._store = backend, team, store
        self._after_shutdown = after_shutdown
        self._who = f"rank {team.job_ranks[team.rank]}"  # begins every error's message
        self._transport = Collectives(team)
        self._state = GroupState(self._transport, self._who)
        self._queue = OperationQueue(self._transport, self._state)
        self._transfers = Transfers(team, self._state, self._transport.notices)
        compares_shapes = dist.get_debug_level() == dist.DebugLevel.DETAIL
        self._describe = operations.by_shape if compares_shapes else operations.by_size
        self._shortcut = Shortcut(self._queue, self._transport, enabled=not compares_shapes)
        # The handles of the operations since `start_batch`, or None if no batch is open.
        self._batch: list[Work] | None = None
        self._closed = False
        _open[self] = None
        interrupts.install()  # so that a handler's exception can be told from a bad argument
        library.before_finalize(_shut_down_all)

    def getBackendName(self) -> str:
        return self._backend

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._team.timeout = seconds_of(timeout)

    def shutdown(self) -> None:
        if self._closed:
            return
        self._queue.close()
        self._closed, self._shortcut.enabled = True, False
        del _open[self]
        self._transfers.close(deliver=not self._transport.aborted)
        clean = (
            not (self._state.failure or self._transport.notices.has_any) and self._transfers.clean
        )
        self._team.close(clean and not p2p.has_unreceived(self._team))
        if self._after_shutdown is not None:
            self._after_shutdown()

    def abort(self) -> None:
        self._transport.aborted = True
        self.shutdown()

    @_operation
    def barrier(self, opts: object = None, **named: object) -> Work:
        if type(opts) is c10d.BarrierOptions and self._shortcut.barrier(opts):
            return _DONE
        given = _options(c10d.BarrierOptions, [opts], named)
        return self._launch(operations.barrier(), given)

    @_operation
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier whose timeout names all missing ranks, whatever `wait_all_ranks` says."""
        opts = _options(c10d.BarrierOptions, [timeout], {})
        opts.asyncOp = False
        self._launch(operations.barrier("monitored_barrier"), opts)

    @_operation
    def broadcast(self, tensors: Tensors, *options: object, **named: object) -> Work:
        opts = _options(c10d.BroadcastOptions, options, named)
        return self._launch(
            operations.broadcast(self._transport, _only(tensors), opts.rootRank), opts
        )

    @_operation
    def allreduce(
        self, tensors: Tensors, opts: object = None, *options: object, **named: object
    ) -> Work:
        if type(opts) is c10d.AllreduceOptions and self._shortcut.all_reduce(tensors, opts):
            return _DONE
        given = _options(c10d.AllreduceOptions, [opts, *options], named)
        operation = operations.all_reduce(self._transport, _only(tensors), given.reduceOp)
        return self._launch(operation, given)

    @_operation
    def allreduce_coalesced(
        self, tensors: Sequence[Tensor], *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.AllreduceCoalescedOptions, options, named)
        parts = [operations.all_reduce(self._transport, each, opts.reduceOp) for each in tensors]
        return self._launch(operations.in_sequence("all_reduce", parts), opts)

    @_operation
    def reduce(self, tensors: Tensors, *options: object, **named: object) -> Work:
        opts = _options(c10d.ReduceOptions, options, named)
        operation = operations.reduce(self._transport, _only(tensors), opts.reduceOp, opts.rootRank)
        return self._launch(operation, opts)

    @_operation
    def allgather(
        self, outputs: TensorLists, inputs: Tensors, *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.AllgatherOptions, options, named)
        return self._launch(
            operations.all_gather(self._transport, _list(outputs), _only(inputs)), opts
        )

    @_operation
    def allgather_coalesced(
        self,
        by_rank: Sequence[Sequence[Tensor]],
        inputs: Sequence[Tensor],
        *options: object,
        **named: object,
    ) -> Work:
        opts = _options(c10d.AllgatherOptions, options, named)
        if any(len(outputs) != len(inputs) for outputs in by_rank):
            raise ValueError(f"all_gather: each rank's list needs {len(inputs)} tensors")
        parts = [
            operations.all_gather(self._transport, [outputs[at] for outputs in by_rank], tensor)
            for at, tensor in enumerate(inputs)
        ]
        operation = operations.in_sequence("all_gather", parts)
        operation.outputs = [tensor for outputs in by_rank for tensor in outputs]
        return self._launch(operation, opts)

    @_operation
    def all_gather_single(
        self, output: Tensor, input: Tensor, *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.AllgatherOptions, options, named)
        return self._launch(operations.all_gather_single(self._transport, output, input), opts)

    @_operation
    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.AllgatherOptions, options, named)
        pairs = zip(outputs, inputs, strict=True)
        parts = [operations.all_gather_single(self._transport, *pair) for pair in pairs]
        return self._launch(operations.in_sequence("all_gather", parts), opts)

    @_operation
    def gather(
        self, outputs: TensorLists, inputs: Tensors, *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.GatherOptions, options, named)
        operation = operations.gather(self._transport, _list(outputs), _only(inputs), opts.rootRank)
        return self._launch(operation, opts)

    @_operation
    def scatter(
        self, outputs: Tensors, inputs: TensorLists, *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.ScatterOptions, options, named)
        operation = operations.scatter(
            self._transport, _only(outputs), _list(inputs), opts.rootRank
        )
        return self._launch(operation, opts)

    @_operation
    def reduce_scatter(
        self, outputs: Tensors, inputs: TensorLists, *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.ReduceScatterOptions, options, named)
        output, op = _only(outputs), opts.reduceOp
        return self._launch(
            operations.reduce_scatter(self._transport, output, _list(inputs), op), opts
        )

    @_operation
    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.ReduceScatterOptions, options, named)
        operation = operations.reduce_scatter_single(self._transport, output, input, opts.reduceOp)
        return self._launch(operation, opts)

    @_operation
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.ReduceScatterOptions, options, named)
        parts = [
            operations.reduce_scatter_single(self._transport, output, tensor, opts.reduceOp)
            for output, tensor in zip(outputs, inputs, strict=True)
        ]
        return self._launch(operations.in_sequence("reduce_scatter", parts), opts)

    @_operation
    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *options: object, **named: object
    ) -> Work:
        opts = _options(c10d.AllToAllOptions, options, named)
        return self._launch(operations.all_to_all(self._transport, outputs, inputs), opts)

    @_operation
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *options: object,
        **named: object,
    ) -> Work:
        opts = _options(c10d.AllToAllOptions, options, named)
        operation = operations.all_to_all_single(
            self._transport, output, input, output_split_sizes, input_split_sizes
        )
        return self._launch(operation, opts)

    # The names that torch used before 2.13.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @_operation
    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._transfer("send", _only(tensors), dstRank, tag)

    @_operation
    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._transfer("recv", _only(tensors), srcRank, tag)

    @_operation
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._transfer("recvAnySource", _only(tensors), None, tag)

    def collectives_entered(self) -> int:
        return self._team.collectives

    def start_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Work:
        works, self._batch = self._batch or [], None
        return Batch(f"{self._who}: a batch of operations", works)

    def _launch(self, operation: Operation, opts: _CollectiveOptions) -> Work:
        """Run the operation now, if the call blocks and the queue is idle, or else queue it."""
        name = operation.name
        self._check_open(name)
        access = TensorAccess(name, [*operation.inputs, *operation.outputs])
        summary = operation.summarize(self._describe)  # now, before the program changes a shape
        action = functools.partial(self._run, operation, summary, access, seconds_of(opts.timeout))
        blocking, profiling, queue = not opts.asyncOp, is_profiling(), self._queue
        if blocking and not (profiling or queue.entries or queue.is_busy):
            queue.run(name, action)
            return _DONE
        end_profile = profile(f"{self._backend}:{name}", operation.inputs) if profiling else None
        work = QueuedWork(f"{self._who}: {name}", operation.outputs, access.device, end_profile)
        queue.submit(name, action, work)
        if blocking:
            work.wait()
        elif self._batch is not None:
            self._batch.append(work)
        return work

    def _run(
        self,
        operation: Operation,
        summary: CallSummary,
        access: TensorAccess,
        timeout: float | None,
    ) -> None:
        """Carry out the operation. The queue calls this when its turn has come."""
        name, transport = operation.name, self._transport
        transport.begin(name, summary, timeout, access.lent)
        if not (operation.inputs or operation.outputs):
            return transport.agree()
        transport.notices.check(name)  # a rank that has given up may never finish its part
        if not operation.agrees_itself:
            transport.agree()
            access.lent.clear()  # `run` lends again what MPI is to use
            # A rank that has given up may still have receives posted, into tensors that its
            # program is using again. Sending now would overwrite them.
            transport.notices.check(name)
        with access.after_stream():
            operation.run(access)
            transport.notices.check(name)
            transport.end()
            access.finish(f"{self._who}: {name}")

    def _transfer(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Work:
        self._check_open(name)
        if peer is not None and not 0 <= operator.index(peer) < self._team.size:
            raise ValueError(f"{name}: there is no rank {peer} in a group of {self._team.size}")
        if not 0 <= operator.index(tag) <= p2p.highest_tag():
            raise ValueError(
                f"{name}: tags go from 0 to {p2p.highest_tag()} in this MPI, not {tag}"
            )
        end_profile = profile(f"{self._backend}:{name}", [tensor]) if is_profiling() else None
        transfer = Transfer(self._transfers, tensor, peer, tag, name == "send", end_profile)
        self._transfers.add(transfer)
        if self._batch is not None:
            self._batch.append(transfer)
        return transfer

    def _check_open(self, name: str) -> None:
        if self._closed:
            raise MpirpcError(f"{self._who}: cannot run {name} on a group that was destroyed")


def _shut_down_all() -> None:
    for group in reversed(list(_open)):
        group.shutdown()


def _options(kind: type, given: Sequence[object], named: dict[str, object]) -> _CollectiveOptions:
    """Return the call's options as an object of torch's class `kind`.

    torch passes such an object. A program that calls the group directly may instead pass a root, a
    ReduceOp and a timeout, which are told apart by their types.
    """
    opts: Any = named.get("opts", given[0] if given else None)
    if hasattr(opts, "asyncOp"):
        return opts
    opts = kind()
    for value in (*given, *named.values()):
        if isinstance(value, timedelta):
            opts.timeout = value
        elif isinstance(value, int):
            opts.rootRank = value
        elif value is not None:
            opts.reduceOp = value
    return opts


def _only(tensors: Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"this backend takes one tensor per rank and call, not {len(tensors)}")
    return tensors[0]


def _list(tensors: Any) -> Sequence[Tensor]:
    """Return a list of one tensor for each rank. torch wraps it in another list; others may not."""
    return list(tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors)


class Shortcut:
    """Runs the blocking barrier and the small blocking sum in the fewest Python calls.

    Such a call takes half the time that it would as an `Operation`. It makes the same calls to MPI,
    so ranks need not agree on whether they take the shortcut. Each method returns True if it has
    run the collective, and False if it has done nothing because the call does not qualify.
    """

    def __init__(self, queue: OperationQueue, transport: Collectives, enabled: bool) -> None:
        self.enabled = enabled
        self._queue, self._transport = queue, transport
        self._plan_of = functools.lru_cache(maxsize=64)(_plan_of_sum)

    def barrier(self, opts: c10d.BarrierOptions) -> bool:
        if opts.asyncOp or not self.enabled or is_profiling() or opts.timeout != _NO_TIMEOUT:
            return False
        if self._queue.entries or self._queue.is_busy:
            return False
        self._queue.run("barrier", self._transport.begin_barrier)
        return True

    def all_reduce(
        self, tensors: torch.Tensor | Sequence[torch.Tensor], opts: c10d.AllreduceOptions
    ) -> bool:
        if opts.asyncOp or type(tensors) is not list or len(tensors) != 1:
            return False
        tensor, queue = tensors[0], self._queue
        if not (
            type(tensor) is torch.Tensor
            and (dtype := tensor.dtype) in NATIVE
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and (length := tensor.nbytes) <= collectives.SMALL_BYTES
            # `is_freed` without the call: a freed tensor's address is just its offset, and no dtype
            # here has more than 8 bytes.
            and (address := tensor.data_ptr()) > tensor.storage_offset() * 8
            and opts.reduceOp == _SUM
            and opts.timeout == _NO_TIMEOUT
            and self.enabled
            and not is_profiling()
            and not (queue.entries or queue.is_busy)
        ):
            return False
        plan = self._plan_of(dtype, length)
        queue.run("all_reduce", self._transport.sum_small, tensor, address, length, plan)
        return True


def _plan_of_sum(
    dtype: torch.dtype, length: int
) -> tuple[CallSummary, Rider | None, library.Datatype]:
    """Return what `sum_small` needs to know about a sum of `length` bytes."""
    name, _ = NATIVE[dtype]
    summary = operations.summary_of_sum(length // dtype.itemsize, dtype)
    return summary, rider_for(name, length), getattr(library.start(), name)
