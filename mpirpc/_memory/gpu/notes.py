"""Tells which GPU memory is complete without the work that is queued behind an NCCL collective.

At each collective, RPC takes `Notes` of the tensors that it knows of: where each storage lies, and
how many writes torch has counted. A storage is *complete* for that collective while neither has
changed. A storage that has no note is not.

torch does not count every write: not one through `.data`, for example. A handler then reads the
value from before the collective, which is where its call belongs in the order. The commonest such
writes are made to count all the same: those of collectives, receives, optimizers and norm layers.

Notes are by storage, so that they hold for a tensor's views too. They hold no tensor. A strong
reference would keep its memory alive, and `torch.utils.swap_tensors` refuses a tensor that has a
weak one. A `Watch` has a weak reference to the storage, and an empty tensor that shares the count.

Most collectives are never gone round. So taking notes only copies numbers into lists, and the first
lookup sorts them by storage.

`lock` guards all notes and `pending`.
"""

from __future__ import annotations

import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from mpirpc._memory._torch_private import storage_users
from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu._torch_private import counter_of
from mpirpc._memory.gpu._torch_private import dense_parts as dense_parts
from mpirpc._memory.kinds import count_of_writes

Storage = torch.UntypedStorage

MOST_TENSORS = 16384  # of one value; more would take too long to note at every collective
_BURST_SECONDS = 0.5  # how much time the searches of one value may take beyond their share

lock = threading.RLock()
pending: list[Any] = []  # the `Notes` of the collectives that may not have ended, oldest first


def storage_of(tensor: torch.Tensor) -> Storage | None:
    """Return a dense tensor's storage, or None if it is of another kind or only wraps tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return None if is_wrapper or tensor.layout is not torch.strided else tensor.untyped_storage()


def storages_of(tensors: Iterable[torch.Tensor]) -> list[Storage]:
    parts = (part for each in tensors if not each.is_cpu for part in dense_parts(each))
    return [each for each in map(storage_of, parts) if each is not None]


def has_tensors(storage: Storage) -> bool:
    return storage_users(storage) > 1  # its Python object is one user


class Watch(NamedTuple):
    """What shows whether a dense tensor has been written."""

    storage: weakref.ref[Storage]
    counter: torch.Tensor
    # Another storage, each write to which stands for a write to this one that torch does not count.
    proxy: weakref.ref[Storage] | None = None


def watch(tensor: torch.Tensor, proxy: torch.Tensor | None = None) -> Watch | None:
    """Return None if the writes cannot be counted, as to an inference tensor or foreign memory."""
    storage = storage_of(tensor)
    if storage is None or not storage.resizable() or (counter := counter_of(tensor)) is None:
        return None
    proxy_storage = None if proxy is None else weakref.ref(proxy.untyped_storage())
    return Watch(weakref.ref(storage), counter, proxy_storage)


class Reading(NamedTuple):
    """The counts of writes and the addresses of some tensors, at one moment."""

    watches: Sequence[Watch]
    counts: list[int]
    addresses: list[int | None]  # None for a storage that has been freed

    @classmethod
    def of(cls, watches: Sequence[Watch]) -> Reading:
        counts = [count_of_writes(each.counter) for each in watches]
        addresses = [None if (it := each.storage()) is None else it.data_ptr() for each in watches]
        return cls(watches, counts, addresses)


class Found(NamedTuple):
    """The outcome of a search for GPU tensors."""

    tensors: Sequence[Watch] = ()
    gradients: Sequence[Watch] = ()  # the `.grad` of those
    has_parameters: bool = False


class Census:
    """The GPU tensors of one value, which is too slow to search anew at every collective.

    In the long run, its searches take at most `share` of the time.
    """

    __slots__ = ("_next_search", "_share", "found", "is_stale")

    def __init__(self, share: float) -> None:
        self.is_stale = True  # the value may have got other tensors
        self.found = Found()
        self._share, self._next_search = share, -math.inf

    def read(self, search: Callable[[], Found]) -> list[Reading]:
        """Read the value's tensors. The newest may be missing, and then count as not complete."""
        tensors = Reading.of(self.found.tensors)
        self.is_stale |= None in tensors.addresses
        if self.is_stale and time.monotonic() >= self._next_search:
            began, self.is_stale = time.thread_time(), False
            self.found = search()
            earliest = max(self._next_search, time.monotonic() - _BURST_SECONDS / self._share)
            self._next_search = earliest + (time.thread_time() - began) / self._share
            tensors = Reading.of(self.found.tensors)
        return [tensors, Reading.of(self.found.gradients)]


