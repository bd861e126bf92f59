"""Optimizers for parameters on many workers."""

from mpirpc.optim._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
