"""Drives the checkpoint planner for thousands of simulated ranks, in one process.

    python benchmarks/simulate_checkpoint.py [--ranks 64 512 4096] [--tensors 1000]

The leader runs the real save, from planning to the committed manifest. One rank of each kind is a
real member, which writes its file; the ranks that hold the same keys repeat its replies, and their
files are only entered in the manifest. A phase is a broadcast and a gather, counted as one message
to and one from every other rank. No time on the network or a shared disk is included.
"""

from __future__ import annotations

import argparse
import math
import os
import pickle
import tempfile
import time
from typing import Any

import torch

from mpirpc import sharding
from mpirpc._state.participants import Participants
from mpirpc._state.stateful import LocalState
from mpirpc.checkpoint import PerRank, internal
from mpirpc.sharding.internal import Box, cells_in, chunk
from mpirpc.testing import fake_world

STAGES = {"sharded": 1, "replicated": 1, "32 stages, sharded": 32}


def state_of(case: str, rank: int, ranks: int, tensors: int) -> dict[str, Any]:
    """No two sharded tensors have the same shape, so that none can share a layout."""
    width = ranks // STAGES[case]
    stage = rank // width
    spec = sharding.ChunkShardingSpec(0, [f"rank:{stage * width + n}/cpu" for n in range(width)])
    with fake_world(rank, ranks):
        model = {
            f"layers.{number}.weight": (
                torch.ones(64, 256)
                if case == "replicated"
                else sharding.ones(spec, 4 * ranks + number, 4)
            )
            for number in range(stage, tensors, STAGES[case])
        }
    return {"model": model, "step": 1, "rng": PerRank(torch.get_rng_state())}


class SimulatedParticipants(Participants[internal.Saver]):
    def __init__(self, case: str, ranks: int, tensors: int, folder: str) -> None:
        self.ranks, self.width = ranks, ranks // STAGES[case]
        self.real = {}
        for rank in range(0, ranks, self.width):
            local_state = LocalState(
                [((), state_of(case, rank, ranks, tensors))], {}, rank, ranks, rank, ranks, True
            )
            self.real[rank] = Participants(internal.Saver(folder, None, local_state), "save")
        super().__init__(self.real[0].own, "save")
        self.phases = self.bytes_down = self.bytes_up = 0
        self.member_seconds = self.outside_leader = 0.0

    def _everyone(self, phase: str, arguments: tuple[Any, ...]) -> list[tuple[int, Any]]:
        began = time.perf_counter()
        request, replies, slowest = pickle.dumps((phase, arguments)), {}, 0.0
        for rank, participants in self.real.items():
            start = time.perf_counter()
            replies[rank] = participants.perform(*pickle.loads(request))[1]
            slowest = max(slowest, time.perf_counter() - start)
        if phase == "write":
            self._complete_the_write(arguments[2], replies)
        copied = {} if phase == "describe" else replies  # only one rank of each kind answers that
        if phase == "examine":
            copied = {
                rank: it._replace(fingerprints=b"", values={}) for rank, it in replies.items()
            }
        sent = [
            pickle.dumps((rank, replies.get(rank, copied.get(rank - rank % self.width))))
            for rank in range(self.ranks)
        ]
        self.phases += 1
        self.bytes_down += len(request)
        self.bytes_up += sum(map(len, sent))
        self.member_seconds += slowest
        self.outside_leader += time.perf_counter() - began
        return [pickle.loads(reply) for reply in sent]

    def _complete_the_write(self, plan: Any, replies: dict[int, Any]) -> None:
        """Share out what the real members did not write among the others."""
        elements = sum(math.prod(stored.shape) for stored in plan.tensors.values())
        elements -= sum(count for _, count in replies.values())
        others = [rank for rank in range(self.ranks) if rank not in replies]
        size = internal.nbytes(plan.tensors.values()) // len(others) + 1
        for turn, rank in enumerate(others):
            replies[rank] = (
                {rank: internal.Seal(size, "0" * 16)},
                len(range(turn, elements, len(others))),
            )


def plan_a_load(folder: str, ranks: int) -> float:
    """The seconds for one of half as many ranks to read the manifest and find its row shards."""
    start = time.perf_counter()
    for stored in internal.open_source(folder).tensors.values():
        list(cells_in(stored.layout, chunk(Box.whole(stored.shape), 0, ranks // 2, 1)))
    return time.perf_counter() - start


def simulate(case: str, ranks: int, tensors: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        participants = SimulatedParticipants(case, ranks, tensors, folder)
        start = time.perf_counter()
        internal.capture(participants)
        internal.write_and_commit(participants, internal.Destination(folder))
        leader = time.perf_counter() - start - participants.outside_leader
        return [
            case,
            f"{ranks:,}",
            f"{(2 * participants.phases + 1) * (ranks - 1):,}",  # the last broadcast is the outcome
            f"{participants.bytes_down / 1e3:,.0f} kB",
            f"{participants.bytes_up / 1e3:,.0f} kB",
            f"{leader * 1e3:,.0f} ms",
            f"{participants.member_seconds * 1e3:,.0f} ms",
            f"{os.path.getsize(internal.manifest_path(folder)) / 1e3:,.0f} kB",
            f"{plan_a_load(folder, ranks) * 1e3:,.0f} ms",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 512, 4096])
    parser.add_argument("--tensors", type=int, default=1000)
    options = parser.parse_args()
    if any(ranks < 64 or ranks % 32 for ranks in options.ranks):
        parser.error("--ranks must be multiples of 32, from 64 up")
    heading = ["state", "ranks", "messages", "to each rank", "to the leader", "leader's time"]
    heading += ["a member's time", "manifest", "planning a load"]
    print(f"Simulated: one save of {options.tensors:,} tensors and each rank's random state\n")
    print(f"| {' | '.join(heading)} |\n|{'---|' * len(heading)}")
    for case in STAGES:
        for ranks in options.ranks:
            print(f"| {' | '.join(simulate(case, ranks, options.tensors))} |", flush=True)


if __name__ == "__main__":
    main()
