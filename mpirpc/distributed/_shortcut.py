"""The blocking barrier and the small blocking sum, in the fewest Python calls.

Such a call takes half the time that it would as an `Operation`. It makes the same call to MPI, so
ranks need not agree on which way they take. Each method returns False if it did nothing.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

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

    def barrier(self, opts: Any) -> bool:
        if opts.asyncOp or not self.enabled or is_profiling() or opts.timeout != _NO_TIMEOUT:
            return False
        return self._queue.run_if_idle("barrier", None, self._wire.barrier)

    def all_reduce(self, tensors: Any, opts: Any) -> bool:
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
            and queue.take_if_idle()
        ):
            return False
        try:
            self._wire.sum_small(address, length, datatype)
        except BaseException as error:
            queue.fail("all_reduce", error, tensor)
        finally:
            queue.release()
        return True
