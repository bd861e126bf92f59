"""RPC workloads, written to the interface that mpirpc shares with torch RPC. Rank 0 drives them."""

from __future__ import annotations

import functools
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mpirpc.cli.bench.timing import sample_for

EMPTY = "empty rpc_sync"
SIZES = [64 * 4**power for power in range(11)]  # 64 B to 64 MiB
MAIN_SIZES = [4 << 10, 1 << 20, 64 << 20]

_stop = threading.Event()


class Api(NamedTuple):
    """The parts of mpirpc or of torch that the workloads use."""

    rpc: Any
    autograd: Any
    remote_module: Any
    optimizer: Any


def own_api() -> Api:
    import mpirpc

    return Api(mpirpc, mpirpc.autograd, mpirpc.nn.RemoteModule, mpirpc.optim.DistributedOptimizer)


def echo_name(size: int) -> str:
    return f"echo of {size_name(size)}"


def size_name(size: int) -> str:
    scale, unit = next(pair for pair in ((20, "MiB"), (10, "KiB"), (0, "B")) if size >> pair[0])
    return f"{size >> scale} {unit}"


def nothing() -> None:
    pass


def echo(value: Any) -> Any:
    return value


def _compute(seconds: float) -> None:
    """Take a little longer at random, so that calls fall anywhere in the callee's naps."""
    matrix, end = torch.ones(64, 64), time.perf_counter() + seconds * random.uniform(1, 1.2)
    while time.perf_counter() < end:
        matrix @ matrix


def _start_busy_python() -> None:
    def count() -> None:
        while not _stop.is_set():
            sum(n * n for n in range(1000))

    _stop.clear()
    threading.Thread(target=count, daemon=True).start()


def _stop_busy_python() -> None:
    _stop.set()


def measure(
    api: Api, seconds: float, sizes: list[int], only: str = ""
) -> Iterator[tuple[str, list[float]]]:
    """Time each workload whose name contains `only` against worker1, for about `seconds` each."""
    rpc, to = api.rpc, "worker1"

    def empty() -> None:
        rpc.rpc_sync(to, nothing)

    def many() -> None:
        for future in [rpc.rpc_async(to, echo, (number,)) for number in range(1000)]:
            future.wait()

    def echoing(value: Any) -> Callable[[], object]:
        return lambda: rpc.rpc_sync(to, echo, (value,))

    def training() -> Callable[[], object]:
        layer = api.remote_module(f"{to}/cpu", torch.nn.Linear, (64, 64))
        optimizer = api.optimizer(torch.optim.SGD, layer.remote_parameters(), lr=1e-4)
        batch = torch.randn(32, 64)

        def step() -> None:
            with api.autograd.context() as context_id:
                api.autograd.backward(context_id, [layer.forward(batch).sum()])
                optimizer.step(context_id)

        return step

    workloads: dict[str, Callable[[], Callable[[], object]]] = {
        EMPTY: lambda: empty,
        "1,000 small rpc_async calls": lambda: many,
        "remote, then to_here": lambda: lambda: rpc.remote(to, echo, (1,)).to_here(),
        **{echo_name(size): lambda size=size: echoing(torch.ones(size // 4)) for size in sizes},
        "echo of a state dict of 200 small tensors": lambda: echoing(
            {f"layer{n}.weight": torch.randn(16, 16) for n in range(200)}
        ),
        "forward, backward and step on Linear(64, 64)": training,
    }
    for name, prepare in workloads.items():
        if only in name:
            yield name, sample_for(prepare(), seconds)
    for pause, words in ((0.005, "5 ms"), (0.05, "50 ms"), (1.0, "1 s")):
        if only in (name := f"empty rpc_sync after {words} of computing") and only != EMPTY:
            yield name, sample_for(empty, seconds, before=functools.partial(_compute, pause))
    if only in (name := "call to a rank busy in pure Python"):
        rpc.rpc_sync(to, _start_busy_python)
        # With a pause, so that each call finds the busy thread holding the GIL.
        yield name, sample_for(empty, seconds, before=lambda: time.sleep(0.003))
        rpc.rpc_sync(to, _stop_busy_python)
