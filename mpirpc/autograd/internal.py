"""What other packages may use of autograd, beside its public names.

Of a `Context` they may use `id`, `ended`, `gradients`, `stepped`, `has_run_backward` and
`deferred`, and they may keep weak references to one. `grad_lock` must be held for as long as a
`.grad` holds a context's gradient.
"""

from __future__ import annotations

from mpirpc.autograd._guard import Guard, grad_lock
from mpirpc.autograd._stand_ins import remote_parameter_of
from mpirpc.autograd._unstepped import User, before_step, owners_may_have_unstepped, would_miss
from mpirpc.rpc.internal import Context, recording, running

__all__ = [
    "Context",
    "Guard",
    "User",
    "before_step",
    "current_context",
    "grad_lock",
    "owners_may_have_unstepped",
    "remote_parameter_of",
    "would_miss",
]


def current_context() -> Context | None:
    """Return the context of this thread's `with` block, handler or backward pass, or None."""
    if recording.context is None and running.backward_pass is not None:
        return running.backward_pass.context
    return recording.context
