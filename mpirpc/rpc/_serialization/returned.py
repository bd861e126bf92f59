"""Sends a result as it was when its handler returned, and copies no more than that takes.

A parameter server returns its own weights, and steps them again as soon as the handler has let go
of its lock. So the result must be copied before another thread can write it. We cannot take that
lock, but we have the GIL, without which no thread can start a write:

- Encoding plain tensors and containers never releases the GIL, and meanwhile other threads wait
  longer than usual before they take it by force (`_process/gil.py`).
- Small tensors are copied into the message as they are encoded. Large ones are then copied all in
  one call from C, which Python cannot interrupt. Those that nothing else can reach, as a fresh
  result or the call's own arguments, are not copied at all (`_memory/reach.py`).

Python may still hand the GIL over in the middle of a very long pickle, and a write may have been
running already. So autograd's count of each tensor's writes is compared before and after. If one
differs, the result is encoded again. But if it has several tensors and another thread has run
meanwhile, that thread may now be halfway through updating them, and the call fails instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import operator
import resource
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from mpirpc._memory.kinds import count_of_writes, counting_writes
from mpirpc._memory.pool import StoragePool
from mpirpc._memory.reach import Reach
from mpirpc._memory.views import Loan
from mpirpc._process import gil
from mpirpc._process.interrupts import uninterruptible

_T = TypeVar("_T")

# mpirpc's own optimizer steps and loads hold this while they write. See `_parameters/versions.py`.
update_lock = threading.RLock()
updates_begun = [0]  # each adds one, once it has the lock and before it writes

_ATTEMPTS = 5
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_sleep_with_gil = ctypes.PyDLL(None).usleep
_SETTLING_MICROSECONDS = 1000


class ChangedError(Exception):
    """Another thread wrote a result's tensors before they had been copied."""


def _context_switches() -> int:
    """Return a count that rises whenever this thread has left its core, as to wait for the GIL."""
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw


