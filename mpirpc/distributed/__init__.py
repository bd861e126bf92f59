"""An MPI backend for torch.distributed, on the stock torch wheel.

    import mpirpc.distributed
    torch.distributed.init_process_group("mpi")

The import registers the backends "mpi" and "mpirpc" and the init method "mpi://". It starts
neither MPI nor CUDA.
"""

from mpirpc.distributed._registration import register

__all__: list[str] = []

register()
del register
