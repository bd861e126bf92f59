"""An owner's part in a driver's save or load, while other callers go on using its modules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from mpirpc._parameters.updates import Hold
from mpirpc._parameters.versions import update_lock
from mpirpc._state.steps import P, Participants, Reply, StepFailure
from mpirpc.errors import DeadlineError
from mpirpc.nn.internal import Turn, tensors_in


class OwnerParticipants(Participants[P]):
    """Steps of `values` wait until this is over or has a copy, and forwards wait while it loads."""

    def __init__(self, own: P, operation: str, values: Sequence[object]) -> None:
        super().__init__(own, operation)
        self._modules = torch.nn.ModuleList(v for v in values if isinstance(v, torch.nn.Module))
        self._hold = Hold(tensor for value in values for tensor in _tensors_of(value))
        self._is_staged = False

    def perform(self, step: str, arguments: tuple[object, ...]) -> Reply:
        if self._is_staged:  # and so is the driver, whose own layers this may hold too
            self._hold.release()
        self._is_staged = self._is_staged or step == "stage"
        if step not in ("offer", "withdraw", "read", "apply"):
            return super().perform(step, arguments)
        try:
            with Turn(self._modules, is_load=True), update_lock:
                return super().perform(step, arguments)
        except DeadlineError as error:
            return self.own.local_state.rank, StepFailure.of(error)

    def close(self) -> None:
        self._hold.release()
        super().close()


def _tensors_of(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.nn.Module):
        yield from tensors_in(value)
    elif isinstance(value, torch.Tensor):
        yield value
    else:
        for group in getattr(value, "param_groups", ()):
            yield from group["params"]
