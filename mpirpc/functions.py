"""Decorators for functions that are called by RPC."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

__all__ = ["async_execution"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def async_execution(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that returns a future, so that an RPC to it gets the future's outcome.

    No thread on the callee waits for the future. Put this below `staticmethod` or `classmethod`.

    Args:
        fn: The function.

    Returns:
        The marked function, which can still be called directly.
    """

    @functools.wraps(fn)
    def marked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return fn(*args, **kwargs)

    wrapper: Any = marked
    wrapper._mpirpc_async = True
    return wrapper
