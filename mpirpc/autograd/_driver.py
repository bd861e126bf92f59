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
from mpirpc.autograd import _pass
from mpirpc.autograd._pass import Aborted, Origin, Pass
from mpirpc.rpc.internal import (
    Context,
    Runtime,
    error_of,
    on_failure,
    recording,
    wait_for_all,
    wait_until_done,
)

_pass_numbers = itertools.count()


@uninterruptible
def run(
    runtime: Runtime, context: Context, roots: Sequence[torch.Tensor], retain_graph: bool
) -> None:
    own = Pass(runtime, context, (runtime.rank, next(_pass_numbers)))
    others: set[int] = set()
    futures = []
    aborts = itertools.count()

    def abort(reason: str) -> None:
        own.abort(reason)
        if next(aborts) == 0:
            for rank in list(others):
                runtime.notify(rank, _pass.abort_pass, context.id, own.id, reason)

    outer, recording.context = recording.context, context
    try:
        _mark(runtime, own, own.mark([root.grad_fn for root in roots]), others)
        arguments = (own.id, retain_graph, runtime.timeout)
        for rank in sorted(others):
            future = runtime.start_service(rank, _pass.backward_pass, *arguments)
            on_failure(future, lambda: abort("it failed on another rank"))
            futures.append(future)
        with runtime.span(_pass.backward_pass):
            own.run(roots, retain_graph, runtime.timeout)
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
        calls = [(rank, _pass.mark_graph, own.id, ids) for rank, ids in send_ids.items()]
        if len(calls) == 1:
            answers = [runtime.call_service(*calls[0])]
        else:
            answers = wait_for_all([runtime.start_service(*call) for call in calls])
        origins = [*itertools.chain(own.mark_sends(mine), *answers)]


def _first_cause(futures: list[Any]) -> Any:
    """Wait until every rank has stopped. Returns a future that failed for a reason of its own."""
    wait_until_done(futures)
    return next((f for f in futures if not isinstance(error_of(f), Aborted | None)), None)
