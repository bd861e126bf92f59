"""The interface between a checkpoint and the objects whose state lies on other workers.

Such a module or optimizer has a method `__remote_parts__`. That of a module returns RRefs: to the
real module, or to the chunks of its `weight`. That of an optimizer returns an `OptimizerPart` for
each owner. The owners save those parts themselves, so a module skips them inside `left_out`.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

_left_out = ContextVar("mpirpc.remote_state_left_out", default=False)
_chunks = WeakIdKeyDictionary()  # not an attribute, which a copy of the parameter would keep


class Place(NamedTuple):
    """Which owner has which rows of a table."""

    owner: int
    start: int
    stop: int


class Chunk(NamedTuple):
    """Marks a parameter as some rows of a table, which counts as one parameter when it is saved."""

    table: str  # unique to the table
    places: tuple[Place, ...]  # of all its chunks, in order
    number: int

    @property
    def rows(self) -> slice:
        return slice(*self.places[self.number][1:])

    @property
    def table_rows(self) -> int:
        return self.places[-1].stop

    def mark(self, parameter: torch.Tensor) -> None:
        _chunks[parameter] = self

    def is_by_row(self, state: object) -> bool:
        """Whether a piece of an optimizer's state for this chunk has something for each row."""
        rows = self.rows
        return isinstance(state, torch.Tensor) and state.shape[:1] == (rows.stop - rows.start,)


def chunk_of(parameter: torch.Tensor) -> Chunk | None:
    return _chunks.get(parameter)


class OptimizerPart(NamedTuple):
    optimizer: Any  # an RRef to one owner's optimizer
    groups: list[list[int]]  # the numbers that its parameters have in the whole, by group
    chunks: dict[int, Chunk]  # the parameters that are chunks of a table, by position on this owner

    @property
    def numbers(self) -> list[int]:
        return [number for group in self.groups for number in group]


def group_sizes(parts: Sequence[OptimizerPart]) -> list[int]:
    """Return how many parameters each group would have in one process."""
    groups = zip(*(part.groups for part in parts), strict=True)
    return [len({number for numbers in group for number in numbers}) for group in groups]


def number_group(
    parts: dict[int, OptimizerPart],
    members: Sequence[tuple[int, Chunk | None]],
    new_number: Callable[[], int],
) -> None:
    """Number a group's parameters as one process would, where all chunks of a table are one."""
    present = defaultdict(list)
    for _, chunk in members:
        if chunk is not None:
            present[chunk.table].append(chunk.number)
    counts = {owner: len(part.numbers) for owner, part in parts.items()}
    for part in parts.values():
        part.groups.append([])
    tables: dict[str, int] = defaultdict(new_number)
    for owner, chunk in members:
        part = parts[owner]
        if chunk is not None and sorted(present[chunk.table]) == [*range(len(chunk.places))]:
            part.chunks[counts[owner] + len(part.groups[-1])] = chunk
            part.groups[-1].append(tables[chunk.table])
        else:
            part.groups[-1].append(new_number())


def is_stand_in(value: object) -> bool:
    return hasattr(type(value), "__remote_parameter__")


def has_parts(value: object) -> bool:
    return hasattr(type(value), "__remote_parts__")  # an instance may forward any attribute


def is_left_out() -> bool:
    return _left_out.get()


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """Have `state_dict` and `load_state_dict` skip the modules that live on other workers."""
    token = _left_out.set(True)
    try:
        yield
    finally:
        _left_out.reset(token)
