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

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.fence import Fence
from mpirpc._process.interrupts import interruptible
from mpirpc.autograd import _recompute, _torch_private
from mpirpc.autograd._leaves import Leaves
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc.internal import Context, Delivery, Runtime, origin_of, recording, running

Origin = tuple[int, int]  # a rank, and its id for a send
PassId = tuple[int, int]  # the rank that began it, and its number there
Gradients = Sequence[torch.Tensor] | None  # of the roots
# Takes a pass, the origins that it has marked, its roots, `retain_graph` and the gradients.
Drive = Callable[["Pass", list[Origin], Sequence[torch.Tensor], bool, Gradients], None]

_numbers = itertools.count()


class Aborted(MpirpcError):
    """The pass ended here because of something that happened elsewhere."""


class _Gate(Delivery):
    gradient: torch.Tensor | None = None  # if it comes from this rank
    fence: Fence | None = None

    def __init__(self, end: torch.Tensor) -> None:
        super().__init__()
        self.end = end


class Pass:
    """Without an id, it begins on this rank."""

    def __init__(
        self, runtime: Runtime, context: Context, drive: Drive, pass_id: PassId | None = None
    ) -> None:
        self.id = pass_id or (runtime.rank, next(_numbers))
        self.context, self.runtime = context, runtime
        self.leaves = Leaves(context)
        self._drive = drive
        self._origins: set[Origin] = set()
        self._seen: set[Any] = set()
        self._inner: list[Any] = []
        self._gates: dict[int, _Gate] = {}
        self._aborted: str | None = None
        self._timeout = 0.0
        context.passes[self.id] = self

    def mark_sends(self, send_ids: Iterable[int]) -> list[Origin]:
        starts = []
        for send_id in send_ids:
            end = self.runtime.contexts.sends.get(send_id)
            if end is None:
                raise MpirpcError(
                    f"rank {self.runtime.rank}: the loss depends on a tensor that was sent in an "
                    "autograd context that has ended; detach() tensors that outlive their context"
                )
            if send_id not in self._gates:
                self._gates[send_id] = gate = _Gate(end)
                self.runtime.expect((self.id, send_id), gate)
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
                    origins.append(origin)
                    continue
                self.leaves.pin(_torch_private.ddp_parameters(node))
                _recompute.intercept(node)
            nodes += [following for following, _ in node.next_functions]
        if any(rank < 0 for rank, _ in origins):
            raise _unmarked()
        self._origins.update(origins)
        return origins

    def nest(
        self, roots: Sequence[torch.Tensor], inputs: Iterable[object]
    ) -> Callable[[Gradients], None] | None:
        """Take in a graph that a checkpoint has made during this pass.

        If it goes on elsewhere, returns what runs it, given the gradients of its roots.
        """
        inner = Pass(self.runtime, self.context, self._drive)
        inner.leaves = self.leaves
        self.leaves.inputs.update({id(it): it for it in inputs if isinstance(it, torch.Tensor)})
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
        ends = [gate.end for gate in self._gates.values()]
        if ends:
            self._order_nodes()
        outer = running.backward_pass, recording.context
        running.backward_pass, recording.context = self, None
        try:
            gpu = torch.accelerator.device_index(self._gpu() if streams.is_started() else None)
            with gpu, self.leaves, torch.autograd.set_multithreading_enabled(False):
                _run_engine(
                    [*ends, *roots], gradients and [*[None] * len(ends), *gradients], retain_graph
                )
            if streams.is_started():
                streams.lead_default()  # where the optimizer's step will read the gradients
        finally:
            running.backward_pass, recording.context = outer
            self.forget()

    def _gpu(self) -> int | None:
        """One that the pass uses. The engine's events would open a context on the thread's."""
        devices = [gate.end.grad_fn.device for gate in self._gates.values()]  # type: ignore[union-attr]
        devices += [node.variable.device for node in self.leaves.nodes]
        return next((device.index for device in devices if device.type == streams.KIND), None)

    def _order_nodes(self) -> None:
        for send_id, gate in self._gates.items():
            _torch_private.set_priority(gate.end.grad_fn, send_id)
        floor = max(self._gates) + 1
        priorities = [_torch_private.priority(node) for node in self._inner]
        if min(priorities, default=floor) < floor:
            for node, priority in zip(self._inner, priorities, strict=True):
                _torch_private.set_priority(node, priority + floor)

    def forget(self) -> None:
        self.context.passes.pop(self.id, None)
        for send_id in list(self._gates):
            self.runtime.stop_expecting((self.id, send_id))

    def await_gradient(self, send_id: int) -> torch.Tensor | None:
        gate = self._gates[send_id]
        deadline = time.monotonic() + self._timeout if self._timeout else None
        if not (gate.done or self._aborted or self.runtime.wait(gate, deadline)):
            raise DeadlineError(
                f"rank {self.runtime.rank}: RPC ran for more than its timeout of "
                f"{self._timeout:g} s: a backward pass got no gradient for a tensor sent from here"
            )
        if self._aborted:
            raise Aborted(f"the backward pass stopped: {self._aborted}")
        gradient, gate.gradient = gate.gradient, None
        if gate.fence is not None:
            gate.fence.admit(gradient)
        return gradient if gate.message is None else self.runtime.unpack(gate, "a gradient")

    def post_gradient(
        self, rank: int, send_id: int, gradient: torch.Tensor | None, home: str | None
    ) -> None:
        if (rank, send_id) not in self._origins:
            raise _unmarked()
        if rank == self.runtime.rank:
            self._gates[send_id].gradient = gradient
            if streams.is_started():
                self._gates[send_id].fence = Fence()
            self._gates[send_id].set()
        else:
            # The engine changes no dense gradient that we still refer to.
            copy = gradient is not None and gradient.layout is not torch.strided
            devices = {str(gradient.device): home} if home and gradient is not None else None
            self.runtime.deliver(rank, (self.id, send_id), gradient, copy, devices)

    def abort(self, reason: str) -> None:
        self._aborted = reason
        self.forget()
        for gate in list(self._gates.values()):
            gate.set()


@interruptible
def _run_engine(roots: list[torch.Tensor], gradients: Any, retain_graph: bool) -> None:
    torch.autograd.backward(roots, gradients, retain_graph)


def _unmarked() -> MpirpcError:
    return MpirpcError(
        "a backward pass inside a custom autograd.Function has reached a tensor that came by RPC, "
        "and cannot follow it. To make calls again in a backward pass, use torch.utils.checkpoint."
    )
