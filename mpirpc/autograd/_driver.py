"""The rank that calls `backward`: it finds the others, starts them, and stops them all on an error.

Marking goes in rounds, each of which asks some ranks to walk on from some of their sends. No rank
waits while it marks, so a chain of any length takes no threads.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from mpirpc._protocol.wire import SERVICE
from mpirpc.autograd import _pass
from mpirpc.autograd._pass import Aborted, Origin, Pass
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._handles.failure import error_of
from mpirpc.rpc._handles.future import wait_for_all
from mpirpc.rpc._handles.rref import UNSET
from mpirpc.rpc._threads.local import local
from mpirpc.rpc._tracing import spans

_pass_numbers = itertools.count()


def run(agent: Agent, context: Context, roots: Sequence[torch.Tensor], retain_graph: bool) -> None:
    own = Pass(agent, context, (agent.rank, next(_pass_numbers)))
    others: set[int] = set()
    futures = []
    aborts = itertools.count()

    def abort(reason: str) -> None:
        own.abort(reason)
        if next(aborts) == 0:
            for rank in list(others):
                agent.notify(rank, _pass.abort_pass, (context.id, own.id, reason))

    outer, local.context = local.context, context
    try:
        _mark(agent, own, own.mark([root.grad_fn for root in roots]), others)
        arguments = (own.id, retain_graph, agent.rpc_timeout)
        for rank in sorted(others):
            future = agent.call_async(
                rank, _pass.backward_pass, arguments, None, UNSET, kind=SERVICE
            )
            future._on_failure(lambda: abort("it failed on another rank"))
            futures.append(future)
        with spans.handling(agent, _pass.backward_pass, agent.rank):
            own.run(roots, retain_graph, agent.rpc_timeout)
        wait_for_all(futures)
    except BaseException as error:
        abort(f"it failed on rank {agent.rank}")
        cause = _first_cause(futures) if isinstance(error, Exception) else None
        if cause is None or not isinstance(error, Aborted):
            raise
    else:
        return
    finally:
        local.context = outer
    cause.wait()


def _mark(agent: Agent, own: Pass, origins: list[Origin], others: set[int]) -> None:
    while origins:
        send_ids = defaultdict(list)
        for rank, send_id in origins:
            send_ids[rank].append(send_id)
        mine = send_ids.pop(agent.rank, ())
        others.update(send_ids)
        calls = [
            (rank, _pass.mark_graph, (own.id, ids), None, UNSET) for rank, ids in send_ids.items()
        ]
        if len(calls) == 1:
            answers = [agent.call(*calls[0], kind=SERVICE)]
        else:
            answers = wait_for_all([agent.call_async(*call, kind=SERVICE) for call in calls])
        origins = [*itertools.chain(own.mark_sends(mine), *answers)]


def _first_cause(futures: list[Any]) -> Any:
    """Wait until every rank has stopped. Returns a future that failed for a reason of its own."""
    with contextlib.suppress(Exception):
        wait_for_all(futures)
    return next((f for f in futures if not isinstance(error_of(f), Aborted | None)), None)
