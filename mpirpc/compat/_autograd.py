"""The functions of torch.distributed.autograd that differ from mpirpc.autograd's, or are
private."""

from __future__ import annotations

import traceback
from typing import Any

import mpirpc
from mpirpc import autograd
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import Runtime, rank_that_raised, recording


def backward(context_id: int, roots: Any, retain_graph: bool = False) -> None:
    """Run a backward pass, and raise errors as torch does.

    There, whatever fails inside the pass becomes a RuntimeError that names the worker. Errors about
    the arguments stay as they are.
    """
    try:
        autograd.backward(context_id, roots, retain_graph)
    except Exception as error:
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_about_arguments = codes[-1] is autograd.backward.__code__
        if is_about_arguments or isinstance(error, MpirpcError):
            raise
        if (node := rank_that_raised(error)) is None:
            node = mpirpc.get_worker_info().id
        raise RuntimeError(f"Error on Node {node}: {error}") from error


def autograd_counts() -> dict[str, int]:
    contexts = list(Runtime().contexts.live.values())
    return {
        "num_autograd_contexts": len(contexts),
        "num_current_backward_passes": sum(len(context.passes) for context in contexts),
    }


class ContextView:
    """What `_retrieve_context` and `_current_context` return."""

    def __init__(self, context_id: int) -> None:
        self._context = Runtime().contexts.find(context_id)

    def _context_id(self) -> int:
        return self._context.id

    def _known_worker_ids(self) -> set[int]:
        return set(self._context.called)


def current_context() -> ContextView:
    if recording.context is None:
        raise MpirpcError("Current thread doesn't have a valid autograd context")
    return ContextView(recording.context.id)


def new_context() -> ContextView:
    contexts = Runtime().contexts
    recording.context = contexts.join(contexts.new_id())
    return current_context()


def release_context(context_id: int) -> None:
    runtime = Runtime()
    if runtime.contexts.find(context_id) is recording.context:
        recording.context = None
    runtime.end_context(context_id)


def check_context(context_id: int) -> None:
    ContextView(context_id)
