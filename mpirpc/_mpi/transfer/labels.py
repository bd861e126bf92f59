"""Tells the receiver of each of the backend's sends which dtype was sent.

A send is one MPI message of bytes, which goes straight into the receiver's tensor, so it has no
room for a header. Its dtype therefore goes just before it, as a *label* with another tag. MPI keeps
the order of both kinds of message. So for one sender and one tag, the n-th label belongs to the
n-th receive that was posted and not cancelled, in whichever order the receives are then tested.

`_lock` guards both lists.
"""

from __future__ import annotations

import threading

Key = tuple[int, int]  # a sender and a tag


class Labels:
    """Pairs the labels that have arrived with the receives that have been posted."""

    def __init__(self) -> None:
        self._arrived: dict[Key, list[str]] = {}
        self._posted: dict[Key, list[object]] = {}
        self._lock = threading.Lock()

    def add(self, source: int, tag: int, dtype: str) -> None:
        with self._lock:
            self._arrived.setdefault((source, tag), []).append(dtype)

    def expect(self, key: Key, receive: object) -> None:
        """Note a receive that is being posted."""
        with self._lock:
            self._posted.setdefault(key, []).append(receive)

    def forget(self, key: Key, receive: object) -> None:
        """Note that a receive was cancelled, and so took no message."""
        with self._lock:
            if receive in (posted := self._posted.get(key, [])):
                posted.remove(receive)
                if not posted:
                    del self._posted[key]

    def take(self, key: Key, receive: object) -> str | None:
        """Return the label of the message that a receive got, or None if it has yet to arrive."""
        with self._lock:
            posted, arrived = self._posted[key], self._arrived.get(key, [])
            if (place := posted.index(receive)) >= len(arrived):
                return None
            del posted[place]
            label = arrived.pop(place)
            if not posted:
                del self._posted[key]
            if not arrived:
                del self._arrived[key]
            return label
