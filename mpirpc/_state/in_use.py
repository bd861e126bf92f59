"""Saves and fills a state that other parts of the program are using.

A write to a tensor's memory is not enough to put new weights to work. Autocast and FSDP2 each keep
copies of parameters, autograd graphs have saved the old values, and the trainers of a
DistributedOptimizer may be stepping. `writing` and `trainers` deal with all of those.
"""

from __future__ import annotations

import contextlib
import random
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mpirpc._protocol.step_log import Step, StepLog, to_catch_up
from mpirpc._state._torch_private import count_of_writes as count_of_writes
from mpirpc._state._torch_private import gathered_parameters as gathered_parameters
from mpirpc._state.values import Path, quoted
from mpirpc.errors import CheckpointError, DeadlineError

_jitter = random.Random()  # not the program's own generator, which is seeded alike on every rank


class Target(NamedTuple):
    """Memory in a state that a load will write."""

    path: Path
    value: object  # what the state holds at that path
    part: torch.Tensor  # this rank's part of the value, which shares its count of writes
    into: torch.Tensor  # the same memory with a count of its own, as the read has it


class HoldReport(NamedTuple):
    logs: Sequence[StepLog] = ()  # of the optimizers that step the state
    is_refused: bool = False  # another operation is loading some of the same tensors
    must_wait: bool = False  # this one is a load, and another operation is still reading


class Pause:
    """Keeps optimizer steps and other loads away from a state. This base class has none to keep.

    `start_pauses` calls these methods. The caller ends the pause with `resume`.
    """

    is_needed = False
    operation = ""  # the name of the operation that this thread is already in, if any

    def hold(self, operation: str) -> HoldReport:
        """Stop new steps on every owner. The holds of one `operation` never block each other."""
        return HoldReport()

    def catch_up(self, steps: Collection[Step]) -> bool:
        """Let each owner take those of the steps that it lacks, and wait for earlier readers.

        Return False if another operation's pause is in the way.
        """
        return True

    def resume(self) -> None:
        pass

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def start_pauses(on_each: Callable[..., Iterable[Any]], own: Pause, timeout: float | None) -> None:
    """Start the pauses of one operation, so that all their owners are at the same step.

    `on_each(method, *arguments)` calls a method of every pause. Two operations may reach the owners
    in different orders, and would deadlock if each waited for the other. So one that finds another
    in its way lets go of everything, and tries again after a random time.
    """
    operation, began = own.operation or uuid.uuid4().hex, time.monotonic()
    while True:
        reports: list[HoldReport] = list(on_each("hold", operation))
        if not any(report.is_refused for report in reports):
            steps = to_catch_up([log for report in reports for log in report.logs])
            is_ready = not (steps or any(report.must_wait for report in reports))
            if is_ready or all(on_each("catch_up", steps)):
                return
        on_each("resume")
        waited = time.monotonic() - began
        if timeout and waited > timeout:
            raise DeadlineError(
                f"waited {timeout:g} s for another save, load or state_dict of the same parameters"
            )
        own.sleep(_jitter.uniform(0, min(0.002 + waited / 16, 0.1)))


@contextlib.contextmanager
def paused(pause: Pause, timeout: float | None) -> Iterator[None]:
    """Run the block in a pause that no other rank takes part in."""
    try:
        start_pauses(lambda name, *arguments: [getattr(pause, name)(*arguments)], pause, timeout)
        yield
    finally:
        pause.resume()


class Trainers:
    """How a save or a load gets along with DistributedOptimizers. This base class knows of none.

    Those need RPC, which this package must not import. So `_parameters` replaces `trainers` when it
    is imported, as it is in any process that has a remote module or a part of such an optimizer.
    """

    def pause(self, state: object, timeout: float | None, is_load: bool) -> Pause:
        """Return a pause for a state, which `start_pauses` has yet to start."""
        return Pause()

    @contextlib.contextmanager
    def writing(self, targets: Sequence[Target]) -> Iterator[None]:
        # Autograd cannot see a write to raw memory, and must refuse graphs of the old values.
        torch.autograd.graph.increment_version([target.part for target in targets])
        yield


trainers = Trainers()


def check_targets(targets: Sequence[Target]) -> None:
    """Raise if a target is a copy that FSDP2 will throw away."""
    if copies := {_storage_of(each.copy) for each in gathered_parameters()}:
        for target in targets:
            if _storage_of(target.part) in copies:
                raise CheckpointError(
                    f"{quoted(target.path)} is a copy that FSDP2 gathered for a forward pass and "
                    "will throw away. Pass the module itself, or its state_dict()."
                )


@contextlib.contextmanager
def writing(targets: Sequence[Target]) -> Iterator[None]:
    """The block may write the targets. It must wait for no call, since it may hold a lock."""
    if gathered := gathered_parameters():
        written = {_storage_of(target.part) for target in targets}
        for each in gathered:
            if _storage_of(each.sharded) in written:
                each.owner.reshard()
    try:
        with trainers.writing(targets):
            yield
    finally:
        torch.clear_autocast_cache()  # which all threads share


def finish(actions: Iterable[Callable[[], object]]) -> None:
    """Run the actions that follow the writes, such as `load_state_dict`, which may write more."""
    try:
        for action in actions:
            action()
    finally:
        torch.clear_autocast_cache()


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Return the local storage. A rank whose shard is empty has one too, so all ranks agree."""
    with torch.no_grad():
        return getattr(tensor, "to_local", tensor.detach)().untyped_storage()
