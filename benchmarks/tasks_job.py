"""One contender's turn at isolated and dependent tasks. It writes the samples to a JSON file.

mpiexec -n 2 python benchmarks/tasks_job.py {mpirpc,growth} FILE
python benchmarks/tasks_job.py {ray,processes} FILE
"""

import argparse
import functools
import json
import operator
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from actors_job import COUNT, Samples, summing, timed, tiny
from local_ray import local_ray

from mpirpc.cli.bench.timing import OURS

LEAVES = 2048
ISOLATED, TREE = f"{COUNT:,} tiny isolated tasks", f"a tree of {2 * LEAVES - 1:,} dependent tasks"


def add(left: int, right: int) -> int:
    return left + right


def tree(
    leaf: Callable[..., Any], node: Callable[..., Any], get: Any, leaves: int = LEAVES
) -> None:
    """Sum the leaves' numbers in pairs. Every task is submitted before any result is read."""
    handles = [*map(leaf, range(leaves))]
    for at in range(0, 2 * leaves - 2, 2):
        handles.append(node(handles[at], handles[at + 1]))
    assert get(handles[-1]) == leaves * (leaves - 1) // 2


def tree_on(pool: Any, leaves: int = LEAVES) -> None:
    leaf, node = (functools.partial(pool.submit, function) for function in (tiny, add))
    tree(leaf, node, operator.methodcaller("result"), leaves)


def map_on(pool: Any, count: int = COUNT) -> None:
    summing(lambda count: pool.map(tiny, range(count)), count)()


def ours() -> Samples:
    import mpirpc

    with mpirpc.Executor(isolate=True) as isolated, mpirpc.Executor() as pool:
        return {
            ISOLATED: {OURS: timed(lambda: map_on(isolated))},
            TREE: {OURS: timed(lambda: tree_on(pool))},
        }


def growth() -> Samples:
    import mpirpc

    with mpirpc.Executor(isolate=True) as isolated, mpirpc.Executor() as pool:
        isolated.submit(int).result()
        works = {
            "isolated tasks": lambda count: map_on(isolated, count),
            "dependent tasks": lambda count: tree_on(pool, count // 2),
        }
        taken: Samples = {name: {"10,000": [], "100,000": []} for name in works}
        for name, work in works.items():
            for count in (10_000, 100_000, 10_000) * 2:
                began = time.perf_counter()
                work(count)
                taken[name][f"{count:,}"].append(time.perf_counter() - began)
    return taken


def on_processes() -> Samples:
    with ProcessPoolExecutor(1) as pool:
        return {ISOLATED: {"ProcessPoolExecutor": timed(lambda: map_on(pool))}}


def on_ray() -> Samples:
    with local_ray(num_cpus=2) as ray:
        leaf, node = ray.remote(tiny).remote, ray.remote(add).remote
        return {
            ISOLATED: {"Ray": timed(summing(lambda count: ray.get([*map(leaf, range(count))])))},
            TREE: {"Ray": timed(lambda: tree(leaf, node, ray.get))},
        }


def main() -> None:
    peers, jobs = {"ray": on_ray, "processes": on_processes}, {"mpirpc": ours, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=[*jobs, *peers])
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.contender in peers:
        options.file.write_text(json.dumps(peers[options.contender]()))
        return
    import mpirpc

    with mpirpc.init_rpc() as me:
        if me.id == 0:
            options.file.write_text(json.dumps(jobs[options.contender]()))


if __name__ == "__main__":
    main()
