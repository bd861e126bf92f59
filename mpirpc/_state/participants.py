"""Runs the phases of an operation on all its participants, so that all go on or all raise.

An *operation* is a save, a load, a publish or a fetch. The leader's code is the same whether the
participants are one process, a team of ranks, or a driver and the owners of its remote modules. It
calls `each(phase)`, which runs the method of that name on every participant. That returns their
results, or raises one error that names the ranks that failed.

Over MPI, the other ranks only serve:

    leader                            every other rank
    each("match")  -- broadcast -->   match()
                   <-- gather -----   a result, or a PhaseFailure
    ...
    return, raise  -- broadcast -->   return the same result, or raise the same error
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

from mpirpc._mpi.teams.team import Team
from mpirpc._process.interrupts import came_from_handler
from mpirpc._state.stateful import LocalState
from mpirpc._text import FEW, name_ranks
from mpirpc.errors import (
    CheckpointError,
    DamagedCheckpointError,
    DeadlineError,
    StateMismatchError,
)

T = TypeVar("T")
Reply = tuple[int, object]  # a rank, and the result of its phase or a PhaseFailure

# The classes that an error keeps on its way to other ranks, subclasses first. Any other error
# is raised there as the last class in the list.
ErrorClasses = Sequence[type[Exception]]
_CHECKPOINT_ERRORS = (DamagedCheckpointError, StateMismatchError, CheckpointError)


class Participant(Protocol):
    local_state: LocalState

    def close(self) -> None: ...


P = TypeVar("P", bound=Participant)


class TeamBroken(Exception):
    """A collective inside a phase has failed, so its cause cannot be reported over that team."""


class PhaseFailure(NamedTuple):
    kind: type[Exception]
    message: str


class Participants(Generic[P]):
    """The participants of one operation. `own` is the one that does this process's share.

    This base class has no other. Subclasses reach those of other ranks in `_everyone`.
    """

    def __init__(self, own: P, operation: str, errors: ErrorClasses = _CHECKPOINT_ERRORS) -> None:
        self.own = own
        self.operation = operation
        self._errors = errors
        self._cause: BaseException | None = None  # of this rank's last PhaseFailure

    def each(self, phase: str, *arguments: object) -> dict[int, Any]:
        """Run a phase on every participant. Return the results by rank, the leader's first."""
        self._cause = None
        results = dict(self._everyone(phase, arguments))
        failed: dict[PhaseFailure, list[int]] = defaultdict(list)
        for rank, result in results.items():
            if isinstance(result, PhaseFailure):
                failed[result].append(rank)
        if not failed:
            return results
        kinds = {failure.kind for failure in failed}
        lines = [f"{self.name(ranks)}{failure.message}" for failure, ranks in failed.items()]
        if len(lines) > FEW:
            lines[FEW:] = [f"and {len(lines) - FEW} more failures"]
        kind = kinds.pop() if len(kinds) == 1 else self._errors[-1]
        self._raise(PhaseFailure(kind, "\n".join(lines)))

    def name(self, ranks: Sequence[int]) -> str:
        """Return the start of a message about these participants, such as "rank 2: "."""
        return ""

    def _everyone(self, phase: str, arguments: tuple[object, ...]) -> list[Reply]:
        return [self.perform(phase, arguments)]

    def perform(self, phase: str, arguments: tuple[object, ...]) -> Reply:
        """Run a phase on `own`. Even a Ctrl-C becomes a reply, since the others wait for one."""
        try:
            if not hasattr(self.own, phase):
                raise CheckpointError(f"called {self.operation} while the leading rank did not")
            return self.own.local_state.rank, getattr(self.own, phase)(*arguments)
        except TeamBroken as broken:
            assert broken.__cause__ is not None
            raise broken.__cause__ from broken.__cause__.__cause__
        except BaseException as error:
            self._cause = error
            return self.own.local_state.rank, self.failure_of(error)

    def failure_of(self, error: BaseException) -> PhaseFailure:
        for kind in self._errors:
            if isinstance(error, kind):
                return PhaseFailure(kind, str(error))
        return PhaseFailure(self._errors[-1], f"{type(error).__name__}: {error}")

    def _raise(self, failure: PhaseFailure) -> NoReturn:
        """Raise the error that all ranks raise, unless this rank was interrupted by a signal."""
        cause = self._cause
        if cause is not None and (not isinstance(cause, Exception) or came_from_handler(cause)):
            raise cause
        raise failure.kind(failure.message) from cause

    def run(self, direct: Callable[[Participants[P]], T]) -> T:
        """Have the leader run `direct`, the function that calls `each` for phase after phase.

        Every rank that calls this gets that function's result or its error.
        """
        try:
            return direct(self)
        except OSError as error:
            if isinstance(error, DeadlineError) or came_from_handler(error):
                raise
            leader = self.name([self.own.local_state.rank])
            raise self._errors[-1](f"{leader}{self.operation} failed: {error}") from error

    def close(self) -> None:
        self._cause = None
        self.own.close()


class TeamParticipants(Participants[P]):
    """The ranks of a team. `release(is_clean)` gives the team back when the operation is over."""

    def __init__(
        self,
        own: P,
        operation: str,
        team: Team,
        release: Callable[[bool], object],
        errors: ErrorClasses = _CHECKPOINT_ERRORS,
    ) -> None:
        super().__init__(own, operation, errors)
        self._team, self._release = team, release
        # Whether the ranks are between two runs. Otherwise they may disagree on which collective
        # comes next, and the team is of no further use.
        self._is_clean = True
        self._is_in_phase = False  # on the leader

    def name(self, ranks: Sequence[int]) -> str:
        return f"{name_ranks(ranks, FEW)}: "

    def _everyone(self, phase: str, arguments: tuple[object, ...]) -> list[Reply]:
        self._is_in_phase = True
        self._team.broadcast((phase, arguments), self.operation)
        mine = self.perform(phase, arguments)
        results = self._team.gather(None, self.operation)
        self._is_in_phase = False
        assert results is not None
        return [mine, *results[1:]]

    def run(self, direct: Callable[[Participants[P]], T]) -> T:
        self._is_clean = False
        if self._team.rank:
            return self._serve()
        try:
            outcome = super().run(direct)
        except BaseException as error:
            if not self._is_in_phase:  # so the other ranks are waiting for a broadcast
                self._finish(self.failure_of(error))
            raise
        self._finish(outcome)
        return outcome

    def _finish(self, outcome: object) -> None:
        self._team.broadcast((None, outcome), self.operation)
        self._is_clean = True

    def _serve(self) -> Any:
        while True:
            phase, message = self._team.broadcast(None, self.operation)
            if phase is None:
                break
            if isinstance(self._cause, Exception) and not came_from_handler(self._cause):
                self._cause = None  # the leader has gone on past that failure
            self._team.gather(self.perform(phase, message), self.operation)
        self._is_clean = True
        if isinstance(message, PhaseFailure):
            self._raise(message)
        return message

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._release(self._is_clean)


def agreed(what: str, values: Mapping[int, T]) -> T:
    """Return the value that every rank gave for an argument, or raise a ValueError."""
    first, expected = next(iter(values.items()))
    for rank, value in values.items():
        if value != expected:
            raise ValueError(f"rank {first} gave {expected!r} as {what}, but rank {rank} {value!r}")
    return expected
