"""How time and memory grow with the amount of RPC, and what `rpc_all` saves.

mpiexec -n 2 python benchmarks/rpc_growth.py
"""

import functools
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import mpirpc
from mpirpc import autograd
from mpirpc.cli.bench.timing import duration, markdown, sample_for
from mpirpc.cli.bench.workloads import echo, nothing


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def settle() -> None:
    while any(stats["owned_rrefs"] for stats in mpirpc.rpc_all(mpirpc.stats)):
        time.sleep(0.005)


def in_flight(count: int) -> None:
    torch.futures.wait_all([mpirpc.rpc_async(1, nothing) for _ in range(count)])


def live_rrefs(count: int) -> None:
    rrefs = [mpirpc.remote(1, nothing) for _ in range(count)]
    rrefs[-1].to_here()
    del rrefs
    settle()


def in_one_context(count: int) -> None:
    with autograd.context() as context_id:
        value = torch.ones(1, requires_grad=True)
        for _ in range(count):
            value = mpirpc.rpc_sync(1, echo, (value,))
        autograd.backward(context_id, [value.sum()])


def many_tensors(count: int) -> None:
    mpirpc.rpc_sync(1, len, (_just_large()[:count],))


@functools.cache
def _just_large() -> list[torch.Tensor]:
    return [torch.ones(8250) for _ in range(16_000)]


def seconds(work: Callable[[int], None], count: int) -> float:
    gc.collect()
    began = time.perf_counter()
    work(count)
    return time.perf_counter() - began


def tenth_and_whole(work: Callable[[int], None], count: int) -> tuple[float, float]:
    """Means. Small runs surround the large ones and take as long, as the machine's speed drifts."""
    tenths, wholes = [], []
    for _ in range(3):
        tenths += [seconds(work, count // 10) for _ in range(5)]
        wholes.append(seconds(work, count))
        tenths += [seconds(work, count // 10) for _ in range(5)]
    return statistics.mean(tenths), statistics.mean(wholes)


def memory() -> str:
    rows = [["resident memory, MiB", "caller", "callee"]]

    def note(after: str) -> None:
        settle()
        rows.append([after, *(f"{mib:.1f}" for mib in mpirpc.rpc_all(resident_mib))])

    def churn(thousands_of_calls: int, rrefs: int) -> None:
        for _ in range(thousands_of_calls):
            in_flight(1000)
        for _ in range(rrefs):
            mpirpc.remote(1, nothing).to_here()

    churn(20, 2000)
    note("warmed up")
    churn(1000, 0)
    note("after a million calls")
    churn(0, 100_000)
    note("after 100,000 RRefs")
    return markdown(rows)


def growth() -> str:
    _just_large()
    rows = [["work", "a tenth", "all", "ratio"]]
    for name, work, count in (
        ("100,000 calls in flight", in_flight, 100_000),
        ("10,000 calls in one context, and backward", in_one_context, 10_000),
        ("a call with 16,000 tensors of 33 KB", many_tensors, 16_000),
        ("a million live RRefs, made and freed", live_rrefs, 1_000_000),
    ):
        tenth, whole = tenth_and_whole(work, count)
        rows.append([name, duration(tenth), duration(whole), f"{whole / tenth:.1f}x"])
    return markdown(rows)


def ignore(_: object) -> None:
    pass


def fan_out() -> str:
    """The time until the calls have been made, which is what they cost the caller."""
    rows = [["argument of 8 calls", "rpc_all_async", "8 x rpc_async", "ratio"]]
    futures: list[torch.futures.Future[object]] = []

    def finish() -> None:
        torch.futures.wait_all(futures)
        futures.clear()

    for name, value in (
        ("a tensor of 16 MiB", torch.ones(4 << 20)),
        ("a list of 100,000 numbers", [float(n) for n in range(100_000)]),
    ):

        def together(value: object = value) -> None:
            futures.append(mpirpc.rpc_all_async(ignore, (value,), workers=[1] * 8))

        def separately(value: object = value) -> None:
            futures.extend(mpirpc.rpc_async(1, ignore, (value,)) for _ in range(8))

        one, each = (statistics.median(sample_for(f, 0.5, finish)) for f in (together, separately))
        rows.append([name, duration(one), duration(each), f"{each / one:.1f}x"])
    return markdown(rows)


if __name__ == "__main__":
    with mpirpc.init_rpc(rpc_backend_options=mpirpc.Options(rpc_timeout=600)) as me:
        if me.id == 0:
            print(memory(), growth(), fan_out(), sep="\n\n")
