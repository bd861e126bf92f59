"""The blocking barrier and the small blocking sum, in the fewest Python calls.

Such a call takes half the time that it would as an `Operation`. It makes the same call to MPI, so
ranks need not agree on which way they take. Each method returns False if it did nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from mpirpc._mpi import library
from mpirpc._mpi.transfer import collectives
from mpirpc._mpi.transfer.collectives import Collectives
from mpirpc.distributed._queue import OperationQueue
from mpirpc.distributed._reductions import NATIVE
from mpirpc.distributed._torch_private import is_profiling

_NO_TIMEOUT = dist.BarrierOptions().timeout
_SUM = dist.ReduceOp.SUM


class Shortcut:
    def __init__(self, queue: OperationQueue, wire: Collectives, enabled: bool) -> None:
        self.enabled = enabled
        self._queue, self._wire = queue, wire
        mpi = library.start()
        self._datatypes = {dtype: getattr(mpi, name) for dtype, (name, _) in NATIVE.items()}

    def barrier(self, opts: c10d.BarrierOptions) -> bool:
        if opts.asyncOp or not self.enabled or is_profiling() or opts.timeout != _NO_TIMEOUT:
            return False
        if self._queue.entries or self._queue.is_busy:
            return False
        self._queue.run("barrier", self._wire.begin_barrier)
        return True

    def all_reduce(
        self, tensors: torch.Tensor | Sequence[torch.Tensor], opts: c10d.AllreduceOptions
    ) -> bool:
        if opts.asyncOp or type(tensors) is not list or len(tensors) != 1:
            return False
        tensor, queue = tensors[0], self._queue
        if not (
            type(tensor) is torch.Tensor
            and (datatype := self._datatypes.get(tensor.dtype)) is not None
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and (length := tensor.nbytes) <= collectives.SMALL_BYTES
            # With its storage freed, a tensor's address is just its offset.
            and (address := tensor.data_ptr()) > tensor.storage_offset() * 8
            and opts.reduceOp == _SUM
            and opts.timeout == _NO_TIMEOUT
            and self.enabled
            and not is_profiling()
            and not (queue.entries or queue.is_busy)
        ):
            return False
        queue.run("all_reduce", self._wire.sum_small, tensor, address, length, datatype)
        return True
