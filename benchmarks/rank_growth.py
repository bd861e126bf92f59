"""Start-up, shutdown, idle load and memory of one rank, on the job's first 2, 4, 8, ... ranks.

mpiexec -n 32 python benchmarks/rank_growth.py
"""

import statistics
import time

from rpc_growth import resident_mib

import mpirpc
from mpirpc._mpi.teams.create import open_subteam, open_team
from mpirpc._mpi.teams.team import Team
from mpirpc.cli.bench.timing import duration, markdown

ROUNDS = 3
IDLE_SECONDS = 1.0


def one_life(team: Team) -> tuple[float, ...]:
    team.barrier("bench")
    memory, began = resident_mib(), time.monotonic()
    mpirpc.init_rpc(comm=team.comm)
    start_up = time.monotonic() - began
    time.sleep(0.4)
    used = time.process_time()
    time.sleep(IDLE_SECONDS)
    load, memory = (time.process_time() - used) / IDLE_SECONDS, resident_mib() - memory
    team.barrier("bench")
    began = time.monotonic()
    mpirpc.shutdown()
    return start_up, time.monotonic() - began, load, memory, mpirpc.stats()["bytes_sent"]


def main() -> None:
    world = open_team("bench")
    rows = [
        ["ranks", "init_rpc", "shutdown", "idle, of a core", "memory added", "shutdown's bytes"]
    ]
    for size in (2**power for power in range(1, world.size.bit_length())):
        if world.rank < size:
            team = open_subteam(world, range(size), "bench")
            mine = [one_life(team) for _ in range(ROUNDS)]
            lives = [life for lives in team.allgather(mine, "bench") for life in lives]
            team.close()
            start_up, shutdown, load, memory, sent = zip(*lives, strict=True)
            times = [duration(statistics.median(taken)) for taken in (start_up, shutdown)]
            sizes = [f"{max(memory):.1f} MiB", f"{statistics.mean(sent):.0f}"]
            rows.append([str(size), *times, f"{statistics.median(load):.1%}", *sizes])
        arrived = world.comm.Ibarrier()
        while not arrived.Test():  # ranks that sit out must leave the cores to the others
            time.sleep(0.1)
    if world.rank == 0:
        print(markdown(rows))
    world.close()


if __name__ == "__main__":
    main()
