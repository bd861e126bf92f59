"""The environment variables: how long a rank may be silent, and how GPU tensors travel."""

from __future__ import annotations

import math
import os

from mpirpc.errors import LaunchError

GPU_ROUTES = ("host", "ipc", "mpi")


def warn_after() -> float:
    """Seconds of silence after which a rank is named in a warning."""
    return _seconds("MPIRPC_WARN_AFTER", 30.0)


def lost_after() -> float:
    """Seconds of silence after which a rank counts as dead, and the job ends."""
    return _seconds("MPIRPC_LOST_AFTER", math.inf)


def gpu_route() -> str:
    text = os.environ.get("MPIRPC_GPU_ROUTE", "")
    route = text.strip().lower() or GPU_ROUTES[0]
    if route not in GPU_ROUTES:
        raise LaunchError(
            f"MPIRPC_GPU_ROUTE must be one of {', '.join(GPU_ROUTES)}; it is {text!r}"
        )
    return route


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise LaunchError(f"{name} must be a number of seconds from 1 up, or inf; it is {text!r}")
    return seconds
