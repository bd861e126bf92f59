"""torch's ordinary loop over remote layers, beside one process and beside a context.

mpiexec -n 3 python benchmarks/ordinary_loop.py
"""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer

Step = Callable[[], object]


def medians(steps: list[Step], rounds: int, calls: int = 1) -> list[float]:
    """Run the steps in turns, so that a slow spell of the machine hits all of them."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(1 + rounds):
        for step, own in zip(steps, times, strict=True):
            began = time.perf_counter()
            for _ in range(calls):
                step()
            own.append((time.perf_counter() - began) / calls)
    return [statistics.median(own[1:]) for own in times]


def ordinary(model: nn.Module, kind: type, loss: Callable[[nn.Module], torch.Tensor]) -> Step:
    optimizer = kind(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        loss(model).backward()
        if kind is torch.optim.AdamW:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def in_context(layer: RemoteModule, x: torch.Tensor) -> Step:
    optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=1e-5)

    def step() -> None:
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [layer(x).sum()])
            optimizer.step(context)

    return step


def stack(layers: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))


def rows() -> list[tuple[str, str, list[float]]]:
    x, ids = torch.ones(32, 64), torch.randint(50257, (4, 128))
    first, second = (RemoteModule("worker1", nn.Linear, (64, 64)) for _ in range(2))
    small = [ordinary(first, torch.optim.SGD, lambda model: model(x).sum()), in_context(second, x)]
    stacks = [RemoteModule("worker1", stack, (layers,)) for layers in (500, 50)]
    deep = [ordinary(it, torch.optim.AdamW, lambda model: model(x[:, :8]).sum()) for it in stacks]

    local = AutoModelForCausalLM.from_config(GPT2Config(n_layer=6))  # the shape of distilgpt2
    spread = copy.deepcopy(local)
    for at, block in enumerate(spread.transformer.h):
        spread.transformer.h[at] = RemoteModule.from_module(f"worker{1 + at // 3}", block)
    models = (spread, local)
    large = [ordinary(it, torch.optim.AdamW, lambda it: it(ids, labels=ids).loss) for it in models]
    return [
        ("SGD on Linear(64, 64)", "a context and DistributedOptimizer", medians(small, 15, 50)),
        ("AdamW and clipping, 1,000 parameters", "100 parameters", medians(deep, 7)),
        ("the same on distilgpt2, 4 x 128 tokens", "one process", medians(large, 5)),
    ]


torch.set_num_threads(1)
with mpirpc.init_rpc() as me:
    if me.id == 0:
        print("| a step of the ordinary loop | time | beside | its time | ratio |")
        print("|---|---|---|---|---|")
        for work, peer, (own, other) in rows():
            cells = work, f"{own * 1e3:,.2f} ms", peer, f"{other * 1e3:,.2f} ms"
            print(f"| {' | '.join(cells)} | {own / other:.2f} |")