class Note:
    """The state in which one storage is complete."""

    __slots__ = ("address", "counts", "is_read_behind", "maker", "storage", "watches", "writers")

    def __init__(self, storage: Storage, address: int | None, maker: object = None) -> None:
        self.storage, self.address = weakref.ref(storage), address
        self.watches: list[Watch] = []
        self.counts: list[int] = []  # one for each watch
        # The detour that has made it. With no watches, it is complete only for that detour.
        self.maker = None if maker is None else weakref.ref(maker)
        self.writers = 0  # the operators on detours whose writes `counts` does not have yet
        self.is_read_behind = False  # a call has queued a read behind the collective

    def add(self, tensor: torch.Tensor) -> None:
        """Count the writes through one more tensor on this storage."""
        if (new := watch(tensor)) is not None:
            self.watches.append(new)
            self.counts.append(count_of_writes(new.counter))

    def renew(self) -> None:
        """Take the storage's present state as complete."""
        self.counts = [count_of_writes(each.counter) for each in self.watches]
        self.address = None if (storage := self.storage()) is None else storage.data_ptr()

    def is_made_by(self, detour: object) -> bool:
        return self.maker is not None and self.maker() is detour

    def knows(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor's own count shows no write but the noted ones.

        An alias such as `.data` has a count of its own, which starts at 0.
        """
        return tensor.is_inference() or count_of_writes(tensor) in (0, *self.counts)


class Notes:
    """What is complete for one collective."""

    def __init__(self, readings: list[Reading]) -> None:
        self._readings = [*readings, _read_loose()]  # until the first lookup
        self._forgotten: list[set[int]] = []  # since those readings
        self._notes: dict[int, Note] = {}  # by the storage's id

    def find(self, storage: Storage | None) -> Note | None:
        if self._readings:
            self._sort_readings()
        note = self._notes.get(id(storage))
        return note if note is not None and note.storage() is storage else None

    def _sort_readings(self) -> None:
        notes: dict[int, Note] = {}
        forgotten = set[int]().union(*self._forgotten)
        for reading in self._readings:
            for each, count, address in zip(*reading, strict=True):
                if (storage := each.storage()) is not None and id(storage) not in forgotten:
                    note = notes.setdefault(id(storage), Note(storage, address))
                    note.watches.append(each)
                    note.counts.append(count)
        self._notes, self._readings, self._forgotten = notes | self._notes, [], []

    def if_complete(self, storage: Storage | None, detour: object) -> Note | None:
        """Return a storage's note if the storage is complete, as far as this detour goes."""
        if storage is None or (note := self.find(storage)) is None:
            return None
        if not note.watches:
            return note if note.is_made_by(detour) else None
        counts = [count_of_writes(each.counter) for each in note.watches]
        if not note.writers and (counts != note.counts or storage.data_ptr() != note.address):
            return None
        proxies = (each.proxy() for each in note.watches if each.proxy is not None)
        return note if all(self.if_complete(each, detour) for each in proxies) else None

    def put(self, note: Note) -> None:
        self._notes[id(note.storage())] = note

    def forget(self, ids: set[int]) -> None:
        """Drop the notes of the storages with these ids."""
        for key in self._notes.keys() & ids:
            del self._notes[key]
        if self._readings:
            self._forgotten.append(ids)


# The notes of the storages that have arrived or been made while a collective was pending, by id.
# No search may reach them, as when only an autograd graph has them.
_loose: dict[int, Note] = {}


def _read_loose() -> Reading:
    alive = [(key, note) for key, note in _loose.copy().items() if note.storage() is not None]
    _loose.clear()
    _loose.update(alive[-MOST_TENSORS:])
    return Reading.of([each for _, note in alive[-MOST_TENSORS:] for each in note.watches])


def note_new(tensors: Iterable[torch.Tensor], books: Sequence[Notes], maker: object) -> None:
    """Note in each of `books` that these dense tensors, whose memory is new, are complete."""
    notes: dict[int, Note] = {}
    for tensor in tensors:
        if (storage := storage_of(tensor)) is not None:
            notes.setdefault(id(storage), Note(storage, storage.data_ptr(), maker)).add(tensor)
    _loose.update(notes)
    for book in books:
        for note in notes.values():
            book.put(note)


def note_arrival(tensors: Iterable[torch.Tensor]) -> None:
    """Note the tensors of a message, which are complete for every stream."""
    if pending:
        with lock:
            note_new((it for it in tensors if not it.is_cpu), pending, streams.this_thread.detour)


def forget(tensors: Iterable[torch.Tensor]) -> None:
    """Note that writes to these tensors, which torch may not count, are behind every collective."""
    if pending:
        ids = {*map(id, storages_of(tensors))}
        with lock:
            for notes in pending:
                notes.forget(ids)


@functools.cache
def watch_optimizers() -> None:
    """Have each step count as a write. torch counts none if it is fused, or goes by `.data`."""
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and pending and streams.this_thread.detour is None:
        stepped = [it for group in optimizer.param_groups for it in group["params"]]
        states = [it for it in optimizer.state.values() if isinstance(it, dict)]
        stepped += [it for state in states for it in state.values()]
        forget(it for it in stepped if isinstance(it, torch.Tensor))