class Returned:
    """A handler's result. Its maker should keep no other reference to it, or to the arguments.

    `is_fetched` marks the value of an RRef, which has no moment of return. Any state that it has
    had since the fetch began will do.
    """

    __slots__ = (
        "_after",
        "_attempt",
        "_before",
        "_counted",
        "_is_fetched",
        "_is_settled",
        "_loans",
        "_switches",
        "_was_switched",
        "arguments",
        "linked",
        "tensors",
        "value",
    )

    def __init__(self, value: object, arguments: object = None, is_fetched: bool = False) -> None:
        self._switches = _context_switches()
        self.value, self.arguments, self._is_fetched = value, arguments, is_fetched
        self.tensors: list[torch.Tensor] = []  # all that encoding has met or made
        self.linked: Sequence[torch.Tensor] = ()  # the message's own list of some of them
        self._counted: list[torch.Tensor] = []  # those that have a count of writes
        self._before: list[int]  # their counts, from before they were read
        self._after: list[int] | None  # and from the end of `copy_shared`, if that has copied any
        self._is_settled: bool  # whether no write ended during the last of its copies
        self._loans: Sequence[Loan]  # those of the message, if none of them had to be copied

    def encode(self, attempt: Callable[[Returned], _T], pool: StoragePool) -> _T:
        """Return `attempt(self)`, once nothing has written the value's tensors during it."""
        try:
            gil.hold(id(self))
            return self._encode(attempt, pool)
        finally:
            gil.let_go(id(self))

    def _encode(self, attempt: Callable[[Returned], _T], pool: StoragePool) -> _T:
        for self._attempt in range(_ATTEMPTS):
            begun = updates_begun[0]
            was_updating = not self._attempt and _is_updating()
            with update_lock if self._attempt else contextlib.nullcontext():
                self.tensors, self._counted, self._before, self._after = [], [], [], None
                self._is_settled, self._loans = False, ()
                encoded = attempt(self)
                is_unchanged = self._before == (self._after or self._counts())
            # An update may also have begun before the counts were first read, and then paused.
            was_updating |= is_unchanged and not self._attempt and begun != updates_begun[0]
            if was_updating and (self._after is not None or self._is_shared(pool)):
                continue
            if is_unchanged:
                return encoded
            if not (self._attempt or self._may_be_later()):
                break
            if self._is_settled:
                return encoded
        raise ChangedError

    def _counts(self) -> list[int]:
        return [*map(count_of_writes, self._counted)]

    def _may_be_later(self) -> bool:
        """Whether a later state of the value is as good as the one that has been lost."""
        if self._is_fetched or len({*map(_storage_id, self.tensors)}) == 1 or _is_updating():
            return True
        # If no other thread has run, the write had begun before the handler returned.
        is_copied = self._after is not None
        return not (self._was_switched if is_copied else _context_switches() != self._switches)

    def meet(self, tensors: Sequence[torch.Tensor]) -> None:
        """The encoder calls this before it reads some tensors."""
        self.tensors += tensors
        if len(tensors) < 2 or not counting_writes(tensors[:1]):
            tensors = counting_writes(tensors)
        try:
            self._before += [*map(count_of_writes, tensors)]
        except RuntimeError:  # there is an inference tensor among them after all
            self._before += map(count_of_writes, tensors := counting_writes(tensors))
        self._counted += tensors

    def _reach(self, loans: Sequence[Loan], pool: StoragePool) -> Reach:
        held = [self.value, self.arguments, *self.tensors, *self._counted, *self.linked]
        held += itertools.chain.from_iterable(loan.storages for loan in loans)
        return Reach([loan for loan in loans if not loan.storages], pool, held)

    def _is_shared(self, pool: StoragePool) -> bool:
        """Whether something else can reach any of the tensors."""
        reach = self._reach(self._loans, pool)
        return not reach.are_private_storages([*map(_storage_id, self.tensors)])

    def shares_gpu_tensors(self, tensors: Sequence[Any], pool: StoragePool) -> bool:
        """Whether something else can reach any of these pairs' tensors."""
        return not Reach([self, self.linked, tensors], pool).are_private_storages(
            [_storage_id(pair[0]) for pair in tensors]
        )

    @uninterruptible
    def copy_shared(self, loans: Sequence[Loan], pool: StoragePool) -> list[Loan]:
        """Return the loans, with a copy in place of each that something else could change."""
        reach = self._reach(loans, pool)
        shared = [at for at in range(len(loans)) if not _is_private(loans[at], reach)]
        result = list(loans)
        if not shared:
            self._loans = tuple(loans)
            return result
        sources = [loans[at].view for at in shared]
        copies: list[Any] = [pool.take_array(len(source)).data for source in sources]
        self._was_switched = _context_switches() != self._switches

        def copying() -> Iterable[object]:
            return map(operator.setitem, copies, itertools.repeat(slice(None)), sources)

        def counting() -> Iterable[object]:
            return map(list, [map(count_of_writes, self._counted)])

        actions = [copying(), counting()]
        if self._was_switched or self._attempt:
            # A write may be running. It gets the time of a nap and of one copy to end.
            actions = [map(_sleep_with_gil, [_SETTLING_MICROSECONDS]), *actions]
            actions += copying(), counting()
        # These iterators are all written in C, so no other thread gets the GIL until the last ends.
        counts: Any = [each for each in [*itertools.chain(*actions)] if type(each) is list]
        self._after, self._is_settled = counts[-1], counts[:-1] == counts[-1:]
        for at, copy in zip(shared, copies, strict=True):
            if not loans[at].is_intact():
                raise ValueError("a tensor was resized while it was being copied")
            result[at] = Loan(copy)
        return result

    def was_copied_on_gpu(self) -> None:
        """The copies of GPU tensors have only now been queued, so their writes count until now."""
        self._after, self._is_settled = None, False


def _is_updating() -> bool:
    """Whether another thread is in one of mpirpc's own steps or loads."""
    if not update_lock.acquire(blocking=False):
        return True
    update_lock.release()
    return False


def _storage_id(tensor: torch.Tensor) -> int:
    try:
        return id(tensor.untyped_storage())
    except RuntimeError:  # it is sparse, or wraps other tensors
        return id(tensor)


def _is_private(loan: Loan, reach: Reach) -> bool:
    if not loan.storages:
        return reach.is_private_array(id(loan.view.obj))
    return reach.are_private_storages([*map(id, loan.storages)])
