"""Where a CheckpointManager that mpirpc 0.1.0 pickled looks for its Scope."""

from mpirpc.checkpoint._participants import Scope as Callers

__all__ = ["Callers"]
