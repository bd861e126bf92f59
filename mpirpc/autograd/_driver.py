"""The rank that calls `backward`: it finds the others, starts them, and stops them all on an error.

Marking goes in rounds, each of which asks some ranks to walk on from some of their sends. No rank
waits while it marks, so a chain of any length takes no threads.

A tensor with a small graph behind it arrives with what its sender's walk would find. That rank is
then not asked, and marks as it starts. So a gradient, or word to stop, may be there before the pass
is: both wait in the context.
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
    runtime, context = own.runtime, own.context
    others: dict[int, list[int]] = {}  # each with the sends that it has yet to mark
    futures = []
    aborts = itertools.count()

    def abort(reason: str) -> None:
        own.abort(reason)
        if next(aborts) == 0:
            for rank in list(others):
                runtime.notify(rank, abort_pass, context.id, own.id, reason)

    outer, recording.context = recording.context, context
    try:
        _mark(runtime, own, origins, others)
        arguments = (own.id, retain_graph, runtime.timeout)
        for rank in sorted(others):
            future = runtime.start_service(rank, backward_pass, *arguments, *others[rank])
            if own.has_sends or len(others) > 1:  # or else nothing waits for that rank
                on_failure(future, lambda: abort("it failed on another rank"))
            futures.append(future)
        with runtime.span(backward_pass):
            own.run(roots, retain_graph, runtime.timeout, gradients)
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
    cause.wait()


def _mark(runtime: Runtime, own: Pass, origins: list[Origin], others: dict[int, list[int]]) -> None:
    while origins:
        asked = _mark_from_here(own, origins, others)
        if not asked:
            return
        calls: list[Any] = [(rank, mark_graph, own.id, *ids) for rank, ids in asked.items()]
        if len(calls) == 1:
            answers = [runtime.call_service(*calls[0])]
        else:
            answers = wait_for_all([runtime.start_service(*call) for call in calls])
        origins = [*itertools.chain(*answers)]


def _mark_from_here(
    own: Pass, origins: list[Origin], others: dict[int, list[int]]
) -> dict[int, list[int]]:
    """Go as far as takes no call. Returns the sends that each rank must be asked about."""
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
    """Wait until every rank has stopped. Returns a future that failed for a reason of its own."""
    wait_until_done(futures)
    return next((f for f in futures if not isinstance(error_of(f), Aborted | None)), None)


# What the ranks call on each other.


def mark_graph(pass_id: PassId, *send_ids: int) -> list[Origin]:
    return _join(pass_id).mark_sends(send_ids)


def backward_pass(pass_id: PassId, retain_graph: bool, timeout: float, *send_ids: int) -> None:
    found = _join(pass_id, is_new=bool(send_ids))
    found.mark_sends(send_ids)
    found.run((), retain_graph, timeout, None)


def abort_pass(context_id: int, pass_id: PassId, reason: str) -> None:
    if context := Runtime().contexts.live.get(context_id):
        context.stopped[pass_id] = reason
        if found := context.passes.get(pass_id):
            found.abort(reason)


def _join(pass_id: PassId, is_new: bool = True) -> Pass:
    context = recording.context
    if context is not None:
        found = context.passes.get(pass_id)
        if found is None and is_new:
            found = Pass(Runtime(), context, _drive, pass_id)
        if isinstance(found, Pass):
            # Only now, since whoever sets one of these looks for the pass afterwards.
            if not (context.ended or pass_id in context.stopped):
                return found
            found.forget()
    raise Aborted("the backward pass stopped before it began here")
