"""The messages of the backend's collectives in large jobs, by the real schedule, with no data.

python benchmarks/simulate_collectives.py
"""

from collections.abc import Callable

from mpirpc._mpi.transfer import rounds, trees
from mpirpc._protocol.schedule import Round, Schedule
from mpirpc.cli.bench.timing import markdown

SIZES = (64, 1000, 4096)
RANKS_A_HOST = 8

# Each one's radix, one rank's rounds, and how many rounds it takes as a direct exchange.
# A gather's blocks follow their lengths, on the same paths.
COLLECTIVES: dict[str, tuple[int, Callable[[Schedule], list[Round]], int]] = {
    "all_reduce": (rounds.RADIX, lambda it: it.reduce_scatter + it.all_gather, 2),
    "reduce": (rounds.RADIX, lambda it: it.reduce_scatter + it.gather(0), 2),
    "reduce_scatter": (rounds.RADIX, lambda it: it.reduce_scatter, 1),
    "all_gather": (rounds.RADIX, lambda it: it.all_gather, 1),
    "gather": (trees.RADIX, lambda it: it.gather(0) * (1 + (it.size > trees.RADIX)), 1),
}


def row(name: str, size: int) -> list[str]:
    radix, rounds_of, direct_rounds = COLLECTIVES[name]
    most_rounds = most_received = total = blocks = far_blocks = 0
    for rank in range(size):
        mine = rounds_of(Schedule(rank, size, radix))
        received = [message for each in mine for message in each.receives]
        most_rounds, most_received = max(most_rounds, len(mine)), max(most_received, len(received))
        total += len(received)
        for peer, carried in received:
            blocks += len(carried)
            far_blocks += len(carried) * (peer // RANKS_A_HOST != rank // RANKS_A_HOST)
    counts = size, most_rounds, total, most_received, direct_rounds * (size - 1)
    return [name, *(f"{count:,}" for count in counts), f"{far_blocks / blocks:.0%}"]


def main() -> None:
    heading = ["work (simulated)", "ranks", "rounds", "messages", "most to one rank"]
    heading += ["by direct exchange", "bytes between hosts"]
    print(markdown([heading, *(row(name, size) for name in COLLECTIVES for size in SIZES)]))


if __name__ == "__main__":
    main()
