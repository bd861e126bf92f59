"""Finds which parameters a DistributedOptimizer has been given, and takes each of them once.

A parameter may come as an RRef, as a local tensor, as a stand-in, or as an RRef to a stand-in,
which itself may lie on any worker. Only its owner can tell that two of those are the same.

An RRef to a stand-in is *implied*: it is what `map(RRef, model.parameters())` gives for a remote
layer, whose `remote_parameters()` the program may well name too. Those then count in its place,
whichever group or optimizer has them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mpirpc import RRef
from mpirpc._state.remote import Chunk, OptimizerPart, chunk_of, number_group
from mpirpc.autograd.internal import remote_parameter_of
from mpirpc.rpc.internal import call_each


class Member(NamedTuple):
    rref: RRef[torch.Tensor]  # to the parameter itself
    key: tuple[int, int]  # its owner's rank, and its id there
    chunk: Chunk | None
    is_implied: bool

    @property
    def owner(self) -> int:
        return self.key[0]


Groups = list[list[Member]]


def references(parameters: Any) -> list[RRef[Any]]:
    """Return an RRef for each item of a group's `"params"`."""
    found = []
    for each in [parameters] if isinstance(parameters, RRef | torch.Tensor) else parameters:
        if not isinstance(each, RRef | torch.Tensor):
            raise TypeError(
                f"DistributedOptimizer takes RRefs to parameters, or parameters, not "
                f"{type(each).__name__}: give it one flat list, such as model.parameters()"
            )
        found.append(each if isinstance(each, RRef) else remote_parameter_of(each) or RRef(each))
    return found


def identified(rrefs: Sequence[RRef[Any]], is_implied: bool = False) -> list[Member]:
    """Ask the owners what these RRefs refer to."""
    owned = defaultdict(list)
    for rref in rrefs:
        owned[rref.owner().id].append(rref)
    replies = call_each(_identify, [(owner, (own,)) for owner, own in owned.items()])
    by_owner = dict(zip(owned, map(iter, replies), strict=True))
    answers = [next(by_owner[rref.owner().id]) for rref in rrefs]
    further = [answer for answer in answers if isinstance(answer, RRef)]
    implied = iter(identified(further, is_implied=True) if further else ())
    return [
        next(implied)
        if isinstance(answer, RRef)
        else Member(rref, (rref.owner().id, answer[0]), answer[1], is_implied)
        for rref, answer in zip(rrefs, answers, strict=True)
    ]


def _identify(rrefs: list[RRef[Any]]) -> list[RRef[Any] | tuple[int, Chunk | None]]:
    values = [rref.local_value() for rref in rrefs]
    for value in values:
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"optimizer can only optimize Tensors, but an RRef is to {type(value).__name__}"
            )
    return [remote_parameter_of(value) or (id(value), chunk_of(value)) for value in values]


def without_repeats(groups: Groups) -> Groups:
    """Keep a parameter once in each group, and an implied one only if no group names it.

    One that is left in two groups is for torch to refuse.
    """
    named = {member.key for group in groups for member in group if not member.is_implied}
    kept = []
    for group in groups:
        first: dict[tuple[int, int], Member] = {}
        for member in group:
            if not (member.is_implied and member.key in named):
                first.setdefault(member.key, member)
        kept.append(list(first.values()))
    return kept


def numbered_parts(optimizers: dict[int, RRef[Any]], groups: Groups) -> list[OptimizerPart]:
    """Number the parameters as one process would, where all chunks of a table are one."""
    parts = {owner: OptimizerPart(rref, [], {}) for owner, rref in optimizers.items()}
    numbers = itertools.count()
    for group in groups:
        number_group(parts, [(each.owner, each.chunk) for each in group], numbers.__next__)
    return list(parts.values())
