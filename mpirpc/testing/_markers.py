"""Reads what a test's markers and the command line ask for."""

from __future__ import annotations

import math

import pytest


def is_with_mpi(config: pytest.Config) -> bool:
    return bool(config.getoption("with_mpi", False) or config.getoption("only_mpi", False))


def ranks(item: pytest.Item, key: str = "ranks") -> int | None:
    """Return the argument `key` of the closest `mpi` marker that has it, or None if none does."""
    for marker in item.iter_markers("mpi"):
        number = marker.kwargs.get(key)
        if number is not None:
            if not isinstance(number, int) or number < 1:
                raise pytest.UsageError(f"{item.nodeid}: {key} must be 1 or more, not {number!r}")
            return number
    return None


def seconds(config: pytest.Config, name: str, item: pytest.Item | None = None) -> float:
    """Return the setting `mpi_timeout` or `mpi_grace`: from a marker, an option or the ini file.

    A setting of zero means no limit, and is returned as infinity.
    """
    marker = None if item is None else item.get_closest_marker(name)
    value = config.getoption(name)
    if marker is not None:
        value = marker.args[0] if marker.args else marker.kwargs.get("seconds", "")
    value = config.getini(name) if value is None else value
    try:
        if float(value) >= 0:
            return float(value) or math.inf
    except (TypeError, ValueError):
        pass
    raise pytest.UsageError(f"{name} must be a number of seconds, not {value!r}")
