"""All that other packages may use of autograd, beside its public names.

Of a `Context` they use `id`, `ended` and `gradients`, and they keep weak references to it.
`grad_lock` must be held while `.grad` holds a context's gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mpirpc.autograd._leaves import grad_lock
from mpirpc.rpc._agent import current
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._threads.local import local

__all__ = ["Context", "current_context", "grad_lock", "inside"]


def current_context() -> Context | None:
    """The context of this thread's `with` block, of its handler, or of its backward pass."""
    if local.context is None and local.backward_pass is not None:
        return local.backward_pass.context
    return local.context


@contextlib.contextmanager
def inside(context_id: int) -> Iterator[None]:
    """Make the block's calls in a context that has reached this rank."""
    outer, local.context = local.context, current.agent().contexts.find(context_id)
    try:
        yield
    finally:
        local.context = outer
