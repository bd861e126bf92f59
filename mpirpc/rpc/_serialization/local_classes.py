"""Sends a class by value, without changing any class that the receiver already has.

cloudpickle keeps one copy of such a class in each process, and sets its attributes again at every
arrival. That replaces the methods of the sender's own class when an instance comes back, and
changes an existing actor when a second one is made with other captured values.

So here a class travels with two names. Its *origin* stands for the class where it was defined, and
its *version* is a digest of its methods and of all that they have captured. The process of its
origin gets the original back. Any other process keeps one copy for each version, and fills that
only once.

`_lock` guards the tables, which all hold their classes weakly.
"""

from __future__ import annotations

import functools
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

_lock = threading.RLock()
_originals: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakValueDictionary[tuple[str, bytes], type] = weakref.WeakValueDictionary()
_names: weakref.WeakKeyDictionary[type, tuple[str, bytes]] = weakref.WeakKeyDictionary()  # of those
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()


def reduce_class(cls: type, reduced: Any, digest: Callable[[type], bytes]) -> Any:
    """Return our reduction of a class, given cloudpickle's."""
    if not (isinstance(reduced, tuple) and len(reduced) == 6):  # it is a built-in one
        return reduced
    make, (*arguments, tracking_id, extra), state, _, _, fill = reduced
    if (names := _names.get(cls)) is None:
        _originals[tracking_id] = cls
        try:
            names = tracking_id, digest(cls)
        except Exception:  # only the user's own rules can pickle something in it
            names = tracking_id, uuid.uuid4().bytes
    untracked = (*arguments, None, extra)
    return (
        _find_or_make,
        (names, make, untracked),
        state,
        None,
        None,
        functools.partial(_fill, fill),
    )


def is_copy(cls: type) -> bool:
    return cls in _names


def _find_or_make(names: tuple[str, bytes], make: Callable[..., type], arguments: Any) -> type:
    with _lock:
        cls = _originals.get(names[0])
        if cls is None and (cls := _copies.get(names)) is None:
            cls = _copies[names] = make(*arguments)
            _names[cls] = names
            _unfilled.add(cls)
        return cls


def _fill(fill: Callable[[type, Any], object], cls: type, state: Any) -> None:
    with _lock:
        if cls in _unfilled:
            fill(cls, state)
            _unfilled.discard(cls)
