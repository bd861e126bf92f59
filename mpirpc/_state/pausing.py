"""The first phases of a save, a publish or a load: pausing the optimizer steps on all its ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from mpirpc._state import in_use
from mpirpc._state.participants import Participants
from mpirpc._state.stateful import LocalState


class Pausing:
    """A participant that keeps optimizer steps away from its share, until `resume_steps`."""

    is_load = False

    def __init__(self, local_state: LocalState) -> None:
        self.local_state = local_state
        self.pause = in_use.Pause()

    def arrive(self) -> bool:
        """Return whether this share needs a pause."""
        self.pause = self.local_state.new_pause(self.is_load)
        return self.pause.is_needed

    def on_pause(self, method: str, *arguments: object) -> Any:
        return getattr(self.pause, method)(*arguments)

    def resume_steps(self) -> None:
        self.pause.resume()

    def close(self) -> None:
        self.resume_steps()


_P = TypeVar("_P", bound=Pausing)


def pause_all(participants: Participants[_P]) -> None:
    """Pause every share at the same optimizer step.

    No rank pauses until all have arrived. One that is late may still be in a step of its own, which
    an early pause would keep waiting for ever.
    """
    own = participants.own

    def on_each(method: str, *arguments: object) -> Iterable[Any]:
        if own.local_state.collective:
            return participants.each("on_pause", method, *arguments).values()
        return [own.on_pause(method, *arguments)]  # a driver's pause reaches its owners by itself

    if any(participants.each("arrive").values()):
        in_use.start_pauses(on_each, own.pause, own.local_state.timeout)
