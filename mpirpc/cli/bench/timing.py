"""Times contenders in turn, so that a change in the machine's speed reaches all of them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

OURS = "mpirpc"


@dataclass
class Row:
    """The median seconds that each contender takes for one piece of work."""

    work: str
    seconds: dict[str, float]


def samples(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    repeats: int,
    between: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """In each round, every contender warms up with one call and is then timed `repeats` times."""
    taken: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            between()
            work()
            for _ in range(repeats):
                start = time.perf_counter()
                work()
                taken[name].append(time.perf_counter() - start)
    return taken


def sample_for(
    work: Callable[[], object], seconds: float, before: Callable[[], object] = lambda: None
) -> list[float]:
    """Warm `work` up, then time it for about `seconds` and at least three times.

    `before` runs ahead of each call, and is not timed.
    """
    taken: list[float] = []
    # The first pass is the warm-up, whose times are dropped.
    for least, length in ((2, seconds / 5), (3, seconds)):
        taken, end = [], time.perf_counter() + length
        while len(taken) < least or time.perf_counter() < end:
            before()
            start = time.perf_counter()
            work()
            taken.append(time.perf_counter() - start)
    return taken


def medians(work: str, taken: Mapping[str, Sequence[float]]) -> Row:
    return Row(work, {name: statistics.median(times) for name, times in taken.items()})


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def table(rows: Sequence[Row]) -> str:
    """Return a Markdown table. A peer's time has its ratio to ours: over 1, we are faster."""
    names = list(dict.fromkeys([OURS, *(name for row in rows for name in row.seconds)]))

    def cell(row: Row, name: str) -> str:
        if name not in row.seconds:
            return ""
        text = duration(row.seconds[name])
        return text if name == OURS else f"{text} ({row.seconds[name] / row.seconds[OURS]:.2f}x)"

    body = [[row.work, *(cell(row, name) for name in names)] for row in rows]
    return markdown([["work", *names], *body])


def markdown(cells: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose heading is the first row."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
