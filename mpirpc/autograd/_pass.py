"""One rank's part in one backward pass: marking what the loss reaches, and one local backward.

The obvious way is to run a small backward from each Send node as its gradient arrives. But a leaf
that several sends share would then have its hooks run several times, which breaks DDP. So each rank
runs the engine just once. All its marked Send nodes are roots of that run, and each blocks until
its gradient has arrived.

The engine must not block on one Send while another rank waits for work that is ready here. So the
Send nodes get the lowest priorities, in the order sent. The engine then blocks only when nothing
else is ready, and on the latest send first. A send's gradient can depend only on later sends, so
the ranks cannot deadlock.

A rank with just one marked send has nothing to do before that gradient comes. If the call that
starts its part brings the gradient, the root is the edge behind the Send node, and nothing blocks.

A reentrant activation checkpoint hides its graph until the pass runs its function again. The end of
this file takes such a graph into the pass. `Pass.run_inner` does the same for any other function
that runs a backward pass of its own.

There is no lock. One thread at a time marks or runs a part, and others only call `abort`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import Parameter
from torch.overrides import has_torch_function

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.streams import Fence
from mpirpc._process.interrupts import interruptible
from mpirpc.autograd import _stand_ins, _torch_private
from mpirpc.autograd._guard import is_guarded
from mpirpc.autograd._leaves import Leaves
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc.internal import (
    ANCHOR,
    Context,
    Delivery,
    Origin,
    ReceivedLeaf,
    Runtime,
    edge_to_node,
    origin_of,
    recording,
    run_engine,
    running,
    upstream_of,
)

PassId = int  # a serial number in the upper bits, and in the lower 32 the rank that began it
Gradients = Sequence[torch.Tensor] | None  # of the roots
# `_driver._drive`, whose file imports this one. It takes a pass, the origins that the pass has
# reached, its roots, `retain_graph` and the roots' gradients.
Drive = Callable[["Pass", list[Origin], Sequence[torch.Tensor], bool, Gradients], None]
# Starts a rank's part. It takes the rank, and the gradient of its one send if that is to go along.
Start = Callable[[int, torch.Tensor | None], None]

_numbers = itertools.count(1 << 32, 1 << 32)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a Send root's gradient; it is ignored
_NO_GPU = contextlib.nullcontext()


class Aborted(MpirpcError):
    """The pass ended here because of something that happened elsewhere."""


class _MarkedSend:
    """A Send node that the loss depends on: its output, and where its gradient will arrive."""

    # Set in place of a message, if the tensor was sent to this rank.
    gradient: torch.Tensor | None = None
    fence: Fence | None = None

    def __init__(self, end: torch.Tensor, delivery: Delivery) -> None:
        self.end, self.delivery = end, delivery


class Pass:
    """This rank's part in a backward pass. If it is given no id, the pass begins on this rank."""

    def __init__(
        self, runtime: Runtime, context: Context, drive: Drive, pass_id: PassId | None = None
    ) -> None:
        self.id = pass_id or next(_numbers) + runtime.rank
        self.context, self.runtime = context, runtime
        self.leaves = Leaves(context)
        # The origin of each marked Recv node, with the origins behind it if its sender has listed
        # them.
        self.origins: dict[Origin, list[Origin] | None] = {}
        self.received: dict[int, ReceivedLeaf] = {}  # the marked ones whose gradients are yet to go
        self.starts: dict[Origin, Start] = {}  # for the ranks that have yet to be started
        # Nothing here needs a full backward pass, as a custom Function or a leaf's hook may.
        self._is_bare = True
        self._is_starting = False  # the next local backward is this part's own
        self._drive = drive
        self._seen: set[Any] = set()
        self._inner: list[Any] = []  # the marked nodes, other than Sends and leaves
        self._ends: list[torch.Tensor] = []  # these keep the graph, even if the context ends
        self._sends: dict[int, _MarkedSend] = {}
        self._aborted: str | None = None  # the reason, once it has been
        self._timeout = 0.0
        context.passes[self.id], context.has_run_backward = self, True

    @property
    def has_sends(self) -> bool:
        return bool(self._sends)

    def mark_sends(self, send_ids: Iterable[int]) -> list[Origin]:
        """Mark these sends of this rank and all behind them. Return the origins that are
        reached."""
        nodes = []
        for send_id in send_ids:
            end = self._end_of(send_id)
            if send_id not in self._sends:
                self._sends[send_id] = _MarkedSend(end, self.context.delivery((self.id, send_id)))
                nodes.append(end.grad_fn.next_functions[0][0])
        return self.mark(nodes)

    def mark_as_root(self, send_id: int) -> GradientEdge:
        """Mark all behind a send whose gradient is here already. Return the edge that takes it."""
        edge = GradientEdge(*self._end_of(send_id).grad_fn.next_functions[0])
        self.mark([edge.node])
        return edge

    def _end_of(self, send_id: int) -> Any:
        end = self.runtime.contexts.sends.get(send_id)
        if end is None:
            raise MpirpcError(
                f"rank {self.runtime.rank}: the loss depends on a tensor that was sent in an "
                "autograd context that has ended; detach() tensors that outlive their context"
            )
        self._ends.append(end)
        return end

    def mark(self, nodes: list[Any]) -> list[Origin]:
        """Walk the graph back from these nodes. Return the origins that it reaches."""
        origins, seen, received = [], self._seen, self.context.received
        while nodes:
            node = nodes.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if type(node) is _torch_private.AccumulateGrad:
                self.leaves.nodes.append(node)
                if received and (leaf := received.get(id(node.variable))) is not None:
                    self.received[id(leaf.tensor)] = leaf
                    origins.append(leaf.origin)
                    self.origins[leaf.origin], self._is_bare = None, False
                continue
            self._inner.append(node)
            if isinstance(node, torch.autograd.function.FunctionCtx):
                if origin := origin_of(node):
                    origins.append(origin)
                    self.origins[origin] = upstream_of(node, self.context.id)
                    continue
                self._is_bare = False
                self.leaves.pin(_torch_private.ddp_parameters(node))
                _intercept_checkpoint(node)
            for following, _ in node.next_functions:
                nodes.append(following)
        return origins

    def is_at_its_end(self) -> bool:
        """Inside this part's only Recv node: whether nothing is left to run after that node.

        That is so if the node has the lowest priority, unless a hook runs as the pass ends.
        """
        if self._sends or not self._is_bare:
            return False
        return origin_of(min(self._inner, key=_torch_private.priority)) is not None

    def nest(
        self, roots: Sequence[torch.Tensor], inputs: Iterable[object]
    ) -> Callable[[Gradients], None] | None:
        """Take in the graph that an activation checkpoint has just recomputed.

        If the graph is all on this rank, return None, and the checkpoint runs it as usual.
        Otherwise return a function that runs it as a distributed pass, given the gradients of its
        roots.
        """
        inner = Pass(self.runtime, self.context, self._drive)
        inner.leaves = self.leaves
        self.leaves.leave_alone(inputs)
        if origins := inner.mark([get_gradient_edge(it).node for it in roots]):
            return functools.partial(self._drive, inner, origins, roots, False)
        inner.forget()
        self.leaves.borrow()
        return None

    def run_inner(self, run_locally: Callable[[], Any], call: _torch_private.EngineCall) -> Any:
        """Run a `backward()` that a node or a hook has begun in the middle of this pass.

        A hand-written activation checkpoint does that, and then reads the `.grad` of the inputs
        that it has detached. Only parameters' gradients are therefore steered into the context.
        """
        if self._is_starting:
            self._is_starting = False
            return run_locally()
        inner = Pass(self.runtime, self.context, self._drive)
        inner.leaves = leaves = self.leaves
        first = len(leaves.nodes)
        origins = inner.mark([node for node, _ in map(edge_of, call.roots)])
        leaves.nodes[first:] = [
            node
            for node in leaves.nodes[first:]
            if isinstance(node.variable, Parameter) or is_guarded(node.variable)
        ]
        if origins and not (call.inputs or call.creates_graph):
            self._drive(inner, origins, call.roots, call.retain_graph, call.gradients)
            return ()
        inner.forget()
        if inner.received:  # a Recv node raises by itself, if it is run
            raise _unmarked()
        leaves.borrow()
        return run_locally()

    def run(
        self, roots: Sequence[Any], retain_graph: bool, timeout: float, gradients: Gradients
    ) -> None:
        """Run the local backward, from the marked sends and from `roots`, which may be edges."""
        self._timeout, leaves = timeout, self.leaves
        self.context.has_freed_graph = not retain_graph
        if gradients is None and not has_torch_function(roots) and all(map(_is_plain_loss, roots)):
            gradients = [*map(torch.ones_like, roots)]
        if self._sends:
            if len(self._sends) + len(roots) > 1:
                self._order_nodes()
            gradients = None if gradients is None else [*[_ONE] * len(self._sends), *gradients]
            roots = [*(send.end for send in self._sends.values()), *roots]
        # torch must itself deal with a tensor subclass, or refuse a complex loss.
        is_direct = gradients is not None and not has_torch_function(roots)
        outer, uses_gpu = (running.backward_pass, recording.context), streams.is_started()
        running.backward_pass, recording.context = self, None
        try:
            may_be_bare = self._is_bare and is_direct and outer[0] is None and not uses_gpu
            edges = leaves.take_if_bare() if may_be_bare else None
            self._is_bare = edges is not None
            with torch.accelerator.device_index(self._gpu()) if uses_gpu else _NO_GPU, leaves:
                if not is_direct:
                    self._run_through_torch(roots, gradients, retain_graph)
                elif edges:  # asking for the anchor's gradient too runs the Recv nodes
                    leaves.add(edges, _run_engine(roots, gradients, retain_graph, *edges, ANCHOR))
                else:
                    _run_engine(roots, gradients, retain_graph)
            if streams.is_started():
                # An optimizer's step reads the gradients on the default stream.
                streams.lead_default()
        finally:
            running.backward_pass, recording.context = outer
            self.forget()
        if leaves.stand_ins and running.backward_pass is None:  # or the outer pass will
            _stand_ins.hand_over(self.runtime, self.context, leaves.stand_ins)

    @interruptible
    def _run_through_torch(self, roots: Any, gradients: Gradients, retain_graph: bool) -> None:
        self._is_starting = True
        with torch.autograd.set_multithreading_enabled(False):  # `running` is this thread's
            torch.autograd.backward(roots, gradients, retain_graph=retain_graph)

    def _gpu(self) -> int | None:
        """Return a GPU that this pass uses, or None.

        That becomes the thread's device, since the engine's events would otherwise open a CUDA
        context on the thread's present one.
        """
        devices = [send.end.grad_fn.device for send in self._sends.values()]  # type: ignore[union-attr]
        devices += [node.variable.device for node in self.leaves.nodes]
        return next((device.index for device in devices if device.type == streams.KIND), None)

    def _order_nodes(self) -> None:
        """Give the Send nodes priorities in the order sent, and all other nodes higher ones."""
        for send_id, send in self._sends.items():
            _torch_private.set_priority(send.end.grad_fn, send_id)
        floor = max(self._sends) + 1
        priorities = [_torch_private.priority(node) for node in self._inner]
        if min(priorities, default=floor) < floor:
            for node, priority in zip(self._inner, priorities, strict=True):
                _torch_private.set_priority(node, priority + floor)

    def forget(self) -> None:
        self.context.passes.pop(self.id, None)
        for send_id in list(self._sends):
            self.context.deliveries.pop((self.id, send_id), None)

    def await_gradient(self, send_id: int) -> torch.Tensor | None:
        """Called by a Send node: wait for its gradient, which may be None."""
        send = self._sends[send_id]
        delivery = send.delivery
        deadline = time.monotonic() + self._timeout if self._timeout else None
        if not (delivery.done or self._aborted or self.runtime.wait(delivery, deadline)):
            raise DeadlineError(
                f"rank {self.runtime.rank}: RPC ran for more than its timeout of "
                f"{self._timeout:g} s: a backward pass got no gradient for a tensor sent from here"
            )
        if self._aborted:
            raise Aborted(f"the backward pass stopped: {self._aborted}")
        gradient, send.gradient = send.gradient, None
        if send.fence is not None:
            send.fence.admit(gradient)
        return gradient if delivery.message is None else self.runtime.unpack(delivery, "a gradient")

    def post_gradient(
        self, rank: int, send_id: int, gradient: torch.Tensor | None, home: str | None
    ) -> None:
        """Called by a Recv node: pass its gradient, even None, to the Send node on `rank`."""
        if (rank, send_id) not in self.origins:
            raise _unmarked()
        if rank == self.runtime.rank:
            self._sends[send_id].gradient = gradient
            if streams.is_started():
                self._sends[send_id].fence = Fence()
            self._sends[send_id].delivery.set()
            return
        # A dense gradient can be sent from where it lies, since the engine does not add in place to
        # one that is still referred to. Other layouts are copied.
        copy = gradient is not None and gradient.layout is not torch.strided
        if (start := self.starts.pop((rank, send_id), None)) is not None:
            # That call has no device map, and would link a gradient that requires grad.
            is_plain = gradient is not None and gradient.is_cpu and not gradient.requires_grad
            if is_plain and not (home or copy):
                start(rank, gradient)
                return
            start(rank, None)
        devices = {str(gradient.device): home} if home and gradient is not None else None
        self.runtime.deliver(rank, self.context.id, (self.id, send_id), gradient, copy, devices)

    def post_leaf(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """Pass on the gradient of one of `received`.

        If a DistributedOptimizer has that copy, it was sent to stay, and its original gets none.
        """
        _, (rank, send_id), home = self.received.pop(id(leaf))
        self.post_gradient(rank, send_id, None if is_guarded(leaf) else gradient, home)

    def abort(self, reason: str) -> None:
        """Make this part raise `Aborted` at its next Send node, from any thread."""
        self._aborted = reason
        self.forget()
        for send in list(self._sends.values()):
            send.delivery.set()


@interruptible
def _run_engine(roots: Any, gradients: Any, retain_graph: bool, *inputs: Any) -> list[Any]:
    return [*(run_engine((*roots,), (*gradients,), retain_graph, inputs) or ())]


def edge_of(value: Any) -> tuple[Any, int]:
    """Return the node that takes a tensor's gradient, and which of that node's tensors it is."""
    if isinstance(value, GradientEdge):
        return value.node, value.output_nr
    if value.grad_fn is not None:
        return value.grad_fn, value.output_nr
    return edge_to_node(value).next_functions[0]


def _is_plain_loss(root: torch.Tensor) -> bool:
    return root.is_floating_point() and root.numel() == 1


def _unmarked() -> MpirpcError:
    return MpirpcError(
        "a backward pass inside a custom autograd.Function has reached a tensor that came by RPC, "
        "and cannot follow it. To make calls again in a backward pass, use torch.utils.checkpoint."
    )


def _intercept_checkpoint(node: Any) -> None:
    """If this node is a reentrant activation checkpoint, wrap the function that it runs again."""
    function = _torch_private.checkpointed_function(node)
    if function is not None and type(function) is not _Recomputation:
        _torch_private.set_checkpointed_function(node, _Recomputation(function))


class _Recomputation:
    """A checkpoint's function, as the backward pass runs it again.

    The calls that the function makes are recorded in the pass's context. torch then runs a *local*
    backward from the function's outputs, which could not follow those calls. So if there were any,
    torch is given stand-ins for the outputs, whose node runs a distributed pass inside the outer
    one.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *inputs: Any) -> Any:
        outer_pass, outer = running.backward_pass, recording.context
        if outer_pass is None:
            return self._function(*inputs)
        try:
            recording.context = outer_pass.context
            result = self._function(*inputs)
        finally:
            recording.context = outer
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        places = [
            at for at, it in enumerate(outputs) if isinstance(it, torch.Tensor) and it.requires_grad
        ]
        roots = [outputs[at] for at in places]
        finish = outer_pass.nest(roots, inputs)
        if finish is None:
            return result
        stand_ins = _StandInOutputs.apply(torch.empty(0, requires_grad=True), roots, finish)
        for at, stand_in in zip(places, stand_ins, strict=True):
            outputs[at] = stand_in
        return tuple(outputs) if isinstance(result, tuple | list) else outputs[0]


class _StandInOutputs(torch.autograd.Function):
    """Detached copies of `roots`, whose backward passes their gradients to `finish`."""

    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, roots: list[torch.Tensor], finish: Callable[..., None]
    ) -> Sequence[torch.Tensor]:
        ctx.finish = finish
        return tuple(root.detach() for root in roots)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        ctx.finish(gradients)
        return None, None, None
