"""Optimizers, gradient clipping and loss scaling for parameters on many workers."""

from mpirpc.optim._optimizer import DistributedOptimizer, clip_grad_norm_
from mpirpc.optim._scaler import GradScaler

__all__ = ["DistributedOptimizer", "GradScaler", "clip_grad_norm_"]
