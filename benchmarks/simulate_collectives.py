"""The messages of the backend's collectives in large jobs, by the real schedule, with no data.

python benchmarks/simulate_collectives.py
"""

from mpirpc._mpi.transfer import rounds
from mpirpc._protocol.schedule import Round, Schedule, Tree
from mpirpc.cli.bench.timing import markdown

SIZES = (64, 1000, 4096)
RANKS_A_HOST = 8
# How many rounds each takes as a direct exchange.
COLLECTIVES = {"all_reduce": 2, "reduce": 2, "reduce_scatter": 1, "all_gather": 1, "gather": 1}


def rounds_of(name: str, rank: int, size: int) -> list[Round]:
    if name == "gather":  # relayed blocks follow their lengths, on the same paths
        return Tree(rank, size, rounds.TREE_RADIX).gather(0) * (1 + (size > rounds.TREE_RADIX))
    it = Schedule(rank, size, rounds.RADIX)
    if name == "reduce":
        return it.reduce_scatter + it.gather(0)
    return it.reduce_scatter * (name != "all_gather") + it.all_gather * (name != "reduce_scatter")


def row(name: str, size: int) -> list[str]:
    most_rounds = most_received = total = blocks = far_blocks = 0
    for rank in range(size):
        mine = rounds_of(name, rank, size)
        received = [message for each in mine for message in each.receives]
        most_rounds, most_received = max(most_rounds, len(mine)), max(most_received, len(received))
        total += len(received)
        for peer, carried in received:
            blocks += len(carried)
            far_blocks += len(carried) * (peer // RANKS_A_HOST != rank // RANKS_A_HOST)
    counts = size, most_rounds, total, most_received, COLLECTIVES[name] * (size - 1)
    return [name, *(f"{count:,}" for count in counts), f"{far_blocks / blocks:.0%}"]


def main() -> None:
    heading = ["work (simulated)", "ranks", "rounds", "messages", "most to one rank"]
    heading += ["by direct exchange", "bytes between hosts"]
    print(markdown([heading, *(row(name, size) for name in COLLECTIVES for size in SIZES)]))


if __name__ == "__main__":
    main()
