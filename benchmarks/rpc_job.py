"""One contender's turn at the RPC workloads. Rank 0 writes the samples to a JSON file.

mpiexec -n 2 python benchmarks/rpc_job.py {mpirpc,torch,bare} FILE [--all-sizes]
mpiexec -n 8 python benchmarks/rpc_job.py {mpirpc,torch} FILE --clients
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpirpc
from mpirpc.cli.bench import rpc, workloads

SECONDS = 0.25
CLIENT_SECONDS = 3.0

api: workloads.Api


def hammer(start_at: float) -> int:
    """Call worker0 for a fixed stretch of the clock that the ranks share. Returns how often."""
    while time.time() < start_at:
        api.rpc.rpc_sync("worker0", workloads.nothing)
    calls = 0
    while time.time() < start_at + CLIENT_SECONDS:
        api.rpc.rpc_sync("worker0", workloads.nothing)
        calls += 1
    return calls


def clients() -> list[float]:
    start_at = time.time() + 1
    futures = [api.rpc.rpc_async(f"worker{rank}", hammer, (start_at,)) for rank in range(1, 8)]
    return [future.wait() / CLIENT_SECONDS for future in futures]


def main() -> None:
    global api
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=("mpirpc", "torch", "bare"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--all-sizes", action="store_true")
    parser.add_argument("--clients", action="store_true")
    options = parser.parse_args()
    sizes = workloads.SIZES if options.all_sizes else workloads.MAIN_SIZES
    results: Any = None
    init_rpc: Callable[[], Any]
    if options.contender == "bare":
        results = dict(rpc.measure_bare(SECONDS, sizes))
    else:
        if options.contender == "torch":
            import torch_rpc

            api, init_rpc = torch_rpc.API, torch_rpc.init_rpc
        else:
            api, init_rpc = workloads.own_api(), mpirpc.init_rpc
        with init_rpc() as me:
            if me.id == 0 and options.clients:
                results = clients()
            elif me.id == 0:
                results = dict(workloads.measure(api, SECONDS, sizes))
    if results:
        options.file.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
