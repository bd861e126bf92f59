"""What an object whose state lies on other workers agrees with whoever saves that state.

Such a module or optimizer has a method `__remote_parts__`, which lists a pair for each part: an
RRef to the real module or optimizer and, for an optimizer, the numbers that its parameters have in
the whole. The owners save those parts themselves, so a module skips them inside `left_out`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_left_out = ContextVar("mpirpc.remote_state_left_out", default=False)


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
