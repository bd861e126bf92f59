"""Importing this registers the joblib backend "mpirpc", which runs jobs on an `Executor`.

The keywords of `joblib.parallel_config("mpirpc", ...)` go to that executor.

joblib pickles a batch's arguments anew for each batch, and they usually hold the same large arrays.
So each large array or tensor is replaced by an RRef from `put`, wherever it lies in the arguments.
It is recognized by a hash of its bytes. Its identity would not do: a program may fill one buffer
again and again, and pandas makes new views each time that it is pickled.

joblib submits from several threads, and its calls may share a backend. `_Backend._lock` guards the
executor and the arrays.
"""

from __future__ import annotations

import concurrent.futures
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import joblib
import numpy as np
import torch
import xxhash
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

import mpirpc
from mpirpc._memory.kinds import are_plain
from mpirpc._memory.views import bytes_of
from mpirpc.rpc.internal import Prepickled, RRef

__all__: list[str] = []

_LARGE_BYTES = 1 << 20  # as joblib's own backends
_REMEMBERED = 4  # an array is kept until it has been unused for this many batches for each slot


class _SharedArrays:
    """The large arrays of the latest batches."""

    def __init__(self, batches: int) -> None:
        self._batches, self._batch = batches, 0
        # By hash: the array's bytes, and the last batch that had them. The oldest come first.
        self._known: OrderedDict[bytes, tuple[RRef[np.ndarray], int]] = OrderedDict()

    def pickle(self, batch: object) -> Prepickled:
        self._batch += 1
        while self._known and next(iter(self._known.values()))[1] < self._batch - self._batches:
            self._known.popitem(last=False)
        rules: dict[type, Any] = dict.fromkeys((np.ndarray, np.memmap), self._array)
        return Prepickled(batch, {**rules, torch.Tensor: self._tensor})

    def clear(self) -> None:
        self._known.clear()

    def _array(self, array: np.ndarray) -> Any:
        is_in_file = _is_in_file(array)
        if (array.nbytes < _LARGE_BYTES and not is_in_file) or array.dtype.hasobject:
            return NotImplemented
        order: Any = "F" if np.isfortran(array) else "C"
        data = self._share(np.asarray(array).ravel(order).view(np.uint8))
        return _read_array, (data, array.dtype, array.shape, order, is_in_file)

    def _tensor(self, tensor: torch.Tensor) -> Any:
        is_plain = are_plain([tensor]) and not (tensor.requires_grad or vars(tensor))
        if not (is_plain and tensor.nbytes >= _LARGE_BYTES and tensor.is_contiguous()):
            return NotImplemented
        data = self._share(np.asarray(bytes_of(tensor)))
        return _read_tensor, (data, tensor.dtype, tensor.shape)

    def _share(self, data: np.ndarray) -> RRef[np.ndarray]:
        digest = xxhash.xxh3_128_digest(data.data)
        known = self._known.pop(digest, None)
        rref = mpirpc.put(data) if known is None else known[0]
        self._known[digest] = rref, self._batch
        return rref


def _is_in_file(array: Any) -> bool:
    """Whether a write to this array would reach a file, as joblib's own backends let it."""
    while isinstance(array, np.ndarray):
        if getattr(array, "mode", None) in ("r+", "w+"):
            return True
        array = array.base
    return False


def _read_array(
    data: RRef[np.ndarray], dtype: Any, shape: Any, order: Any, is_in_file: bool
) -> np.ndarray:
    array = data.to_here(timeout=0).view(dtype).reshape(shape, order=order)
    if is_in_file:  # a write to this copy would be lost
        array.flags.writeable = False
    return array


def _read_tensor(data: RRef[np.ndarray], dtype: torch.dtype, shape: Any) -> torch.Tensor:
    return torch.frombuffer(data.to_here(timeout=0), dtype=dtype).view(shape)


def _run_joblib_batch(batch: Prepickled) -> object:
    return batch.load()()


class _Backend(AutoBatchingMixin, ParallelBackendBase):
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        if options.get("workers") is not None and not isinstance(options["workers"], str):
            options["workers"] = [*options["workers"]]
        self._options, self._slots, self._lock = options, 0, threading.RLock()
        self._open: tuple[mpirpc.Executor, _SharedArrays] | None = None
        self._unfinished: set[concurrent.futures.Future[Any]] = set()

    def _count_slots(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0")
        workers = len(self._options.get("workers") or ()) or max(len(mpirpc.workers()) - 1, 1)
        slots = workers * self._options.get("tasks_per_worker", 1)
        slots = min(slots, self._options.get("max_workers") or slots)
        n_jobs = n_jobs or self.default_n_jobs
        return min(n_jobs, slots) if n_jobs > 0 else max(slots + 1 + n_jobs, 1)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # Told 1, joblib runs the jobs itself. So say 2 for one slot, unless the program asks for 1.
        return 1 if n_jobs == 1 else max(self._count_slots(n_jobs), 2)

    def compute_batch_size(self) -> int:
        # The executor's timeout covers a batch, and the program means it for one job.
        return 1 if self._options.get("timeout") else super().compute_batch_size()

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **_: Any) -> int:
        self.parallel, self._slots = parallel, self._count_slots(n_jobs)
        return self.effective_n_jobs(n_jobs)

    def submit(
        self, func: Callable[[], object], callback: Callable[[Any], object] | None = None
    ) -> concurrent.futures.Future[Any]:
        try:
            with self._lock:
                executor, arrays = self._open = self._open or (
                    mpirpc.Executor(**{**self._options, "max_workers": self._slots}),
                    _SharedArrays(_REMEMBERED * self._slots),
                )
                batch = arrays.pickle(func)
            future = executor.submit(_run_joblib_batch, batch)
        except Exception as error:
            # joblib also submits from callbacks, and would wait for ever if one of those raised.
            future = concurrent.futures.Future()
            future.set_exception(error)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: concurrent.futures.Future[Any]) -> object:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in self._unfinished.copy():
            future.cancel()
        self.terminate()

    def terminate(self) -> None:
        with self._lock:
            if self._open is not None:
                self._open[1].clear()
            self._open = None  # an executor that is dropped ends after its last task
        self.reset_batch_stats()


joblib.register_parallel_backend("mpirpc", _Backend)
