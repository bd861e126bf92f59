"""Saves and fills a state that other parts of the program are using.

A write to a tensor's memory is not enough to put new weights to work. Autocast and FSDP2 each keep
copies of parameters, autograd graphs have saved the old values, and the trainers of a
DistributedOptimizer may be stepping. `writing` and `trainers` deal with all of those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from mpirpc._protocol.step_log import Step, StepLog
from mpirpc._state._torch_private import count_of_writes as count_of_writes
from mpirpc._state._torch_private import gathered_parameters as gathered_parameters
from mpirpc._state.values import Path, quoted
from mpirpc.errors import CheckpointError


class Target(NamedTuple):
    """Memory in a state that a load will write."""

    path: Path
    value: object  # what the state holds at that path
    part: torch.Tensor  # this rank's part of the value, which shares its count of writes
    into: torch.Tensor  # the same memory with a count of its own, as the read has it


class Pause:
    """Keeps optimizer steps away from a state until `resume`. This base class has none to keep."""

    logs: Sequence[StepLog] = ()  # of the optimizers that step the state, as they now stand

    def catch_up(self, steps: Collection[Step]) -> None:
        """Let each owner take those of the steps that it lacks, and wait for that."""

    def resume(self) -> None:
        pass


class Trainers:
    """How a save or a load gets along with DistributedOptimizers. This base class knows of none.

    Those need RPC, which this package must not import. So `_parameters` replaces `trainers` when it
    is imported, as it is in any process that has a remote module or a part of such an optimizer.
    """

    def pause(self, state: object, timeout: float | None, is_load: bool) -> Pause:
        """Return a pause in which all the owners of the state have taken the same steps."""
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
