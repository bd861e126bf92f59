"""Directs a backward pass from the rank that calls `backward`, and stops all ranks on an error.

A pass has two phases. *Marking* finds the Send nodes that the loss depends on, on every rank. A
context may hold other graphs too, whose sends would wait for a gradient for ever. Then each rank
that has a marked send runs its part (`_pass.py`), all at the same time.

Marking goes in rounds. In each, the driver asks some ranks to walk back from some of their sends,
and they return the sends that they reach. No rank but the driver waits while it marks, so a chain
of any length ties up no threads.

A tensor with a small graph behind it arrives with the list that such a walk would return. Its
sender is then not asked, and does its marking as its part starts. So a gradient, or the order to
abort, may reach a rank before the pass exists there. Both then wait in the context.

If such a rank has just one marked send, as in a chain, it is started only when this rank has made
that send's gradient, by a call that carries the gradient.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from mpirpc._process.interrupts import came_from_handler, uninterruptible
from mpirpc.autograd._pass import Aborted, Gradients, Pass, PassId
from mpirpc.rpc.internal import (
    Context,
    Origin,
    Runtime,
    error_of,
    on_failure,
    recording,
    wait_for_all,
    wait_until_done,
)


@uninterruptible
def run(
    runtime: Runtime, context: Context, roots: Sequence[torch.Tensor], retain_graph: bool
) -> None:
    """Run a whole backward pass from these roots, and wait for every rank's part."""
    own = Pass(runtime, context, _drive)
    _drive(own, own.mark([root.grad_fn for root in roots]), roots, retain_graph, None)


@uninterruptible
def _drive(
    own: Pass,
    origins: list[Origin],
    roots: Sequence[torch.Tensor],
    retain_graph: bool,
    gradients: Gradients,
) -> None:
    """Finish the marking from `origins`, start the other ranks, and run this rank's part."""
    runtime, context, timeout = own.runtime, own.context, own.runtime.timeout
    others: dict[int, list[int]] = {}  # the other ranks, each with the sends it has yet to mark
    futures: list[Any] = []
    aborts = itertools.count()  # `next` is atomic, so only one thread tells the others

    def abort(reason: str) -> None:
        own.abort(reason)
        if next(aborts) == 0:
            for rank in list(others):
                runtime.notify(rank, abort_pass, context.id, own.id, reason)

    def start(rank: int, gradient: torch.Tensor | None) -> None:
        inside = recording.context
        terms = own.id, retain_graph, timeout, gradient, *others[rank]
        try:
            recording.context = context
            if gradient is not None and len(others) == 1 and own.is_at_its_end():
                runtime.call_service(rank, backward_pass, *terms)  # which is quicker than a future
                return
            futures.append(future := runtime.start_service(rank, backward_pass, *terms, copy=False))
        finally:
            recording.context = inside
        # If that rank fails, stop any part that may be waiting for a gradient from it.
        if own.has_sends or len(others) > 1:
            on_failure(future, lambda: abort("it failed on another rank"))

    outer, recording.context = recording.context, context
    try:
        asked = _mark(runtime, own, origins, others)
        if others and context.deferred:  # or its calls would be made from inside the engine
            context.run_deferred()
        for rank, send_ids in sorted(others.items()):
            if len(send_ids) == 1 and rank not in asked:
                own.starts[rank, send_ids[0]] = start
            else:
                start(rank, None)
        with runtime.span(backward_pass):
            own.run(roots, retain_graph, timeout, gradients)
        if futures:
            wait_for_all(futures)
    except BaseException as error:
        abort(f"it failed on rank {runtime.rank}")
        if not isinstance(error, Exception) or came_from_handler(error):
            raise
        cause = _first_cause(futures)
        if cause is None or not isinstance(error, Aborted):
            raise
    else:
        return
    finally:
        recording.context = outer
        own.starts.clear()
    # This rank only stopped because another failed, so raise that rank's error. Raising it out here
    # keeps the Aborted error out of its chain.
    cause.wait()


def _mark(
    runtime: Runtime, own: Pass, origins: list[Origin], others: dict[int, list[int]]
) -> set[int]:
    """Mark in rounds, until no send is left to follow. Fill `others`, and return those asked."""
    ranks: set[int] = set()
    while asked := _mark_from_here(own, origins, others):
        ranks.update(asked)
        if len(asked) == 1:  # a blocking call is quicker than a future
            [(rank, send_ids)] = asked.items()
            answers = [runtime.call_service(rank, mark_graph, own.id, *send_ids)]
        else:
            futures = [
                runtime.start_service(rank, mark_graph, own.id, *send_ids)
                for rank, send_ids in asked.items()
            ]
            answers = wait_for_all(futures)
        origins = [*itertools.chain(*answers)]
    return ranks


def _mark_from_here(
    own: Pass, origins: list[Origin], others: dict[int, list[int]]
) -> dict[int, list[int]]:
    """Follow sends as far as is possible without a call. Return those to ask about, by rank."""
    asked, origins = defaultdict(list), list(origins)
    while origins:
        rank, send_id = origin = origins.pop()
        if rank == own.runtime.rank:
            origins += own.mark_sends([send_id])
            continue
        unmarked = others.setdefault(rank, [])
        if (upstream := own.origins.get(origin)) is None:
            asked[rank].append(send_id)
        else:
            unmarked.append(send_id)
            origins += upstream
    return asked


def _first_cause(futures: list[Any]) -> Any:
    """Wait until every rank has stopped.

    Return the future of a rank that failed for a reason of its own, or None.
    """
    wait_until_done(futures)
    return next((f for f in futures if not isinstance(error_of(f), Aborted | None)), None)


# What the driver calls on the other ranks. The ids of sends are separate arguments, because a call
# with only numbers for arguments needs no pickler.


def mark_graph(pass_id: PassId, *send_ids: int) -> list[Origin]:
    return _join(pass_id).mark_sends(send_ids)


def backward_pass(
    pass_id: PassId,
    retain_graph: bool,
    timeout: float,
    gradient: torch.Tensor | None,
    *send_ids: int,
) -> None:
    """Run this rank's part. If there is a `gradient`, it is that of the part's one send."""
    found = _join(pass_id, is_new=bool(send_ids))
    if gradient is None:
        found.mark_sends(send_ids)
        found.run((), retain_graph, timeout, None)
    else:
        found.run([found.mark_as_root(send_ids[0])], retain_graph, timeout, [gradient])


def abort_pass(context_id: int, pass_id: PassId, reason: str) -> None:
    if context := Runtime().contexts.live.get(context_id):
        context.stopped[pass_id] = reason
        if found := context.passes.get(pass_id):
            found.abort(reason)


def _join(pass_id: PassId, is_new: bool = True) -> Pass:
    """Return this rank's part in a pass, or raise if the pass has been stopped.

    If the part does not exist, it is made only if it `is_new`. Otherwise it has been aborted since
    it was marked.
    """
    context = recording.context
    if context is not None:
        found = context.passes.get(pass_id)
        if found is None and is_new:
            found = Pass(Runtime(), context, _drive, pass_id)
        if isinstance(found, Pass):
            # Check only now that the pass is in the context. Whoever sets one of these two flags
            # looks for the pass afterwards, so one side or the other sees the problem.
            if not (context.ended or pass_id in context.stopped):
                return found
            found.forget()
    raise Aborted("the backward pass stopped before it began here")
