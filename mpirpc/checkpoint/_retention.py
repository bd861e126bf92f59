"""Which steps a manager keeps, and which a rollback abandons: policy, apart from the files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Line(NamedTuple):
    """A line of saves. Each save records its own, and the run's folder keeps the latest."""

    rollbacks: int = 0  # how many led to it
    abandoned: frozenset[str] = frozenset()  # by generation, since a step may be saved again


class Record(NamedTuple):
    """What a step's manifest tells a manager."""

    generation: str
    metric: float | None
    line: Line


def latest_line(records: Mapping[int, Record], kept: Line) -> Line:
    lines = [kept, *(record.line for record in records.values())]
    latest = max(line.rollbacks for line in lines)
    lists = [line.abandoned for line in lines if line.rollbacks == latest]
    return Line(latest, frozenset().union(*lists) & {r.generation for r in records.values()})


def line_from(step: int, records: Mapping[int, Record], latest: Line) -> Line:
    """The line that goes on from a step. It abandons every save that did not lead to that one."""
    own = records[step].line
    abandoned = frozenset(
        generation
        for other, (generation, _, line) in records.items()
        if other > step or line.rollbacks > own.rollbacks or generation in own.abandoned
    )
    return latest if abandoned == latest.abandoned else Line(latest.rollbacks + 1, abandoned)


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
        """The steps that have a metric, the best first, and of equals the latest."""
        sign = 1 if self.mode == "min" else -1
        rated = [(sign * m, -step) for step, m in metrics.items() if m is not None]
        return [-step for merit, step in sorted(r for r in rated if not math.isnan(r[0]))]

    def expired(self, good: Mapping[int, float | None], damaged: set[int], saved: int) -> list[int]:
        """The steps to delete, once step `saved` is committed. `good` gives each one's metric.

        Later steps are another run's, or were skipped as damaged: they neither count nor go.
        """
        if self.keep is None:
            return []
        recent = sorted(step for step in {*good, saved} if step <= saved)[-self.keep :]
        best = self.by_merit(good)[: self.keep_best]
        return [
            step
            for step in sorted({*good, *damaged})
            if step < recent[0]
            and step not in best
            and not (self.keep_every and step % self.keep_every == 0)
        ]
