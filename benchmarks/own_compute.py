"""What RPC costs a rank's own work, against the same work with RPC shut down.

mpiexec -n 2 python benchmarks/own_compute.py
"""

import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

import mpirpc
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.teams.team import Team
from mpirpc.cli.bench.timing import markdown
from mpirpc.cli.bench.workloads import nothing

ROUNDS = 40
SECONDS = 0.1
REST_SECONDS = 0.3  # before both sides, since a core that has rested runs at another speed
MATRIX = torch.randn(128, 128)

WORK: dict[str, Callable[[], object]] = {
    "pure Python": lambda: sum(n * n for n in range(2000)),
    "128 x 128 matrix products": lambda: MATRIX @ MATRIX,
}


def rate(work: Callable[[], object]) -> np.ndarray:
    """The work that is done in a second, and the share of that second in which this thread runs."""
    count, began, ran = 0, time.perf_counter(), time.thread_time()
    while (taken := time.perf_counter() - began) < SECONDS:
        work()
        count += 1
    return np.array([count, time.thread_time() - ran]) / taken


def rates(team: Team, calls_a_second: int) -> dict[str, np.ndarray]:
    """Rank 1 works, while rank 0 calls it or sleeps."""
    team.barrier("bench")
    if team.rank == 1:
        return {name: rate(work) for name, work in WORK.items()}
    began, length = time.monotonic(), SECONDS * len(WORK)
    futures = []
    for number in range(int(length * calls_a_second)):
        time.sleep(max(0, began + number / calls_a_second - time.monotonic()))
        futures.append(mpirpc.rpc_async(1, nothing))
    time.sleep(max(0, began + length - time.monotonic()))
    torch.futures.wait_all(futures)
    return {}


def idle_load() -> float:
    time.sleep(0.5)
    used, began = time.process_time(), time.monotonic()
    time.sleep(3)
    return (time.process_time() - used) / (time.monotonic() - began)


def main() -> None:
    torch.set_num_threads(1)
    team = open_team("bench")
    speeds = defaultdict(list)
    for _ in range(ROUNDS):
        time.sleep(REST_SECONDS)
        without = rates(team, 0)
        with mpirpc.init_rpc():
            time.sleep(REST_SECONDS)
            for load, name in ((0, "RPC idle"), (100, "serving 100 calls a second")):
                for work, speed in rates(team, load).items():
                    speeds[f"{work}, {name}"].append(speed / without[work])
    with mpirpc.init_rpc():
        load = idle_load()
    if team.rank == 1:
        rows = [["a rank's own work, against no RPC", "its speed", "its time on a core"]]
        for name, ratios in sorted(speeds.items()):
            rows.append([name, *(f"{ratio:.1%}" for ratio in np.median(ratios, axis=0))])
        print(markdown(rows))
        print(f"\nAn idle rank uses {load:.1%} of a core.")
    team.close()


if __name__ == "__main__":
    main()
