"""What becomes of torch's own `backward()` and `torch.autograd.grad` on a context's graph.

One that begins in the middle of a distributed pass becomes a part of that pass.

One that is given `inputs` runs only the nodes on the way to those. If such a way leads through
another rank, the engine cannot see it, and would return the gradient of the other ways alone. So
the graph is first walked across the ranks, and the pass raises if it asks for anything that lies
behind a call. Other ranks are asked only if something that the pass asks for has been sent.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mpirpc.autograd import _torch_private
from mpirpc.autograd._pass import Pass, edge_of
from mpirpc.autograd._stand_ins import remote_parameter_of
from mpirpc.autograd._torch_private import AccumulateGrad, EngineCall
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import Origin, RRef, Runtime, is_running, origin_of, running, wait_for_all

Edge = tuple[Any, int]  # a node, and the number of one of its tensors


class _Reach(NamedTuple):
    """What a walk on one rank has found."""

    has_wanted: bool
    origins: list[Origin]
    has_ended: bool = False  # it began at a send whose context has ended
    has_spent: bool = False  # a distributed pass has freed the graph behind one of the origins


def _run(run: Callable[[], Any], call: EngineCall) -> Any:
    if call.inputs and is_running():
        _check_partial(call)
    if call.accumulates and isinstance(running.backward_pass, Pass):
        return running.backward_pass.run_inner(run, call)
    return run()


def _check_partial(call: EngineCall) -> None:
    runtime = Runtime()
    contexts = runtime.contexts
    if not contexts.has_been_used:
        return
    start = _walk(runtime, _edges(call.roots), set())
    if not start.origins:
        return
    wanted, owned = set(_edges(call.inputs)), defaultdict(list)
    leaves = (node.variable for node, _ in wanted if type(node) is AccumulateGrad)
    for rref in map(remote_parameter_of, leaves):
        if rref is not None:
            owned[rref.owner().id].append(rref)
    was_sent = start.has_spent or any(contexts.was_behind_a_send(node) for node, _ in wanted)
    is_sent = _walk_from_sends(runtime, [*contexts.sends], wanted).has_wanted
    if not (owned or was_sent or is_sent):
        return
    for reach in _across_ranks(runtime, start.origins, wanted, owned):
        if reach.has_wanted or (reach.has_ended and (owned or was_sent)):
            raise MpirpcError(
                "torch.autograd.grad and backward(inputs=...) cannot follow a call that was made "
                "in an autograd context, and a tensor that they ask for lies behind one, on the "
                "way through another rank. Make the forward pass with no context, or use "
                "mpirpc.autograd.backward and get_gradients."
            )


def _edges(values: Iterable[Any]) -> list[Edge]:
    return [edge_of(each) for each in values if getattr(each, "requires_grad", True)]


def _across_ranks(
    runtime: Runtime, origins: list[Origin], wanted: set[Edge], owned: dict[int, list[RRef[Any]]]
) -> Iterable[_Reach]:
    """Follow these sends in rounds, as marking does, and yield what each walk finds."""
    seen: set[Origin] = set()
    while new := set(origins) - seen:
        seen |= new
        asked = defaultdict(list)
        for rank, send_id in new:
            asked[rank].append(send_id)
        here = wanted | _edges_of_parameters(owned.get(runtime.rank, ()))
        found = [_walk_from_sends(runtime, asked.pop(runtime.rank, []), here)]
        found += wait_for_all(
            [
                runtime.start_service(rank, walk_graph, send_ids, owned.get(rank, []))
                for rank, send_ids in asked.items()
            ]
        )
        yield from found
        origins = [origin for reach in found for origin in reach.origins]


def _edges_of_parameters(rrefs: Iterable[RRef[Any]]) -> set[Edge]:
    return set(_edges(rref.local_value() for rref in rrefs))


def walk_graph(send_ids: list[int], parameters: list[RRef[Any]]) -> _Reach:
    return _walk_from_sends(Runtime(), send_ids, _edges_of_parameters(parameters))


def _walk_from_sends(runtime: Runtime, send_ids: Sequence[int], wanted: set[Edge]) -> _Reach:
    ends: list[Any] = [*map(runtime.contexts.sends.get, send_ids)]
    edges = [end.grad_fn.next_functions[0] for end in ends if end is not None]
    return _walk(runtime, edges, wanted)._replace(has_ended=len(edges) < len(ends))


def _walk(runtime: Runtime, edges: list[Edge], wanted: set[Edge]) -> _Reach:
    tables = [it.received for it in [*runtime.contexts.live.values()] if it.received]
    origins, seen, has_spent = [], {None}, False
    for node, _ in edges:
        if node in seen:
            continue
        seen.add(node)
        if type(node) is AccumulateGrad:
            key = id(node.variable)
            origins += [table[key].origin for table in tables if key in table]
        elif (origin := origin_of(node)) is not None:
            origins.append(origin)
            has_spent |= getattr(node, "is_spent", False)
        else:
            edges += node.next_functions
    return _Reach(not wanted.isdisjoint(edges), origins, has_spent=has_spent)


def install() -> None:
    _torch_private.around_local_passes(_run)
