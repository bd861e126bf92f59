"""What a rank and its child send each other: a kind, some details, and a `Packed` value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpirpc._memory.pool import array_on
from mpirpc._process.fork_server import Link
from mpirpc.rpc._serialization.packed import Allocator, Packed

# From the rank. A call's details are whether its result must be a constant, and its device map.
CALL = 0  # what the call changes in context variables and torch's modes lasts
TASK = 1  # a call whose changes to those are undone
REPLY = 2  # the answer to a question; the details say whether it is a pickled `Failure`
# From the child. The details of an answer are the ids of the RRefs that the child still holds, and
# the summary of the failure if any.
ANSWER = 3
QUESTION = 4  # the details are the name of one of `Child`'s questions, and its arguments

NOTHING = Packed(b"")


def send(link: Link, kind: int, details: object, value: Packed = NOTHING) -> None:
    body, tensors, blocks, buffers, rrefs = value
    if not (tensors or blocks or rrefs):
        link.send((kind, details, None), body)
        return
    arrays = [*map(array_on, buffers)]
    layout = tensors, blocks, [*map(len, arrays)], [(it._id, it._owner) for it in rrefs]
    link.send((kind, details, layout), body, arrays)


def receive(
    link: Link, allocate: Allocator, find_rref: Callable[[int, int], object]
) -> tuple[int, Any, Packed]:
    """Return the next frame. `find_rref` is given the id and the owner of each RRef in it."""
    (kind, details, layout), body = link.receive()
    if layout is None:
        return kind, details, Packed(body)
    tensors, blocks, sizes, rrefs = layout
    buffers = [*map(allocate, sizes)]
    for buffer in buffers:
        link.fill(array_on(buffer))
    return kind, details, Packed(body, tensors, blocks, buffers, [find_rref(*it) for it in rrefs])
