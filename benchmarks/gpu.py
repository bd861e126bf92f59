"""`mpirpc bench gpu` with torch RPC beside it, and whether each target is met.

mpiexec -n 2 python benchmarks/gpu.py [--quick]
"""

import argparse
import statistics
import sys

import torch_rpc

from mpirpc._mpi.teams.create import open_team
from mpirpc.cli.bench import gpu
from mpirpc.cli.bench.timing import OURS, Row, markdown, table

PEER = "torch RPC"


def verdicts(rows: list[Row]) -> list[list[str]]:
    """For each row, our speed as a multiple of its yardstick's, and the least that is wanted."""
    lines = [["work", "column", "beside", "speed", "target", "met"]]
    for number, (work, seconds) in enumerate((row.work, row.seconds) for row in rows):
        if PEER in seconds:
            beside, target = PEER, 1 if number else 2
        elif "bare MPI" in seconds:
            beside, target = max("bare MPI", "pinned copy", key=seconds.__getitem__), 1 / 1.25
        else:
            beside, target = "pinned copy", 1 / 1.2
        for column in (name for name in seconds if name == OURS or name.startswith("by ")):
            speed = seconds[beside] / seconds[column]
            met = "yes" if speed >= target else "NO"
            lines.append([work, column, beside, f"{speed:.2f}x", f"{target:.2f}x", met])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few rounds and small sizes")
    quick = parser.parse_args().quick
    team = open_team("the GPU benchmark")
    devices = gpu.devices_of(team)
    team.close()
    if devices is None:
        sys.exit("error: every rank needs a GPU")
    rows = gpu.run(quick)
    if torch_rpc.RANK == 0:
        print(table(rows), end="\n\n", flush=True)  # first, in case torch RPC does not start
    maps = {"worker1": {devices[0]: devices[1]}} if torch_rpc.RANK == 0 else {}
    with torch_rpc.init_rpc(maps) as me:
        if me.id != 0:
            return
        sizes, seconds = (gpu.QUICK_SIZES, 0.05) if quick else (gpu.SIZES, 1.0)
        theirs = dict(gpu.echoes(torch_rpc.API.rpc, devices[0], sizes, seconds))
    for row in rows:
        if row.work in theirs:
            row.seconds[PEER] = statistics.median(theirs[row.work])
    print(table(rows), markdown(verdicts(rows)), sep="\n\n")


if __name__ == "__main__":
    main()
