"""Each collective as an `Operation`: its checked arguments, and a function that runs it later.

The functions here have the names of the collectives. They run on the caller's thread, where a bad
argument raises before anything is sent. An operation's `run` may come later and on another thread.
It gets the tensors' memory from a `TensorAccess`, and hands it to the transport.

The ranks first compare a `CallSummary` of their calls. It has each tensor's dtype and number of
elements, or under TORCH_DISTRIBUTED_DEBUG=DETAIL its shape. Two forms of a collective that exchange
the same messages, such as `all_gather` and `all_gather_single`, have the same summary.

This file has no state and no lock.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from mpirpc._memory.views import bytes_of, pieces
from mpirpc._mpi.transfer import collectives
from mpirpc._mpi.transfer.agreement import WORD_BYTES, CallSummary, rider_for
from mpirpc._mpi.transfer.collectives import Collectives
from mpirpc.distributed import _torch_private
from mpirpc.distributed._access import TensorAccess
from mpirpc.distributed._reductions import reducer_for

Describe = Callable[[Tensor], str]  # what the ranks must agree on about a tensor


def by_size(tensor: Tensor) -> str:
    return by_shape(tensor) if tensor.is_sparse else _elements(tensor.numel(), tensor.dtype)


def by_shape(tensor: Tensor) -> str:
    text = f"{tensor.dtype} of shape {list(tensor.shape)}"
    return f"{text} with {tensor.sparse_dim()} sparse dimensions" if tensor.is_sparse else text


@functools.lru_cache(maxsize=256)
def _elements(count: int, dtype: torch.dtype) -> str:
    return f"{count} of {dtype}"


def summary_of_sum(count: int, dtype: torch.dtype) -> CallSummary:
    """Return what `all_reduce` gives as the summary of a SUM of so many elements."""
    return _summary("all_reduce", ", op=SUM", _elements(count, dtype))


@dataclass(slots=True)
class Operation:
    """A collective that is ready to run.

    The group has the ranks agree on the call before `run`, unless `run` does that itself, so that
    its data can ride in the same MPI operation.
    """

    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    run: Callable[[TensorAccess], None]
    summarize: Callable[[Describe], CallSummary]
    agrees_itself: bool = False


def in_sequence(name: str, parts: Sequence[Operation]) -> Operation:
    """Return a coalesced collective, which runs its parts one after the other."""

    def run(access: TensorAccess) -> None:
        for part in parts:
            access.lent.clear()  # or each part would check the tensors of all before it
            part.run(access)

    inputs = [tensor for part in parts for tensor in part.inputs]
    outputs = [tensor for part in parts for tensor in part.outputs]
    return Operation(
        name,
        inputs,
        outputs,
        run,
        lambda show: CallSummary(", ".join(part.summarize(show).call for part in parts)),
    )


def barrier(name: str = "barrier") -> Operation:
    """Return an operation that does nothing after the ranks have agreed on it."""
    return Operation(name, [], [], lambda _: None, lambda _: collectives.BARRIER)


def broadcast(transport: Collectives, tensor: Tensor, root: int) -> Operation:
    _check_root(transport, "broadcast", root)
    rides = tensor.layout is torch.strided and 0 < tensor.nbytes <= WORD_BYTES

    def run(access: TensorAccess) -> None:
        is_root = transport.rank == root
        buffer = access.read(tensor, host=True) if is_root else access.write(tensor, host=True)
        if not rides:
            transport.broadcast(buffer, root)
        elif is_root:
            transport.agree_and_join(buffer, 0, len(buffer))
        else:
            buffer[:] = transport.agree_and_join(b"", 0, len(buffer))

    summarize = _summarizer("broadcast", [tensor], f", root={root}")
    return Operation("broadcast", [tensor], [tensor], run, summarize, agrees_itself=rides)


def all_reduce(transport: Collectives, tensor: Tensor, op: dist.ReduceOp) -> Operation:
    reducer = reducer_for(op, tensor.dtype)
    if tensor.is_sparse and reducer.op not in ("SUM", "AVG"):
        raise ValueError(f"all_reduce of a sparse tensor takes SUM or AVG, not {reducer.op}")
    length = tensor.nbytes if tensor.layout is torch.strided else 0
    rider = None
    if reducer.native and reducer.op in ("SUM", "AVG"):
        rider = rider_for(reducer.native[0], length)
    # Another reduction rides in the tally if the values of all ranks fit in it, side by side.
    rides_whole = 0 < length * transport.size <= WORD_BYTES and reducer.op != "PREMUL_SUM"

    def run(access: TensorAccess) -> None:
        if rider is not None:
            transport.agree_and_sum(buffer := access.update(tensor, host=True), rider)
            reducer.finish_native(buffer, transport.size)
        elif rides_whole:
            buffer = access.update(tensor, host=True)
            joined = transport.agree_and_join(
                buffer, transport.rank * length, transport.size * length
            )
            reducer.fold(buffer, pieces(joined, length), transport.size)
        elif tensor.is_sparse:
            _sum_sparse(transport, access, tensor, average=reducer.op == "AVG")
        else:
            buffer = access.update(tensor, host=True)
            if reducer.op == "PREMUL_SUM":
                buffer[:] = _contribution(access, tensor, op)
            transport.allreduce(buffer, reducer)

    summarize = _summarizer("all_reduce", [tensor], f", op={reducer.op}")
    rides = rider is not None or rides_whole
    return Operation("all_reduce", [tensor], [tensor], run, summarize, agrees_itself=rides)


def _sum_sparse(
    transport: Collectives, access: TensorAccess, tensor: Tensor, average: bool
) -> None:
    """All-reduce a sparse tensor: gather every rank's indices and values, and coalesce them."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        mine = tensor.coalesce()
        count = access.copy(torch.tensor([mine.values().shape[0]], device="cpu"))
        counts = access.copy(count.expand(transport.size))
        transport.allgather(bytes_of(count), bytes_of(counts))
        gathered = []
        for part in (mine.indices().T, mine.values()):
            joined = access.allocate((int(counts.sum()), *part.shape[1:]), part)
            blocks = [*map(bytes_of, joined.split(counts.tolist()))]
            transport.allgather_blocks(bytes_of(access.copy(part)), blocks)
            gathered.append(joined.to(tensor.device, copy=True))
        indices, values = gathered
        total = torch.sparse_coo_tensor(
            indices.T, values, tensor.shape, device=tensor.device, check_invariants=True
        ).coalesce()
        if average:
            total.div_(transport.size, rounding_mode=None if _is_inexact(total) else "trunc")
        tensor.copy_(total)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def reduce(transport: Collectives, tensor: Tensor, op: dist.ReduceOp, root: int) -> Operation:
    _check_root(transport, "reduce", root)
    reducer = reducer_for(op, tensor.dtype)

    def run(access: TensorAccess) -> None:
        if transport.rank != root:
            buffer = _contribution(access, tensor, op)
        else:
            buffer = access.update(tensor, host=True)
            if reducer.op == "PREMUL_SUM":
                buffer[:] = _contribution(access, tensor, op)
        transport.reduce(buffer, reducer, root)

    summarize = _summarizer("reduce", [tensor], f", op={reducer.op}, root={root}")
    return Operation("reduce", [tensor], [tensor], run, summarize)


