"""How the steps of a save or a load reach its participants.

The leader's code is the same wherever they are: it calls `each(step)`, which runs that method of
every participant and gives their results, or raises one error that names the ranks that failed.
Over MPI, the other ranks serve steps until the leader sends the outcome, so all raise or none does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from mpirpc._mpi.teams.team import Team
from mpirpc._state.stateful import LocalState
from mpirpc._text import FEW, name_ranks
from mpirpc.errors import (
    CheckpointError,
    DamagedCheckpointError,
    DeadlineError,
    StateMismatchError,
    WorkerLostError,
)

T = TypeVar("T")
Reply = tuple[int, object]  # a rank, and the result of its step or a StepFailure
_KINDS = {kind.__name__: kind for kind in (DamagedCheckpointError, StateMismatchError)}


class Participant(Protocol):
    local_state: LocalState

    def close(self) -> None: ...


P = TypeVar("P", bound=Participant)


class TeamBroken(Exception):
    """A collective inside a step has failed, so its cause cannot be reported over that team."""


class StepFailure(NamedTuple):
    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> StepFailure:
        if isinstance(error, CheckpointError):
            return cls(type(error).__name__, str(error))
        return cls("", f"{type(error).__name__}: {error}")

    def error(self) -> CheckpointError:
        return _KINDS.get(self.kind, CheckpointError)(self.message)


class Participants(Generic[P]):
    """This process alone, with its participant `own`. Subclasses reach others in `_everyone`."""

    def __init__(self, own: P, operation: str) -> None:
        self.own = own
        self.operation = operation
        self._cause: Exception | None = None  # of this rank's last failure

    def each(self, step: str, *arguments: object) -> dict[int, Any]:
        """The result of a step on every participant, by rank, the leader's first."""
        results = dict(self._everyone(step, arguments))
        failed: dict[StepFailure, list[int]] = defaultdict(list)
        for rank, result in results.items():
            if isinstance(result, StepFailure):
                failed[result].append(rank)
        if not failed:
            return results
        kinds = {failure.kind for failure in failed}
        lines = [f"{self.name(ranks)}{failure.message}" for failure, ranks in failed.items()]
        if len(lines) > 8:
            lines[8:] = [f"and {len(lines) - 8} more failures"]
        kind = kinds.pop() if len(kinds) == 1 else ""
        raise StepFailure(kind, "\n".join(lines)).error() from self._cause

    def name(self, ranks: Sequence[int]) -> str:
        """The start of a message about these participants."""
        return ""

    def _everyone(self, step: str, arguments: tuple[object, ...]) -> list[Reply]:
        return [self.perform(step, arguments)]

    def perform(self, step: str, arguments: tuple[object, ...]) -> Reply:
        try:
            if not hasattr(self.own, step):
                raise CheckpointError(f"called {self.operation} while the leading rank did not")
            return self.own.local_state.rank, getattr(self.own, step)(*arguments)
        except TeamBroken as broken:
            assert broken.__cause__ is not None
            raise broken.__cause__ from broken.__cause__.__cause__
        except Exception as error:
            self._cause = error
            return self.own.local_state.rank, StepFailure.of(error)

    def run(self, direct: Callable[[Participants[P]], T]) -> T:
        """Have the leader run `direct`. Every caller gets its result or its error."""
        try:
            return direct(self)
        except OSError as error:
            if isinstance(error, DeadlineError):
                raise
            leader = self.name([self.own.local_state.rank])
            raise CheckpointError(f"{leader}{self.operation} failed: {error}") from error

    def close(self) -> None:
        self._cause = None
        self.own.close()


class TeamParticipants(Participants[P]):
    def __init__(self, own: P, operation: str, team: Team) -> None:
        super().__init__(own, operation)
        self._team = team
        self._in_step = False  # if so, the ranks no longer agree on what comes next

    def name(self, ranks: Sequence[int]) -> str:
        return f"{name_ranks(ranks, FEW)}: "

    def _everyone(self, step: str, arguments: tuple[object, ...]) -> list[Reply]:
        self._in_step = True
        self._team.broadcast((step, arguments), self.operation)
        mine = self.perform(step, arguments)
        results = self._team.gather(None, self.operation)
        self._in_step = False
        assert results is not None
        return [mine, *results[1:]]

    def run(self, direct: Callable[[Participants[P]], T]) -> T:
        if self._team.rank:
            return self._serve()
        try:
            outcome = super().run(direct)
        except Exception as error:
            if not self._in_step and not isinstance(error, DeadlineError | WorkerLostError):
                self._team.broadcast((None, StepFailure.of(error)), self.operation)
            raise
        self._team.broadcast((None, outcome), self.operation)
        return outcome

    def _serve(self) -> Any:
        self._in_step = True
        while True:
            step, message = self._team.broadcast(None, self.operation)
            if step is None:
                break
            self._team.gather(self.perform(step, message), self.operation)
        self._in_step = False
        if isinstance(message, StepFailure):
            raise message.error() from self._cause
        return message

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._team.close(clean=not self._in_step)
