"""`Owners`: the calls that one copy of a DistributedOptimizer makes to its parameters' owners."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from mpirpc._state.remote import OptimizerPart
from mpirpc.optim import _owner
from mpirpc.optim._settings import Values, Writes
from mpirpc.rpc.internal import Context, Runtime, call_each, recording


def call_in(
    context: Context | None, function: Callable[..., Any], calls: Sequence[tuple[int, Any]]
) -> list[Any]:
    """`call_each`, in this context if there is one, whichever context the thread is in."""
    outer = recording.context
    try:
        recording.context = context or outer
        return call_each(function, calls)
    finally:
        recording.context = outer


class Owners:
    """It is replaced when a group is added."""

    def __init__(self, name: str, parts: list[OptimizerPart]) -> None:
        self.name, self.parts, self.runtime = name, parts, Runtime()
        self.ranks = tuple(part.optimizer.owner().id for part in parts)
        self.groups = len(parts[0].groups) if parts else 0
        # An optimizer may leave a group alone if it is empty. So its settings are read from the
        # first owner that has one of its parameters.
        pairs = list(zip(self.ranks, parts, strict=True))
        self._keepers = [
            next((rank for rank, part in pairs if part.groups[number]), self.ranks[0])
            for number in range(self.groups)
        ]

    def call(
        self, function: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> list[Any]:
        """Call one of the functions of `_owner.py` on every owner."""
        return call_in(context, function, [(rank, (self.name, *args)) for rank in self.ranks])

    def _call_some(self, ranks: Collection[int], function: Callable[..., Any], *args: Any) -> Any:
        """Return the results by rank. This rank's own part takes no call.

        A checkpoint's load sets the settings while it holds `update_lock`, which the answer to a
        call to this rank might need.
        """
        arguments, me = (self.name, *args), self.runtime.rank
        others = [rank for rank in ranks if rank != me]
        found = {me: function(*arguments)} if me in ranks else {}
        if others:
            replies = call_each(function, [(rank, arguments) for rank in others])
            found.update(zip(others, replies, strict=True))
        return found

    def write(self, values: Values, unsent: Writes) -> None:
        if self.runtime.is_running:
            first, *others = self.ranks
            new = self._call_some([first], _owner.write_settings, self.groups, values, unsent)
            self._call_some(others, _owner.write_settings, self.groups, {}, unsent | new[first])

    def read(self, unsent: Writes) -> Values:
        """Return nothing once RPC has ended, so that the last values can still be read."""
        if not self.runtime.is_running:
            return {}
        replies = self._call_some({*self._keepers}, _owner.read_settings, unsent or None)
        return {
            (number, name): value
            for number, keeper in enumerate(self._keepers)
            for name, value in replies[keeper][number].items()
        }