def reduce_scatter(
    transport: Collectives, output: Tensor, inputs: Sequence[Tensor], op: dist.ReduceOp
) -> Operation:
    _check_list(transport, "reduce_scatter", inputs, output)
    reducer = reducer_for(op, output.dtype)

    def run(access: TensorAccess) -> None:
        blocks = [_contribution(access, tensor, op) for tensor in inputs]
        transport.reduce_scatter(blocks, access.write(output, host=True), reducer)

    summarize = _summarizer("reduce_scatter", inputs, f", op={reducer.op}")
    return Operation("reduce_scatter", inputs, [output], run, summarize)


def reduce_scatter_single(
    transport: Collectives, output: Tensor, joined: Tensor, op: dist.ReduceOp
) -> Operation:
    _check_joined(transport, "reduce_scatter", joined, output)
    reducer = reducer_for(op, output.dtype)

    def run(access: TensorAccess) -> None:
        if into := access.write(output, host=True):
            transport.reduce_scatter(
                pieces(_contribution(access, joined, op), len(into)), into, reducer
            )

    summarize = _summarizer("reduce_scatter", [output], f", op={reducer.op}")
    return Operation("reduce_scatter", [joined], [output], run, summarize)


def _contribution(access: TensorAccess, tensor: Tensor, op: dist.ReduceOp) -> memoryview:
    """Return this rank's input to a reduction: its values, times the factor of a PREMUL_SUM."""
    if op != dist.ReduceOp.PREMUL_SUM:
        return access.read(tensor, host=True)
    return bytes_of(access.copy(access.as_called(tensor).detach() * _torch_private.scale_of(op)))


