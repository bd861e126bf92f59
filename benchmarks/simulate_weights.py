"""The traffic of one version from 512 trainers to 64 replicas of 8 ranks, by the real planner,
batches and routes, with no data.

    python benchmarks/simulate_weights.py
"""

import math
import time
from collections import Counter

import numpy as np

from mpirpc._protocol.versions import Reader, Versions
from mpirpc._state.plan import Cohort, Item, Planner
from mpirpc.cli.bench.timing import duration, markdown
from mpirpc.sharding.internal import Box, chunked
from mpirpc.weights._source import PieceBatch, batches
from mpirpc.weights._store import Outline

TRAINERS, REPLICAS, REPLICA_RANKS = 512, 64, 8
WIDTH, HIDDEN, LAYERS, VOCABULARY = 4096, 14336, 32, 128_000  # 8 billion weights, in bfloat16

# Each tensor's shape, and the dimension along which a replica cuts it.
LAYER = {
    "q": ((WIDTH, WIDTH), 0),
    "k": ((WIDTH // 4, WIDTH), 0),
    "v": ((WIDTH // 4, WIDTH), 0),
    "o": ((WIDTH, WIDTH), 1),
    "gate": ((HIDDEN, WIDTH), 0),
    "up": ((HIDDEN, WIDTH), 0),
    "down": ((WIDTH, HIDDEN), 1),
}
MODEL = {f"{layer}.{name}": it for layer in range(LAYERS) for name, it in LAYER.items()}
MODEL |= dict.fromkeys(("embedding", "head"), ((VOCABULARY, WIDTH), 0))


def plan() -> Outline:
    items = {(): Item("dict")}
    for name, (shape, _) in MODEL.items():
        layout = chunked(Box.whole(shape), np.arange(TRAINERS), (0,))
        items[name,] = Item("tensor", None, "bfloat16", shape, layout)
    job_size = TRAINERS + REPLICAS * REPLICA_RANKS
    planner = Planner([Cohort(tuple(range(TRAINERS)), items)])
    planned, tree = planner.plan(job_size), planner.tree()
    tensors = {stored.name: stored for stored in planned.tensors.values()}
    return Outline(tree, tensors, {rank: rank for rank in range(TRAINERS)}, job_size)


def batches_of(outline: Outline, position: int) -> list[PieceBatch]:
    wants = []
    for name, (shape, dim) in MODEL.items():
        part = shape[dim] // REPLICA_RANKS
        wants.append((name, Box.whole(shape).along(dim, position * part, part), "bfloat16"))
    return batches(outline, wants, position / REPLICA_RANKS)


def main() -> None:
    outline, began = plan(), time.perf_counter()
    asked = [
        [(it.worker, 2 * sum(box.volume for _, box in it.places)) for it in batches_of(outline, at)]
        for at in range(REPLICA_RANKS)
    ]
    planning = (time.perf_counter() - began) / REPLICA_RANKS
    versions, sent, messages = Versions(3), Counter(), Counter()
    for first in range(TRAINERS, outline.job_size, REPLICA_RANKS):
        relay = versions.route(Reader(tuple(range(first, first + REPLICA_RANKS)), 0), 0, "alike")
        for position, calls in enumerate(asked):
            for holder, size in calls:
                sender = relay.workers[position] if relay else holder
                sent[sender] += size
                messages[sender] += 1
    whole = 2 * sum(math.prod(shape) for shape, _ in MODEL.values())
    rows = [["the busiest", "sends", "times its share", "in messages"]]
    for name, ranks, share in (
        ("trainer", range(TRAINERS), whole / TRAINERS),
        ("reader, as a relay", range(TRAINERS, outline.job_size), whole / REPLICA_RANKS),
    ):
        rank = max(ranks, key=sent.__getitem__)
        figures = f"{sent[rank] / 1e6:,.0f} MB", f"{sent[rank] / share:.1f}", f"{messages[rank]:,}"
        rows.append([name, *figures])
    print(markdown(rows))
    print(f"\nA reader plans its batches once, in {duration(planning)}.")


if __name__ == "__main__":
    main()
