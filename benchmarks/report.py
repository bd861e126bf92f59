"""Runs the benchmarks, and rewrites their parts of docs/performance.md and benchmarks/README.md.

    python benchmarks/report.py [SECTION ...]

`scripts/benchmark.sh` sets up the environments and calls this. A section lies between the lines
`<!-- NAME -->` and `<!-- /NAME -->`, on either page. Contenders take turns, each as a job of its
own, because torch RPC keeps a thread spinning that would slow anything beside it.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mpirpc._process import launcher
from mpirpc.cli.bench import workloads
from mpirpc.cli.bench.timing import OURS, Row, duration, markdown, medians, table

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PAGES = (ROOT / "docs" / "performance.md", HERE / "README.md")
CONTENDERS = {"mpirpc": OURS, "torch": "torch RPC", "bare": "bare MPI"}
ROUNDS = 5

Samples = dict[str, dict[str, list[float]]]


def run(command: Sequence[Any], **env: str) -> str:
    environment = {"OMP_NUM_THREADS": "1", **launcher.environment(), **env}
    words = ["timeout", "900", *map(str, command)]
    job = subprocess.run(words, env=environment, capture_output=True, text=True, cwd=ROOT)
    if job.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{job.stdout}\n{job.stderr}")
    return job.stdout.strip()


def job(ranks: int, *arguments: Any) -> str:
    return run([*launcher.command(ranks), *arguments])


def turn(
    start: Sequence[Any], contender: str, *flags: str, script: str = "rpc_job.py", **env: str
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "samples.json"
        run([*start, HERE / script, contender, file, *flags], **env)
        return json.loads(file.read_text())


def alternate(start: Sequence[Any], rounds: int, *flags: str, **env: str) -> Samples:
    taken: Samples = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for contender, name in CONTENDERS.items():
            for work, times in turn(start, contender, *flags, **env).items():
                taken[work][name] += times
    return taken


def rpc_table(taken: Samples) -> str:
    plotted = set(map(workloads.echo_name, set(workloads.SIZES) - set(workloads.MAIN_SIZES)))
    rows = [medians(work, times) for work, times in taken.items() if work not in plotted]
    tails = {name: statistics.quantiles(t, n=100)[98] for name, t in taken[workloads.EMPTY].items()}
    rows.insert(1, Row(f"{workloads.EMPTY}, 99th percentile", tails))
    return table(rows)


def plot(taken: Samples) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    names = [workloads.echo_name(size) for size in workloads.SIZES]
    for contender in CONTENDERS.values():
        times = [statistics.median(taken[name][contender]) for name in names]
        axes.loglog(workloads.SIZES, times, marker="o", label=contender)
    axes.set_xticks(workloads.SIZES[::2], [name.removeprefix("echo of ") for name in names[::2]])
    axes.set(xlabel="size of the tensor", ylabel="median round trip, seconds")
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(ROOT / "docs" / "echo.png", dpi=110)


def rpc() -> str:
    taken = alternate(launcher.command(2), ROUNDS, "--all-sizes")
    plot(taken)
    return rpc_table(taken)


@contextlib.contextmanager
def on_two_hosts(ranks: int) -> Iterator[list[Any]]:
    """The command that starts a job there. Consecutive ranks share a host."""
    rig = ROOT / "tests" / "cluster" / "hosts.sh"
    folder = Path(subprocess.check_output([rig, "up"], text=True).strip())
    try:
        where = ["-launcher", "rsh", "-launcher-exec", folder / "rsh", "-iface", "eth0"]
        where += ["-hosts", f"10.77.0.1:{ranks // 2},10.77.0.2:{ranks // 2}"]
        mpiexec, *rest = launcher.command(ranks)
        yield [folder / "on", 1, mpiexec, *where, *rest]
    finally:
        subprocess.run([rig, "down", folder], check=True)


def two_hosts() -> str:
    names = {"TP_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth0", "TCP_ONLY": "1"}
    with on_two_hosts(2) as start:
        return rpc_table(alternate(start, ROUNDS, MASTER_ADDR="10.77.0.1", **names))


def collectives_on_two_hosts() -> str:
    with on_two_hosts(16) as start:
        return run([*start, HERE / "collectives_growth.py"], GLOO_SOCKET_IFNAME="eth0")


def clients() -> str:
    rows = [["seven clients, one server", "calls a second", "slowest client", "fastest client"]]
    for contender in ("mpirpc", "torch"):
        rates = turn(launcher.command(8), contender, "--clients")
        rows.append([CONTENDERS[contender], *(f"{f(rates):,.0f}" for f in (sum, min, max))])
    return markdown(rows)


def example() -> str:
    script = [ROOT / "examples" / "transformer.py", "--steps", 30, "--sample", 1]
    rows = []
    for ranks in (2, 4):
        taken = defaultdict(list)
        for _ in range(3):
            for contender, prefix in (("mpirpc", []), ("torch", [HERE / "torch_rpc.py"])):
                seconds = re.findall(r"steps in ([\d.]+) s", job(ranks, *prefix, *script))
                taken[CONTENDERS[contender]].append(float(seconds[0]))
        rows.append(medians(f"30 steps of the main example on {ranks} ranks", taken))
    return table(rows)


def embedding() -> str:
    names = {"mpirpc": OURS, "torch": "torch RPC, by hand", "torch-distinct": "with distinct ids"}
    taken: Samples = defaultdict(lambda: defaultdict(list))
    for _ in range(3):
        for contender, name in names.items():
            samples = turn(launcher.command(3), contender, script="embedding_job.py")
            for work, times in samples.items():
                taken[work][name] += times
    return table([medians(work, times) for work, times in taken.items()])


def in_turns(script: str, starts: dict[str, Any]) -> Samples:
    if importlib.util.find_spec("ray") is not None:
        starts["ray"] = [sys.executable]
    taken: Samples = defaultdict(lambda: defaultdict(list))
    for _ in range(3):
        for contender, start in starts.items():
            for work, samples in turn(start, contender, script=script).items():
                for name, times in samples.items():
                    taken[work][name] += times
    return taken


def actors() -> str:
    ranks = launcher.command(2)
    taken = in_turns("actors_job.py", {"mpirpc": ranks, "mpi4py": ranks})
    taken |= in_turns("tasks_job.py", {"mpirpc": ranks, "processes": [sys.executable]})
    return table([medians(work, times) for work, times in taken.items()])


def actors_growth() -> str:
    rows = [["queued at once", "10,000", "100,000", "ratio"]]
    for script in ("actors_job.py", "tasks_job.py"):
        for work, times in turn(launcher.command(2), "growth", script=script).items():
            few, many = map(statistics.median, times.values())
            rows.append([work, duration(few), duration(many), f"{many / few:.1f}"])
    return markdown(rows)


def shared_values() -> str:
    taken = in_turns("shared_job.py", {"mpirpc": launcher.command(4)})
    copies = (f"{name} {statistics.median(it):.2f}" for name, it in taken.pop("copies").items())
    rows = [medians(work, times) for work, times in taken.items()]
    return f"{table(rows)}\n\nThe host's peak memory, in copies of the value: {', '.join(copies)}."


def shared_growth() -> str:
    rows = [["work", "count", "time", "ten times as many", "ratio"]]
    for work, times in turn(launcher.command(2), "growth", script="shared_job.py").items():
        few, many = map(statistics.median, times.values())
        rows.append([work, next(iter(times)), duration(few), duration(many), f"{many / few:.1f}"])
    return markdown(rows)


def bench(suite: str) -> str:
    return job(2, "-m", "mpirpc", "bench", suite).partition("\n\n")[2]


SECTIONS: dict[str, Callable[[], str]] = {
    "rpc": rpc,
    "rpc-openmpi": lambda: rpc_table(alternate(launcher.command(2), ROUNDS)),
    "rpc-two-hosts": two_hosts,
    "clients": clients,
    "own-compute": lambda: job(2, HERE / "own_compute.py"),
    "example": example,
    "ordinary-loop": lambda: job(3, HERE / "ordinary_loop.py"),
    "huggingface": lambda: job(3, HERE / "huggingface_job.py"),
    "embedding": embedding,
    "actors": actors,
    "actors-growth": actors_growth,
    "shared-values": shared_values,
    "shared-growth": shared_growth,
    "collectives": lambda: bench("collectives"),
    "collectives-growth": lambda: job(32, HERE / "collectives_growth.py"),
    "collectives-two-hosts": collectives_on_two_hosts,
    "simulated-collectives": lambda: run([sys.executable, HERE / "simulate_collectives.py"]),
    "checkpoint": lambda: bench("checkpoint"),
    "checkpoint-growth": lambda: job(2, HERE / "checkpoint_growth.py"),
    "checkpoint-sharing": lambda: job(2, HERE / "checkpoint_sharing.py"),
    "checkpoint-background": lambda: job(1, HERE / "checkpoint_background.py"),
    "weights": lambda: job(4, HERE / "weights_job.py"),
    "simulated-weights": lambda: run([sys.executable, HERE / "simulate_weights.py"]),
    "rpc-growth": lambda: job(2, HERE / "rpc_growth.py"),
    "rank-growth": lambda: job(32, HERE / "rank_growth.py"),
    "simulated-protocol": lambda: run([sys.executable, HERE / "simulate_protocol.py"]),
    "simulated-checkpoint": lambda: run([sys.executable, HERE / "simulate_checkpoint.py"]),
}


def page_of(name: str) -> Path:
    found = [page for page in PAGES for _ in range(page.read_text().count(f"<!-- {name} -->\n"))]
    if len(found) != 1:
        sys.exit(f"the line <!-- {name} --> must stand once in the pages, not {len(found)} times")
    return found[0]


def rewrite(page: Path, name: str, text: str) -> None:
    before, opening, rest = page.read_text().partition(f"<!-- {name} -->\n")
    page.write_text(f"{before}{opening}{text}\n{rest[rest.index(f'<!-- /{name} -->') :]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    usual = [name for name in SECTIONS if name != "rpc-openmpi"]
    if os.geteuid():
        usual = [name for name in usual if not name.endswith("two-hosts")]
    names = parser.parse_args().sections or usual
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no section named {', '.join(unknown)}")
    pages = {name: page_of(name) for name in names}
    for name, page in pages.items():
        text = SECTIONS[name]()
        print(f"{name}\n\n{text}\n", flush=True)
        rewrite(page, name, text)


if __name__ == "__main__":
    main()