def all_gather(transport: Collectives, outputs: Sequence[Tensor], tensor: Tensor) -> Operation:
    _check_list(transport, "all_gather", outputs, tensor)
    length = tensor.nbytes
    is_small = 0 < length <= collectives.SMALL_BYTES and all(t.nbytes == length for t in outputs)

    def run(access: TensorAccess) -> None:
        if is_small and not transport.relays:
            own = access.as_called(tensor)
            joined = bytes_of(access.allocate((transport.size, own.numel()), own))
            transport.allgather(access.read(tensor, host=True), joined)
            for output, block in zip(outputs, pieces(joined, length), strict=True):
                access.write(output, host=True)[:] = block
        else:
            blocks = [*map(access.write, outputs)]
            transport.allgather_blocks(access.read(tensor), blocks)

    # The summary shows this rank's input in place of its own output. Otherwise nothing would
    # compare the input's shape with what the other ranks expect.
    shown = [tensor if rank == transport.rank else each for rank, each in enumerate(outputs)]
    return Operation("all_gather", [tensor], outputs, run, _summarizer("all_gather", shown))


def all_gather_single(transport: Collectives, joined: Tensor, tensor: Tensor) -> Operation:
    _check_joined(transport, "all_gather", joined, tensor)

    def run(access: TensorAccess) -> None:
        part, whole = access.as_called(tensor), access.as_called(joined)
        # A small one is a collective of MPI's own, which is never given a GPU's pointers.
        host = part.nbytes <= collectives.SMALL_BYTES
        into = access.write(joined, host=host)
        in_place = part.data_ptr() == whole.data_ptr() + transport.rank * part.nbytes
        mine = (
            access.read(tensor, host=host)
            if in_place
            else _read_without_overlap(access, tensor, joined, host)
        )
        transport.allgather(mine, into)

    return Operation("all_gather", [tensor], [joined], run, _summarizer("all_gather", [tensor]))


def gather(
    transport: Collectives, outputs: Sequence[Tensor], tensor: Tensor, root: int
) -> Operation:
    _check_root(transport, "gather", root)
    if transport.rank == root:
        _check_list(transport, "gather", outputs, tensor)
    receives = dict(enumerate(outputs)) if transport.rank == root else {}

    def move(sources: list[memoryview], targets: list[memoryview]) -> None:
        transport.gather(sources[0], targets, root)

    return _exchange(transport, move, "gather", root, sends={root: tensor}, receives=receives)


def scatter(
    transport: Collectives, output: Tensor, inputs: Sequence[Tensor], root: int
) -> Operation:
    _check_root(transport, "scatter", root)
    if transport.rank == root:
        _check_list(transport, "scatter", inputs, output)
    sends = dict(enumerate(inputs)) if transport.rank == root else {}

    def move(sources: list[memoryview], targets: list[memoryview]) -> None:
        transport.scatter(sources, targets[0], root)

    return _exchange(transport, move, "scatter", root, sends=sends, receives={root: output})


