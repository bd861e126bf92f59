"""All that checkpoint may use of nn, beside its public names."""

from mpirpc.nn._torch_private import tensors_in
from mpirpc.nn._turns import Turn

__all__ = ["Turn", "tensors_in"]
