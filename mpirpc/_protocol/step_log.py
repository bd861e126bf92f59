"""Which steps of a DistributedOptimizer each owner has taken, and which it must still take.

A trainer sends a step to all owners at once, and each takes it when it arrives. So a reader that
visits the owners one by one can find that only some have taken it. Making every step a two-phase
commit would cost training a round trip. Instead the reader pays: it stops new steps on all owners,
compares their logs, and lets each owner take just the steps that another has already taken.

A trainer is one thread, which waits for each step before it sends the next. So a log needs only the
latest step of each trainer.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Trainer(NamedTuple):
    rank: int
    thread: int


class Step(NamedTuple):
    optimizer: str  # a name that all copies of one DistributedOptimizer share
    trainer: Trainer
    number: int  # rises with each step that the trainer's process sends
    owners: tuple[int, ...]


@dataclass
class StepLog:
    """The steps that have ended on one owner of one optimizer."""

    optimizer: str
    owner: int
    latest: dict[Trainer, Step] = field(default_factory=dict)
    not_taken: set[Trainer] = field(default_factory=set)  # those whose latest step failed here
    failures: set[Step] = field(default_factory=set)  # since the last good step or load

    def record(self, step: Step, is_taken: bool) -> None:
        """Note the end of a step. A failure that comes after its step has ended is ignored."""
        known = self.latest.get(step.trainer)
        if is_taken:
            self.failures.clear()
            if known is None or known.number <= step.number:
                self.latest[step.trainer] = step
                self.not_taken.discard(step.trainer)
        elif not self.has_ended(step):
            self.latest[step.trainer] = step
            self.not_taken.add(step.trainer)
            self.failures.add(step)

    def has_ended(self, step: Step) -> bool:
        known = self.latest.get(step.trainer)
        return known is not None and known.number >= step.number

    def lacks(self, steps: Iterable[Step]) -> list[Step]:
        """Return those of the steps that were sent to this owner, and have not ended here."""
        return [
            step
            for step in steps
            if step.optimizer == self.optimizer
            and self.owner in step.owners
            and not self.has_ended(step)
        ]

    def copy(self) -> StepLog:
        return replace(
            self,
            latest=dict(self.latest),
            not_taken=set(self.not_taken),
            failures=set(self.failures),
        )


def taken_anywhere(logs: Iterable[StepLog]) -> set[Step]:
    return {
        step for log in logs for trainer, step in log.latest.items() if trainer not in log.not_taken
    }


def to_catch_up(logs: list[StepLog]) -> set[Step]:
    """Return the steps that some of these owners have taken, and others have not."""
    taken = taken_anywhere(logs)
    return {step for log in logs for step in (*log.lacks(taken), *log.failures & taken)}
