"""`mpirpc bench`: each suite is a module here whose `run(quick)` all ranks call."""

from __future__ import annotations

import argparse
import dataclasses
import json
import subprocess
from pathlib import Path

from mpirpc._mpi import library
from mpirpc._process import launcher
from mpirpc.cli.bench.timing import Row, table

_SUITES = ("rpc", "collectives", "checkpoint", "gpu")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mpirpc bench", description="Measure mpirpc beside its peers, by medians."
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(_SUITES))
    parser.add_argument("-n", type=int, default=2, help="ranks to start, outside a launcher")
    parser.add_argument("--quick", action="store_true", help="few rounds and small sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(_SUITES):
        parser.error(f"no suite named {', '.join(unknown)}; there are {', '.join(_SUITES)}")
    if options.json and not _may_replace(options.json):
        parser.error(f"{options.json} exists, and mpirpc bench did not write it; name a new file")
    if not launcher.is_launched():
        command = [*launcher.command(options.n), "-m", "mpirpc", "bench", *arguments]
        return subprocess.call(command, env=launcher.environment())
    world = library.start().COMM_WORLD
    if world.size < 2:
        parser.error("a benchmark needs two ranks or more")
    results: dict[str, list[Row]] = {}
    for suite in options.suites or _SUITES:
        results[suite] = _run(suite, options.quick)
        if world.rank == 0 and not results[suite]:
            print(f"{suite}: not measured, since not every rank has a GPU\n", flush=True)
        elif world.rank == 0:
            print(f"{suite}, {world.size} ranks\n\n{table(results[suite])}\n", flush=True)
    if options.json and world.rank == 0:
        options.json.write_text(json.dumps(results, default=dataclasses.asdict, indent=1))
    return 0


def _may_replace(path: Path) -> bool:
    """Whether the file is absent, empty, or the output of an earlier `--json`."""
    if not (path.is_file() and path.stat().st_size):
        return not path.is_dir()
    try:
        figures = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(figures, dict) and bool(figures) and figures.keys() <= set(_SUITES)


def _run(suite: str, quick: bool) -> list[Row]:
    """A suite is imported only when it runs, since that loads torch and can register a backend."""
    if suite == "rpc":
        from mpirpc.cli.bench import rpc

        return rpc.run(quick)
    if suite == "collectives":
        from mpirpc.cli.bench import collectives

        return collectives.run(quick)
    if suite == "gpu":
        from mpirpc.cli.bench import gpu

        return gpu.run(quick)
    from mpirpc.cli.bench import checkpoint

    return checkpoint.run(quick)