def all_to_all(
    transport: Collectives, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Operation:
    _check_count(transport, "all_to_all", outputs)
    _check_list(transport, "all_to_all", inputs, outputs[transport.rank])
    sends, receives = dict(enumerate(inputs)), dict(enumerate(outputs))
    return _exchange(
        transport, transport.all_to_all, "all_to_all", root=None, sends=sends, receives=receives
    )


def _exchange(
    transport: Collectives,
    move: Callable[[list[memoryview], list[memoryview]], None],
    name: str,
    root: int | None,
    sends: Mapping[int, Tensor],
    receives: Mapping[int, Tensor],
) -> Operation:
    """Return an operation that sends tensors to some ranks, and receives tensors from some.

    `move(sources, targets)` moves their bytes.
    An input that starts where an output does is copied first, or it could be overwritten unsent.
    """

    def run(access: TensorAccess) -> None:
        written = {access.as_called(each).data_ptr() for each in receives.values()}
        sources = [
            bytes_of(access.copy(each)) if each.data_ptr() in written else access.read(each)
            for each in map(access.as_called, sends.values())
        ]
        move(sources, [*map(access.write, receives.values())])

    def summarize(show: Describe) -> CallSummary:
        show = by_size if root is None else show  # an all-to-all may change its blocks' shapes
        return CallSummary(
            f"{name}()" if root is None else f"{name}(root={root})",
            transport.rank,
            sends={peer: show(each) for peer, each in sends.items() if each.numel()},
            receives={peer: show(each) for peer, each in receives.items() if each.numel()},
        )

    return Operation(name, list(sends.values()), list(receives.values()), run, summarize)


def all_to_all_single(
    transport: Collectives,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
) -> Operation:
    name = "all_to_all"
    _check_dtypes(name, [output], tensor)
    sent, received = (
        _counts(transport, tensor, input_splits),
        _counts(transport, output, output_splits),
    )
    if sent[transport.rank] != received[transport.rank]:
        raise ValueError(
            f"{name}: rank {transport.rank} sends itself {sent[transport.rank]} elements, "
            f"but expects {received[transport.rank]}"
        )

    itemsize = tensor.itemsize

    def cut(buffer: memoryview, counts: list[int]) -> list[memoryview]:
        edges = [0, *itertools.accumulate(count * itemsize for count in counts)]
        return [buffer[start:end] for start, end in itertools.pairwise(edges)]

    def run(access: TensorAccess) -> None:
        source = _read_without_overlap(access, tensor, output)
        transport.all_to_all(cut(source, sent), cut(access.write(output), received))

    def blocks(counts: list[int]) -> dict[int, str]:
        return {peer: _elements(count, tensor.dtype) for peer, count in enumerate(counts) if count}

    def summarize(_: Describe) -> CallSummary:
        return CallSummary(f"{name}()", transport.rank, blocks(sent), blocks(received))

    return Operation(name, [tensor], [output], run, summarize)


def _counts(transport: Collectives, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    """Return how many elements of the tensor belong to each rank. No splits means equal ones."""
    rows = tensor.shape[0] if tensor.dim() else 1
    splits = [int(split) for split in splits] or [rows // transport.size] * transport.size
    if len(splits) != transport.size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(
            f"all_to_all: cannot split {rows} rows as {splits} over {transport.size} ranks"
        )
    return [split * math.prod(tensor.shape[1:]) for split in splits]


def _read_without_overlap(
    access: TensorAccess, tensor: Tensor, output: Tensor, host: bool = False
) -> memoryview:
    """Return the bytes of the tensor's values, from a copy if they overlap `output`."""
    tensor, output = access.as_called(tensor), access.as_called(output)
    distance = tensor.data_ptr() - output.data_ptr()
    overlaps = -tensor.nbytes < distance < output.nbytes
    return bytes_of(access.copy(tensor)) if overlaps else access.read(tensor, host=host)


def _summarizer(
    name: str, tensors: Sequence[Tensor], arguments: str = ""
) -> Callable[[Describe], CallSummary]:
    """Return the `summarize` of a collective whose tensors must be alike on every rank.

    `tensors` is one tensor, or a block for each rank. If all blocks are alike, only one is shown.
    """

    def summarize(show: Describe) -> CallSummary:
        return _summary(name, arguments, *map(show, tensors))

    return summarize


@functools.lru_cache(maxsize=256)
def _summary(name: str, arguments: str, *tensors: str) -> CallSummary:
    shown = tensors[0] if len(set(tensors)) == 1 else ", ".join(tensors)
    return CallSummary(f"{name}({shown}{arguments})")


def _check_root(transport: Collectives, name: str, root: int) -> None:
    if not 0 <= root < transport.size:
        raise ValueError(f"{name}: invalid root rank {root} in a group of {transport.size}")


def _check_count(transport: Collectives, name: str, tensors: Sequence[Tensor]) -> None:
    if len(tensors) != transport.size:
        raise ValueError(f"{name} needs {transport.size} tensors, one per rank, not {len(tensors)}")


def _check_dtypes(name: str, tensors: Sequence[Tensor], own: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != own.dtype:
            raise ValueError(f"{name}: tensors have both {tensor.dtype} and {own.dtype}")


def _check_list(transport: Collectives, name: str, tensors: Sequence[Tensor], own: Tensor) -> None:
    _check_count(transport, name, tensors)
    _check_dtypes(name, tensors, own)
    if tensors[transport.rank].numel() != own.numel():
        raise ValueError(
            f"{name}: the tensor has shape {list(own.shape)}, but its place in the list, "
            f"{transport.rank}, has {list(tensors[transport.rank].shape)}"
        )


def _check_joined(transport: Collectives, name: str, joined: Tensor, part: Tensor) -> None:
    _check_dtypes(name, [joined], part)
    if joined.numel() != part.numel() * transport.size:
        raise ValueError(
            f"{name}: a tensor of shape {list(joined.shape)} is not {transport.size} times the "
            f"size of one of shape {list(part.shape)}"
        )
