"""One rank's part in one backward pass: marking what the loss reaches, then one local backward.

The marked Send nodes are roots of that backward, and each waits for its gradient. They have the
lowest priorities, in the order sent, so the engine blocks only when nothing else is ready, and then
on the latest send. A send's gradient depends only on later sends, so the ranks cannot deadlock.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import has_torch_function

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.streams import Fence
from mpirpc._process.interrupts import interruptible
from mpirpc.autograd import _torch_private
from mpirpc.autograd._leaves import Leaves
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc.internal import (
    Context,
    Delivery,
    Origin,
    Runtime,
    origin_of,
    recording,
    running,
    upstream_of,
)

PassId = int  # its number on the rank that began it, above that rank
Gradients = Sequence[torch.Tensor] | None  # of the roots
# Takes a pass, the origins that it has marked, its roots, `retain_graph` and the gradients.
Drive = Callable[["Pass", list[Origin], Sequence[torch.Tensor], bool, Gradients], None]

_numbers = itertools.count(1 << 32, 1 << 32)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # starts a Send node, which ignores it


class Aborted(MpirpcError):
    """The pass ended here because of something that happened elsewhere."""


class _MarkedSend:
    gradient: torch.Tensor | None = None  # if it comes from this rank
    fence: Fence | None = None

    def __init__(self, end: torch.Tensor, delivery: Delivery) -> None:
        self.end, self.delivery = end, delivery


class Pass:
    """Without an id, it begins on this rank."""

    def __init__(
        self, runtime: Runtime, context: Context, drive: Drive, pass_id: PassId | None = None
    ) -> None:
        self.id = pass_id or next(_numbers) + runtime.rank
        self.context, self.runtime = context, runtime
        self.leaves = Leaves(context)
        # Those of the marked Recv nodes, with the origins behind each if its sender has told them.
        self.origins: dict[Origin, list[Origin] | None] = {}
        self._drive = drive
        self._seen: set[Any] = set()
        self._inner: list[Any] = []
        self._sends: dict[int, _MarkedSend] = {}
        self._aborted: str | None = None
        self._timeout = 0.0
        context.passes[self.id] = self

    @property
    def has_sends(self) -> bool:
        return bool(self._sends)

    def mark_sends(self, send_ids: Iterable[int]) -> list[Origin]:
        starts = []
        for send_id in send_ids:
            end = self.runtime.contexts.sends.get(send_id)
            if end is None:
                raise MpirpcError(
                    f"rank {self.runtime.rank}: the loss depends on a tensor that was sent in an "
                    "autograd context that has ended; detach() tensors that outlive their context"
                )
            if send_id not in self._sends:
                self._sends[send_id] = _MarkedSend(end, self.context.delivery((self.id, send_id)))
                starts.append(end.grad_fn.next_functions[0][0])  # type: ignore[union-attr]
        return self.mark(starts)

    def mark(self, nodes: list[Any]) -> list[Origin]:
        """Walk the graph from these nodes. Returns the sends on which it goes on."""
        origins, seen = [], self._seen
        while nodes:
            node = nodes.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if type(node) is _torch_private.AccumulateGrad:
                self.leaves.nodes.append(node)
                continue
            self._inner.append(node)
            if isinstance(node, torch.autograd.function.FunctionCtx):
                if origin := origin_of(node):
                    if origin[0] < 0:
                        raise _unmarked()
                    origins.append(origin)
                    self.origins[origin] = upstream_of(node, self.context.id)
                    continue
                self.leaves.pin(_torch_private.ddp_parameters(node))
                _intercept_checkpoint(node)
            nodes += [following for following, _ in node.next_functions]
        return origins

    def nest(
        self, roots: Sequence[torch.Tensor], inputs: Iterable[object]
    ) -> Callable[[Gradients], None] | None:
        """Take in a graph that a checkpoint has made during this pass.

        If it goes on elsewhere, returns what runs it, given the gradients of its roots.
        """
        inner = Pass(self.runtime, self.context, self._drive)
        inner.leaves = self.leaves
        self.leaves.leave_alone(inputs)
        if origins := inner.mark([torch.autograd.graph.get_gradient_edge(it).node for it in roots]):
            return functools.partial(self._drive, inner, origins, roots, False)
        inner.forget()
        self.leaves.borrow()
        return None

    def run(
        self,
        roots: Sequence[torch.Tensor],
        retain_graph: bool,
        timeout: float,
        gradients: Gradients,
    ) -> None:
        self._timeout = timeout
        ends = [send.end for send in self._sends.values()]
        if ends and len(ends) + len(roots) > 1:
            self._order_nodes()
        outer = running.backward_pass, recording.context
        running.backward_pass, recording.context = self, None
        try:
            gpu = torch.accelerator.device_index(self._gpu() if streams.is_started() else None)
            with gpu, self.leaves, torch.autograd.set_multithreading_enabled(False):
                _run_engine(ends, roots, gradients, retain_graph)
            if streams.is_started():
                streams.lead_default()  # where the optimizer's step will read the gradients
        finally:
            running.backward_pass, recording.context = outer
            self.forget()

    def _gpu(self) -> int | None:
        """One that the pass uses. The engine's events would open a context on the thread's."""
        devices = [send.end.grad_fn.device for send in self._sends.values()]  # type: ignore[union-attr]
        devices += [node.variable.device for node in self.leaves.nodes]
        return next((device.index for device in devices if device.type == streams.KIND), None)

    def _order_nodes(self) -> None:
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
        if (rank, send_id) not in self.origins:
            raise _unmarked()
        if rank == self.runtime.rank:
            self._sends[send_id].gradient = gradient
            if streams.is_started():
                self._sends[send_id].fence = Fence()
            self._sends[send_id].delivery.set()
        else:
            # The engine changes no dense gradient that we still refer to.
            copy = gradient is not None and gradient.layout is not torch.strided
            devices = {str(gradient.device): home} if home and gradient is not None else None
            self.runtime.deliver(rank, self.context.id, (self.id, send_id), gradient, copy, devices)

    def abort(self, reason: str) -> None:
        self._aborted = reason
        self.forget()
        for send in list(self._sends.values()):
            send.delivery.set()


@interruptible
def _run_engine(
    ends: list[torch.Tensor], roots: Sequence[torch.Tensor], gradients: Gradients, retain: bool
) -> None:
    tensors = (*ends, *roots)
    if gradients or has_torch_function(tensors) or not all(map(_is_plain_loss, roots)):
        torch.autograd.backward(tensors, gradients and [*[None] * len(ends), *gradients], retain)
    else:  # torch's checks of its arguments take as long as a small graph does
        ones = (*[_ONE] * len(ends), *map(torch.ones_like, roots))
        _torch_private.run_engine(tensors, ones, retain)


def _is_plain_loss(root: torch.Tensor) -> bool:
    return root.is_floating_point() and root.numel() == 1


def _unmarked() -> MpirpcError:
    return MpirpcError(
        "a backward pass inside a custom autograd.Function has reached a tensor that came by RPC, "
        "and cannot follow it. To make calls again in a backward pass, use torch.utils.checkpoint."
    )


def _intercept_checkpoint(node: Any) -> None:
    """Does nothing unless this node is such a checkpoint."""
    function = _torch_private.checkpointed_function(node)
    if function is not None and type(function) is not _Recomputation:
        _torch_private.set_checkpointed_function(node, _Recomputation(function))


class _Recomputation:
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
