"""A sweep over learning rates and widths, on whichever worker is free, with a progress bar.

    mpiexec -n 4 python examples/sweep.py

Each trial runs in a child process, so on any MPI the sweep outlives a trial that segfaults and one
that hangs:

    mpiexec -n 4 python examples/sweep.py --crash --hang --timeout 10
"""

import argparse
import concurrent.futures
import ctypes
import itertools
import time

import torch
from torch import nn
from tqdm import tqdm

import mpirpc

RATES = (0.001, 0.01, 0.1, 0.3)
WIDTHS = (2, 8, 32)
STEPS = 100


def trial(rate, width, fault):
    if fault == "crash":
        ctypes.string_at(0)
    while fault == "hang":
        time.sleep(1)
    torch.manual_seed(0)
    x = torch.linspace(-3, 3, 64)[:, None]
    model = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))
    for _ in range(STEPS):
        model.zero_grad()
        (loss := (model(x) - x.sin()).square().mean()).backward()
        for parameter in model.parameters():
            parameter.data -= rate * parameter.grad
    return loss.nan_to_num(float("inf")).item()


def sweep(options):
    grid, losses = list(itertools.product(RATES, WIDTHS)), {}
    faults = {grid[1]: options.crash, grid[2]: options.hang}
    with mpirpc.Executor(isolate=True, timeout=options.timeout) as pool:
        trials = {pool.submit(trial, *point, faults.get(point)): point for point in grid}
        for future in tqdm(concurrent.futures.as_completed(trials), total=len(trials)):
            try:
                losses[trials[future]] = future.result()
            except (mpirpc.WorkerLostError, mpirpc.DeadlineError) as error:
                tqdm.write(f"gave up on {trials[future]}: {error}")
    (rate, width), loss = min(losses.items(), key=lambda item: item[1])
    print(f"{len(losses)} of {len(grid)} trials; best: rate {rate}, width {width}, loss {loss:.4f}")


def main():
    parser = argparse.ArgumentParser(description="A sweep on an executor.")
    parser.add_argument("--crash", action="store_const", const="crash", help="one trial segfaults")
    parser.add_argument("--hang", action="store_const", const="hang", help="one trial never ends")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each trial")
    options = parser.parse_args()
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            sweep(options)


if __name__ == "__main__":
    main()
