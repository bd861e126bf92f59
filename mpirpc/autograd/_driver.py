"""The rank that calls `backward`: it finds the others, starts them, and stops them all on an error.

Marking goes in rounds, each of which asks some ranks to walk on from some of their sends. No rank
waits while it marks, so a chain of any length takes no threads.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from mpirpc._process.interrupts import came_from_handler, uninterruptible
from mpirpc.autograd._pass import Aborted, Gradients, Origin, Pass, PassId
from mpirpc.rpc.internal import (
    Context,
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
    others: set[int] = set()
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
            future = runtime.start_service(rank, backward_pass, *arguments)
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


def _mark(runtime: Runtime, own: Pass, origins: list[Origin], others: set[int]) -> None:
    while origins:
        send_ids = defaultdict(list)
        for rank, send_id in origins:
            send_ids[rank].append(send_id)
        mine = send_ids.pop(runtime.rank, ())
        others.update(send_ids)
        calls = [(rank, mark_graph, own.id, ids) for rank, ids in send_ids.items()]
        if len(calls) == 1:
            answers = [runtime.call_service(*calls[0])]
        else:
            answers = wait_for_all([runtime.start_service(*call) for call in calls])
        origins = [*itertools.chain(own.mark_sends(mine), *answers)]


def _first_cause(futures: list[Any]) -> Any:
    """Wait until every rank has stopped. Returns a future that failed for a reason of its own."""
    wait_until_done(futures)
    return next((f for f in futures if not isinstance(error_of(f), Aborted | None)), None)


# What the ranks call on each other.


def mark_graph(pass_id: PassId, send_ids: list[int]) -> list[Origin]:
    context = recording.context
    assert context is not None
    found = _find(context, pass_id) or Pass(Runtime(), context, _drive, pass_id)
    return found.mark_sends(send_ids)


def backward_pass(pass_id: PassId, retain_graph: bool, timeout: float) -> None:
    found = _find(recording.context, pass_id)
    if found is None:
        raise Aborted("the backward pass stopped before it began here")
    found.run((), retain_graph, timeout, None)


def abort_pass(context_id: int, pass_id: PassId, reason: str) -> None:
    if found := _find(Runtime().contexts.live.get(context_id), pass_id):
        found.abort(reason)


def _find(context: Context | None, pass_id: PassId) -> Pass | None:
    found = context and context.passes.get(pass_id)
    return found if isinstance(found, Pass) else None
