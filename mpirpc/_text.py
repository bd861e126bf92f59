"""The logger, and ranks and functions in words."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterable

log = logging.getLogger("mpirpc")


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0, 2, 5-9`."""
    ordered, parts = sorted(set(ranks)), []
    for _, group in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in group]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}"


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = function if isinstance(function, str) else getattr(function, "__qualname__", None)
    name = name if isinstance(name, str) else type(function).__qualname__
    return name.replace("_VariableFunctionsClass.", "torch.")
