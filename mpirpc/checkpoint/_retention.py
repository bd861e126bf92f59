"""Which steps belong to a run, and which of those a manager keeps. It is policy, with no files.

A manager deletes only its *own* steps: those that it saved, and those that led to the step that it
restored. Every other step in the folder is *abandoned* by its next save, which means that a restore
passes over it and that it stays on disk. Steps are told apart by their generation, since a number
can be saved again.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Lineage(NamedTuple):
    """The steps that a save has abandoned. Each save records its own, and the newest one holds."""

    rollbacks: int = 0  # how many times the list has changed
    abandoned: frozenset[str] = frozenset()

    def abandoning(self, generations: frozenset[str]) -> Lineage:
        return self if generations == self.abandoned else Lineage(self.rollbacks + 1, generations)


class Record(NamedTuple):
    """What a step's manifest tells a manager."""

    generation: str
    metric: float | None
    lineage: Lineage


def newest_lineage(
    records: Mapping[int, Record], kept: Lineage, present: Collection[str]
) -> Lineage:
    """Return the lineage that holds. `kept` is the folder's own copy, which may lag behind.

    A step that was copied in from another folder brings that folder's list, which names no
    generation that is known here, and does not count.
    """
    known = kept.abandoned.union(present)
    recorded = (record.lineage for record in records.values())
    lineages = [kept, *(it for it in recorded if not it.abandoned or it.abandoned & known)]
    newest = max(each.rollbacks for each in lineages)
    lists = [each.abandoned for each in lineages if each.rollbacks == newest]
    return Lineage(newest, frozenset().union(*lists))


def leading_to(
    step: int, records: Mapping[int, Record], ancestors: Collection[str] | None, now: Lineage
) -> dict[int, str]:
    """Return the generation of a step, and of each earlier step that led to it, by number.

    `ancestors` is the step's own list of those. It has none if mpirpc 0.1 or a plain `save` wrote
    it, and then goes on from the earlier steps that were not abandoned.
    """
    last = records[step]

    def is_ancestor(record: Record) -> bool:
        if ancestors is not None:
            return record.generation in ancestors
        if last.generation not in now.abandoned:
            return record.generation not in now.abandoned
        is_older = record.lineage.rollbacks <= last.lineage.rollbacks
        return is_older and record.generation not in last.lineage.abandoned

    earlier = {n: it.generation for n, it in records.items() if n < step and is_ancestor(it)}
    return {**earlier, step: last.generation}


@dataclass(frozen=True)
class Retention:
    keep: int | None
    keep_every: int | None
    keep_best: int
    mode: str

    def __post_init__(self) -> None:
        for name, least in (("keep", 1), ("keep_every", 1), ("keep_best", 0)):
            number = getattr(self, name)
            if (number is not None or not least) and (type(number) is not int or number < least):
                raise ValueError(f"{name} must be a whole number from {least} up, not {number!r}")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")

    def by_merit(self, metrics: Mapping[int, float | None]) -> list[int]:
        """Return the steps that have a metric, the best first. Of equals, the latest is first."""
        sign = 1 if self.mode == "min" else -1
        rated = [(sign * m, -step) for step, m in metrics.items() if m is not None]
        return [-step for merit, step in sorted(r for r in rated if not math.isnan(r[0]))]

    def expired(self, metrics: Mapping[int, float | None]) -> list[int]:
        """Return the steps to delete, given the metric of each of the manager's own."""
        if self.keep is None:
            return []
        best = self.by_merit(metrics)[: self.keep_best]
        return [
            step
            for step in sorted(metrics)[: -self.keep]
            if step not in best and not (self.keep_every and step % self.keep_every == 0)
        ]
