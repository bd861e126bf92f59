"""One contender's turn at values that many tasks read. It writes the samples to a JSON file.

mpiexec -n 4 python benchmarks/shared_job.py mpirpc FILE
python benchmarks/shared_job.py ray FILE
mpiexec -n 2 python benchmarks/shared_job.py growth FILE
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from actors_job import Samples, timed
from local_ray import local_ray

from mpirpc.cli.bench.timing import OURS

BYTES, TASKS, ROUNDS = 512 << 20, 32, 3
READS, AGAIN = f"put of 512 MiB, summed by {TASKS} tasks", "a second read of that value"
COPIES = "copies"  # not a time: the most memory that the host had in use, over the value's size


def used_bytes() -> int:
    """The host's shared and anonymous memory."""
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return sum(1024 * int(words[1]) for words in lines if words[0] in ("Shmem:", "AnonPages:"))


def total(array: np.ndarray) -> tuple[float, int]:
    return float(array.sum()), used_bytes()


def total_of(rref: Any) -> tuple[float, int]:
    return total(rref.to_here())


def measure(put_and_read: Callable[[np.ndarray], list[tuple[float, int]]]) -> dict[str, Any]:
    """The first round shows the memory, since Ray keeps what it has once used."""
    array, times, copies = np.ones(BYTES // 8), [], []
    put_and_read(array[: 1 << 18])  # so that every process has started
    for _ in range(ROUNDS):
        time.sleep(0.5)  # for the last round's value to be freed
        before, began = used_bytes(), time.perf_counter()
        results = put_and_read(array)
        times.append(time.perf_counter() - began)
        assert [it for it, _ in results] == [array.size] * TASKS
        copies.append((max(used for _, used in results) - before) / BYTES)
    return {READS: times, COPIES: copies[:1]}


def read_again(rref: Any) -> list[float]:
    return timed(rref.to_here)


def ours() -> Samples:
    import mpirpc

    with mpirpc.Executor(mpirpc.workers()) as pool:
        taken = measure(lambda array: [*pool.map(total_of, [mpirpc.put(array)] * TASKS)])
    taken[AGAIN] = mpirpc.rpc_sync(1, read_again, (mpirpc.put(np.ones(BYTES // 8)),))
    return {work: {OURS: times} for work, times in taken.items()}


def on_ray() -> Samples:
    with local_ray(num_cpus=4) as ray:
        task = ray.remote(total)
        taken = measure(lambda array: ray.get([*map(task.remote, [ray.put(array)] * TASKS)]))
        reference = ray.put(np.ones(BYTES // 8))
        taken[AGAIN] = timed(lambda: ray.get(reference))
    return {work: {"Ray": times} for work, times in taken.items()}


def read_all(rrefs: list[Any]) -> int:
    return sum(len(rref.to_here()) for rref in rrefs)


def growth() -> Samples:
    import mpirpc

    def names(count: int) -> None:
        actors = [mpirpc.Actor(1, list, name=f"actor{number}") for number in range(count)]
        for number, actor in enumerate(actors):
            assert mpirpc.get_actor(f"actor{number}") == actor
        for actor in actors:
            actor.close()

    def values(size: int) -> Callable[[int], None]:
        def work(count: int) -> None:
            rrefs = [mpirpc.put(np.ones(size, np.uint8)) for _ in range(count)]
            assert mpirpc.rpc_sync(1, read_all, (rrefs,)) == size * count

        return work

    works = {
        "named actors: made, found and closed": (200, names),
        "values of 100 bytes: put and read": (2000, values(100)),
        "values of 64 KiB: put and read": (500, values(64 << 10)),
        "values of 1 MiB: put and read": (100, values(1 << 20)),
    }
    taken: Samples = {name: {} for name in works}
    for name, (few, work) in works.items():
        for count in (few, 10 * few, few) * 2:
            time.sleep(0.3)  # for what the last round has dropped to be freed
            began = time.perf_counter()
            work(count)
            taken[name].setdefault(f"{count:,}", []).append(time.perf_counter() - began)
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=("mpirpc", "ray", "growth"))
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.contender == "ray":
        options.file.write_text(json.dumps(on_ray()))
        return
    import mpirpc

    with mpirpc.init_rpc() as me:
        if me.id == 0:
            results = growth() if options.contender == "growth" else ours()
            options.file.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
