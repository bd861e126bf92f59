"""The environment variables that say how long a rank may be silent."""

from __future__ import annotations

import math
import os

from mpirpc.errors import LaunchError


def warn_after() -> float:
    """Seconds of silence after which a rank is named in a warning."""
    return _seconds("MPIRPC_WARN_AFTER", 30.0)


def lost_after() -> float:
    """Seconds of silence after which a rank counts as dead, and the job ends."""
    return _seconds("MPIRPC_LOST_AFTER", math.inf)


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise LaunchError(f"{name} must be a number of seconds from 1 up, or inf; it is {text!r}")
    return seconds
