"""The package's logger, and the wording of ranks, workers and functions in messages."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterable, Mapping

log = logging.getLogger("mpirpc")

FEW = 8  # pass this as `most`, to keep a message short in a job of any size


def name_ranks(ranks: Iterable[int], most: int | None = None) -> str:
    """Return text such as `rank 3`, or `ranks 0, 2, 5-9`.

    At most `most` numbers or ranges are spelled out. The remaining ranks are only counted.
    """
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    # Within a run of consecutive ranks, a rank minus its position in the list is constant.
    for _, group in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in group]
        runs += [run] if len(run) > 2 else [[rank] for rank in run]
    shown = runs[:most]
    parts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in shown]
    rest = len(ordered) - sum(map(len, shown))
    return f"rank{'s' if len(ordered) > 1 else ''} {_listed(parts, rest)}"


def name_workers(names: Mapping[int, str], most: int | None = None) -> str:
    """Return text such as `ps (rank 0), trainer (rank 2)`, given the name of each rank."""
    parts = [f"{name} ({name_ranks([rank])})" for rank, name in names.items()][:most]
    return _listed(parts, len(names) - len(parts))


def _listed(parts: list[str], rest: int) -> str:
    return ", ".join(parts) + (f" and {rest} more" if rest else "")


def name_of(function: object) -> str:
    """Return a short name for the target of a call. A string is taken to be the name already."""
    while isinstance(function, functools.partial):
        function = function.func
    name = function if isinstance(function, str) else getattr(function, "__qualname__", None)
    name = name if isinstance(name, str) else type(function).__qualname__
    # torch's built-in functions carry the name of a private class in their `__qualname__`.
    return name.replace("_VariableFunctionsClass.", "torch.")
