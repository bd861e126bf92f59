"""An owner's part in a driver's save or load, while other callers go on using its modules.

It is apart from `_driver` because it needs RPC, which a program that only saves tensors should not
have to import.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mpirpc._parameters.updates import ModuleLock
from mpirpc._parameters.versions import update_lock
from mpirpc._state.participants import P, Participants, Reply
from mpirpc.errors import DeadlineError

_PHASES_THAT_WRITE = ("try_loads", "undo_trials", "read", "apply")


class OwnerParticipants(Participants[P]):
    """Keeps forward passes out of the modules among `values` while a load writes them.

    The driver has already paused the optimizer steps on all owners.
    """

    def __init__(self, own: P, operation: str, values: Sequence[object]) -> None:
        super().__init__(own, operation)
        self._modules = torch.nn.ModuleList(v for v in values if isinstance(v, torch.nn.Module))

    def perform(self, phase: str, arguments: tuple[object, ...]) -> Reply:
        if phase not in _PHASES_THAT_WRITE:
            return super().perform(phase, arguments)
        try:
            with ModuleLock(self._modules, is_load=True), update_lock:
                return super().perform(phase, arguments)
        except DeadlineError as error:
            return self.own.local_state.rank, self.failure_of(error)
