"""How much slower training runs while `async_save` writes, beside DCP's. Leave a core free.

    mpiexec -n 1 python benchmarks/checkpoint_background.py [--quick]

Each write is compared with the stretches of training just before and after it. Files go in a
temporary folder inside the working directory.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from mpirpc import checkpoint


def trainer(width: int, batch: int) -> Callable[[], None]:
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
    optimizer, inputs = torch.optim.AdamW(model.parameters(), 1e-6), torch.randn(batch, width)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def steps_a_second(step: Callable[[], None], is_over: Callable[[float], bool]) -> float:
    start, count = time.perf_counter(), 0
    while not (count and is_over(time.perf_counter() - start)):
        step()
        count += 1
    return count / (time.perf_counter() - start)


def slowdown(step: Callable[[], None], save: Callable[[], Any], seconds: float) -> float:
    before = steps_a_second(step, lambda spent: spent > seconds)
    future = save()
    during = steps_a_second(step, lambda _: future.done())
    future.result()
    return 1 - 2 * during / (before + steps_a_second(step, lambda spent: spent > seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one round and small sizes")
    mebibytes, rounds, seconds = (16, 1, 0.1) if parser.parse_args().quick else (512, 7, 1.0)
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    torch.set_num_threads(1)
    state = {f"w{number}": torch.rand(2 << 20) for number in range(mebibytes // 8)}
    print(
        f"| training is slower, while {mebibytes} MiB are written | mpirpc | DCP |\n|---|---|---|"
    )
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        saves = [
            functools.partial(checkpoint.async_save, state, f"{folder}/ours"),
            functools.partial(dcp.async_save, state, checkpoint_id=f"{folder}/dcp", no_dist=True),
        ]
        for name, step in {"wide layers": trainer(512, 256), "tiny layers": trainer(16, 4)}.items():
            taken = [[slowdown(step, save, seconds) for save in saves] for _ in range(rounds)]
            ours, theirs = map(statistics.median, zip(*taken, strict=True))
            print(f"| {name} | {ours:.1%} | {theirs:.1%} |", flush=True)


if __name__ == "__main__":
    main()
