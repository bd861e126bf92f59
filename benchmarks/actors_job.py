"""One contender's turn at actors, streams and tasks. It writes the samples to a JSON file.

mpiexec -n 2 python benchmarks/actors_job.py {mpirpc,mpi4py,growth} FILE
python benchmarks/actors_job.py ray FILE
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from local_ray import local_ray

from mpirpc.cli.bench.timing import OURS, sample_for

SECONDS = 0.5
COUNT = 2000
CALL, QUEUED = "an actor's call", f"{COUNT:,} calls queued on one actor"
ITEM, TASKS = "one small item of a stream", f"{COUNT:,} tiny tasks"

Samples = dict[str, dict[str, list[float]]]  # by work and contender


class Counter:
    total = 0

    def add(self) -> int:
        self.total += 1
        return self.total


def tiny(number: int) -> int:
    return number


def numbers(count: int) -> Any:
    yield from (number for number in range(count))  # Ray calls `send` on it


def timed(work: Callable[[], object], parts: int = 1) -> list[float]:
    return [seconds / parts for seconds in sample_for(work, SECONDS)]


def summing(each: Callable[[int], Any], count: int = COUNT) -> Callable[[], None]:
    def work() -> None:
        assert sum(each(count)) == count * (count - 1) // 2

    return work


def queue_calls(actor: Any, count: int) -> list[int]:
    return [future.wait() for future in [actor.rpc_async().add() for _ in range(count)]]


def ours() -> Samples:
    import mpirpc

    actor, rref = mpirpc.Actor(1, Counter), mpirpc.remote(1, Counter)
    with mpirpc.Executor() as pool:
        return {
            CALL: {
                OURS: timed(lambda: actor.rpc_sync().add()),
                "an RRef proxy": timed(lambda: rref.rpc_sync().add()),
            },
            QUEUED: {OURS: timed(lambda: queue_calls(actor, COUNT))},
            ITEM: {
                OURS: timed(summing(lambda count: mpirpc.rpc_stream(1, numbers, (count,))), COUNT),
                "rpc_sync": timed(lambda: mpirpc.rpc_sync(1, tiny, (0,))),
            },
            TASKS: {OURS: timed(summing(lambda count: pool.map(tiny, range(count))))},
        }


def growth() -> Samples:
    import mpirpc

    def tasks(count: int) -> None:
        with mpirpc.Executor() as pool:
            summing(lambda count: pool.map(tiny, range(count)), count)()

    def items(count: int) -> None:
        summing(lambda count: mpirpc.rpc_stream(1, numbers, (count,), ahead=count), count)()

    actor = mpirpc.Actor(1, Counter)
    works = {"tasks": tasks, "items": items, "calls on an actor": lambda n: queue_calls(actor, n)}
    taken: Samples = {name: {"10,000": [], "100,000": []} for name in works}
    for name, work in works.items():
        for count in (10_000, 100_000, 10_000) * 2:
            began = time.perf_counter()
            work(count)
            taken[name][f"{count:,}"].append(time.perf_counter() - began)
    return taken


def on_mpi4py() -> Samples | None:
    from mpi4py.futures import MPICommExecutor

    with MPICommExecutor() as pool:
        if pool is None:
            return None
        return {TASKS: {"mpi4py.futures": timed(summing(lambda n: pool.map(tiny, range(n))))}}


def on_ray() -> Samples:
    with local_ray(num_cpus=2) as ray:
        actor, task, stream = ray.remote(Counter).remote(), ray.remote(tiny), ray.remote(numbers)
        taken = {
            CALL: timed(lambda: ray.get(actor.add.remote())),
            QUEUED: timed(lambda: ray.get([actor.add.remote() for _ in range(COUNT)])),
            ITEM: timed(summing(lambda count: map(ray.get, stream.remote(count))), COUNT),
            TASKS: timed(summing(lambda count: ray.get([*map(task.remote, range(count))]))),
        }
    return {work: {"Ray": times} for work, times in taken.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=("mpirpc", "mpi4py", "ray", "growth"))
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    results = None
    if options.contender == "ray":
        results = on_ray()
    elif options.contender == "mpi4py":
        results = on_mpi4py()
    else:
        import mpirpc

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                results = growth() if options.contender == "growth" else ours()
    if results:
        options.file.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
