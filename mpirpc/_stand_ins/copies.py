"""Remembers the copies that `RemoteModule.from_module` has made of each local parameter.

Two layers that share a weight no longer do once one of them has been sent. That is no mistake yet,
since inference still gives the right values. It becomes one when an optimizer gets both weights,
and by then the original parameter may have been freed. So a record lasts as long as its copies do.

There is no lock.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mpirpc.rpc.internal import ParameterId, is_alive


class Copy(NamedTuple):
    parameter_id: ParameterId
    sent_in: object  # stands for the local module; sending one module twice makes no tie
    keeper: weakref.ref[Any]  # of the remote module's RRef; `parameter_id` may be reused after it


class _Record:
    """One local parameter and its copies."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.original, self.shape = weakref.ref(parameter), list(parameter.shape)
        self.copies: list[Copy] = []

    def live_copies(self) -> list[Copy]:
        return [it for it in self.copies if (rref := it.keeper()) is not None and is_alive(rref)]


_of_parameters = WeakIdKeyDictionary()  # the `_Record` of each parameter that still lives here
_of_modules = WeakIdKeyDictionary()  # each module's `Copy.sent_in`
# For each remote module's RRef, the records of its parameters. This outlasts the originals.
_of_rrefs = WeakIdKeyDictionary()


def note(parameter: torch.Tensor, module: torch.nn.Module, rref: Any, identity: int) -> None:
    """Note that a parameter has been sent in `module`. `identity` is the `id` of its copy."""
    record = _of_parameters.setdefault(parameter, _Record(parameter))
    sent_in = _of_modules.setdefault(module, object())
    copy = Copy((rref.owner().id, identity), sent_in, weakref.ref(rref))
    record.copies = [*record.live_copies(), copy]
    _of_rrefs.setdefault(rref, []).append(record)


def of(parameter: torch.Tensor) -> list[Copy]:
    """Return the copies of a local parameter that are still in use."""
    return record.live_copies() if (record := _of_parameters.get(parameter)) else []


def refuse_broken_ties(trained: Collection[ParameterId | None], local: Collection[int]) -> None:
    """Raise if one optimizer is to train two weights that used to be one.

    `local` has the `id` of each of its parameters that is on this rank.
    """
    for record in {it for records in list(_of_rrefs.values()) for it in records}:
        senders = {it.sent_in for it in record.live_copies() if it.parameter_id in trained}
        original = record.original()
        if len(senders) + (original is not None and id(original) in local) > 1:
            raise ValueError(
                f"a weight of shape {record.shape} was tied to one that RemoteModule.from_module "
                "has sent to a worker, and the two would now drift apart. Keep the layers that "
                "share a weight together, here or in one RemoteModule."
            )
