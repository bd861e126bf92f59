"""A sweep over learning rates and widths, on whichever worker is free, with a progress bar.

    mpiexec -n 4 python examples/sweep.py

With Open MPI's fault tolerance, it outlives a trial that crashes its worker every time:

    mpiexec --with-ft ulfm -n 4 python examples/sweep.py --crash
"""

import argparse
import concurrent.futures
import itertools
import os
import signal

import torch
from torch import nn
from tqdm import tqdm

import mpirpc

RATES = (0.001, 0.01, 0.1, 0.3)
WIDTHS = (2, 8, 32)
STEPS = 100


def trial(rate, width, crashes):
    if crashes:
        os.kill(os.getpid(), signal.SIGKILL)
    torch.manual_seed(0)
    x = torch.linspace(-3, 3, 64)[:, None]
    model = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))
    for _ in range(STEPS):
        model.zero_grad()
        (loss := (model(x) - x.sin()).square().mean()).backward()
        for parameter in model.parameters():
            parameter.data -= rate * parameter.grad
    return loss.nan_to_num(float("inf")).item()


def sweep(crash):
    grid, losses = list(itertools.product(RATES, WIDTHS)), {}
    # One more try tells a worker that happened to die from a trial that kills its worker.
    with mpirpc.Executor(retries=1) as pool:
        trials = {pool.submit(trial, *point, crash and point == grid[1]): point for point in grid}
        for future in tqdm(concurrent.futures.as_completed(trials), total=len(trials)):
            try:
                losses[trials[future]] = future.result()
            except mpirpc.WorkerLostError as error:
                tqdm.write(f"gave up on {trials[future]}: {error}")
    (rate, width), loss = min(losses.items(), key=lambda item: item[1])
    print(f"{len(losses)} of {len(grid)} trials; best: rate {rate}, width {width}, loss {loss:.4f}")


def main():
    parser = argparse.ArgumentParser(description="A sweep on an executor.")
    parser.add_argument("--crash", action="store_true", help="needs --with-ft ulfm, and 4 ranks")
    options = parser.parse_args()
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            sweep(options.crash)


if __name__ == "__main__":
    main()
