"""PyTorch's distributed RPC stack on MPI."""

__version__ = "0.1.0"
