"""What other packages may use of autograd, beside its public names.

Of a `Context` they may read `id`, `ended` and `gradients`, and they may keep weak references to
one. `grad_lock` must be held for as long as a `.grad` holds a context's gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mpirpc.autograd._guard import Guard, grad_lock
from mpirpc.rpc.internal import Context, Runtime, recording, running

__all__ = ["Context", "Guard", "current_context", "grad_lock", "inside"]


def current_context() -> Context | None:
    """Return the context of this thread's `with` block, handler or backward pass, or None."""
    if recording.context is None and running.backward_pass is not None:
        return running.backward_pass.context
    return recording.context


@contextlib.contextmanager
def inside(context_id: int) -> Iterator[None]:
    """Record the block's calls in an existing context, which must have reached this rank."""
    outer, recording.context = recording.context, Runtime().contexts.find(context_id)
    try:
        yield
    finally:
        recording.context = outer
