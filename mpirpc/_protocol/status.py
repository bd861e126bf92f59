"""Records of what a rank's RPC is doing, which it sends in answer to a roll call.

`diagnose` and `mpirpc status` print each record after the rank's name, so the text of a record is
the rest of a sentence, such as "has 3 calls waiting for a thread".
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Waiting:
    """The unanswered calls of one function to one worker."""

    callee: int
    label: str  # the callee's name and rank, as text
    function: str
    seconds: float  # the age of the oldest of these calls
    calls: int

    def __str__(self) -> str:
        count = f" ({self.calls} calls)" if self.calls > 1 else ""
        return f"waits for {self.label} in {self.function} for {self.seconds:.1f} s{count}"


@dataclass(frozen=True)
class WaitingForActor:
    """A call of `get_actor`."""

    name: str
    seconds: float

    def __str__(self) -> str:
        return f"waits for an actor named {self.name!r} for {self.seconds:.1f} s"


@dataclass(frozen=True)
class Running:
    """A handler that has started and not ended."""

    caller: str
    function: str
    seconds: float
    is_abandoned: bool = False  # its caller has timed out, or is lost

    def __str__(self) -> str:
        caller = f"{self.caller}, which has given up" if self.is_abandoned else self.caller
        return f"has been running {self.function} for {self.seconds:.1f} s, called by {caller}"


@dataclass(frozen=True)
class ActorStatus:
    """An actor that is running a call, or has calls queued."""

    name: str
    running: Running | None
    queued: int

    def __str__(self) -> str:
        doing = self.running or "is between calls"
        calls = "call" if self.queued == 1 else "calls"
        return f"has an actor {self.name} that {doing}, with {self.queued} {calls} queued"


@dataclass(frozen=True)
class ExecutorStatus:
    """The unfinished tasks of an executor."""

    queued: int
    running: int

    def __str__(self) -> str:
        tasks = "task" if self.running == 1 else "tasks"
        return f"has an executor with {self.running} {tasks} running and {self.queued} queued"


@dataclass(frozen=True)
class Queued:
    """The calls that have arrived, and cannot start yet."""

    calls: int
    limit: str  # the field of Options that holds them back

    def __str__(self) -> str:
        return f"has {self.calls} calls waiting for a thread ({self.limit} in Options)"


@dataclass(frozen=True)
class HeldForGpu:
    """The messages to one worker that cannot leave until a GPU has finished their tensors."""

    receiver: str
    messages: int
    seconds: float  # the age of the oldest

    def __str__(self) -> str:
        what = "a message" if self.messages == 1 else f"{self.messages} messages"
        return (
            f"has held {what} to {self.receiver} for {self.seconds:.1f} s, waiting for its GPU: "
            "the tensors are behind a long kernel, or an NCCL operation that a rank has not joined"
        )


@dataclass(frozen=True)
class GpuBusy:
    """A default stream with unfinished work, on a rank that is serving calls."""

    device: str
    collective: str | None  # the oldest NCCL collective that it waits for, if RPC knows of one
    cuts: tuple[str, ...]  # which calls could not go round that collective, and why

    def __str__(self) -> str:
        behind = self.collective or "a long kernel, or an NCCL operation that a rank has not joined"
        text = f"has a busy GPU: the default stream of {self.device} is held by {behind}"
        return "; ".join((text, *self.cuts))


@dataclass(frozen=True)
class InShutdown:
    def __str__(self) -> str:
        return "is serving calls until every worker has called shutdown"


Record = (
    Waiting
    | WaitingForActor
    | Running
    | ActorStatus
    | ExecutorStatus
    | Queued
    | HeldForGpu
    | GpuBusy
    | InShutdown
)
