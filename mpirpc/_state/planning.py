"""The leader's phases that lead from the participants' shares of a state to a plan.

A save and a publish both run these, on participants that are `Share`s.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from mpirpc._state.participants import Participants
from mpirpc._state.pausing import pause_all
from mpirpc._state.plan import Cohort, Plan, Planner
from mpirpc._state.snapshot import Share
from mpirpc._state.values import quoted
from mpirpc._text import FEW
from mpirpc.errors import CheckpointError

_S = TypeVar("_S", bound=Share)


class PlanMemory:
    """What a save or a publish leaves for the next, so that the same keys are planned only once."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.token = ""  # equal on the ranks that have the same plan
        # Only on the leader: a planner, and by rank the outlines that it was made for.
        self.planner: Planner | None = None
        self.outlines: Mapping[int, bytes] = {}


def capture(participants: Participants[_S]) -> dict[int, Any]:
    """Have each participant flatten its share, all at one step. Return their summaries by rank."""
    pause_all(participants)
    return participants.each("capture")


def make_planner(
    participants: Participants[_S],
    outlines: Mapping[int, bytes],
    memory: PlanMemory,
    keeps_all_buffers: bool,
) -> Planner:
    """Return a planner that knows the participants' values, and which copies differ.

    `outlines` has each participant's `Share.outline`. Only the first rank of a cohort, its
    representative, describes its share. If the outlines are those of last time, so is the planner.
    """
    cohorts: dict[bytes, list[int]] = defaultdict(list)
    for rank, outline in outlines.items():
        cohorts[outline].append(rank)
    representatives = [ranks[0] for ranks in cohorts.values()]
    planner = memory.planner if outlines == memory.outlines else None
    is_new = planner is None
    if planner is None:
        items = participants.each("describe", set(representatives))
        described = [Cohort(tuple(ranks), items[ranks[0]]) for ranks in cohorts.values()]
        planner = Planner(described, keeps_all_buffers)
        memory.planner, memory.outlines = planner, outlines
    if is_new and not planner.shared:
        return planner
    found = participants.each("examine", planner.shared, set(representatives), not is_new)
    planner.renew([found[rank].values for rank in representatives])
    is_plainly_equal = len(cohorts) == 1 and len({each.digest for each in found.values()}) == 1
    if planner.shared and not is_plainly_equal:
        reference = planner.reference([found[rank].fingerprints for rank in representatives])
        planner.take_differences(participants.each("differences", reference))
    return planner


def check_complete(participants: Participants[_S], plan: Plan, counts: Iterable[int]) -> None:
    """Raise unless the participants supplied every element, given how many each has supplied."""
    if sum(counts) == sum(math.prod(stored.shape) for _, stored in plan.all_tensors()):
        return
    supplied: Counter[str] = sum(participants.each("supplied").values(), Counter())
    short = [
        quoted(path)
        for path, stored in plan.all_tensors()
        if supplied[stored.name] < math.prod(stored.shape)
    ]
    raise CheckpointError(
        f"{participants.own.nobody_has} some shards of {', '.join(short[:FEW])}. Every rank that "
        "holds a shard must be in `comm`, with the tensor under the same key."
    )
