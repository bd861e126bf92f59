"""Finalizers that run no Python code, for objects whose end must never be missed.

A signal's handler can run at the start of any Python function, and `__del__` is no exception. If
the handler raises there, Python prints the exception and drops it. The Ctrl-C is lost, and so is
the finalizer's work, such as the release of an RRef. Marking `__del__` as a critical section would
not help, since the signal would then be raised at its end, and still be dropped.

So `__del__` is not a function here, but a property that fetches a callable from the object. Python
calls whatever looking up `__del__` gives. If that callable is written in C, such as
`functools.partial(queue.append, item)`, no Python code runs, and no signal's handler can.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

do_nothing: Callable[[], object] = type(None)  # unlike a lambda, this runs no Python code


def finalizer_in(attribute: str) -> Any:
    """Return a `__del__` that calls what the object holds in that attribute."""
    return property(operator.attrgetter(attribute))
