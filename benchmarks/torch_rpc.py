"""Stock torch RPC under mpiexec, as the peer of the other benchmarks.

    mpiexec -n 2 python benchmarks/torch_rpc.py SCRIPT [ARGUMENTS]

runs a script written for mpirpc on it. Rank 0 must be at MASTER_ADDR, by default the loopback.
"""

import os
import runpy
import sys
import types
from typing import Any

import torch.distributed.autograd
import torch.distributed.nn
import torch.distributed.optim
from torch.distributed import rpc

import mpirpc
from mpirpc.cli.bench.workloads import Api

API = Api(
    rpc,
    torch.distributed.autograd,
    torch.distributed.nn.RemoteModule,
    torch.distributed.optim.DistributedOptimizer,
)
RANK = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
SIZE = int(os.environ.get("PMI_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])


class init_rpc:
    def __init__(self, device_maps: dict[str, Any] | None = None) -> None:
        for name in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "29517")
        # Hosts that are namespaces of one machine could still reach each other's memory.
        tcp = {"_transports": ["uv"], "_channels": ["basic", "mpt_uv"]}
        options = rpc.TensorPipeRpcBackendOptions(**(tcp if "TCP_ONLY" in os.environ else {}))
        for callee, device_map in (device_maps or {}).items():
            options.set_device_map(callee, device_map)
        rpc.init_rpc(f"worker{RANK}", rank=RANK, world_size=SIZE, rpc_backend_options=options)

    def __enter__(self) -> Any:
        return rpc.get_worker_info()

    def __exit__(self, *_: object) -> None:
        rpc.shutdown()


def init_with_our_options(rpc_backend_options: Any = None) -> init_rpc:
    return init_rpc(rpc_backend_options and rpc_backend_options.device_maps)


def main() -> None:
    stand_in: Any = types.ModuleType("mpirpc")
    vars(stand_in).update(vars(rpc), __name__="mpirpc", __path__=mpirpc.__path__)
    stand_in.init_rpc, stand_in.Options = init_with_our_options, mpirpc.Options
    stand_in.workers = lambda: [rpc.get_worker_info(f"worker{rank}") for rank in range(SIZE)]
    sys.modules["mpirpc"] = stand_in
    for name in ("autograd", "nn", "optim"):
        sys.modules[f"mpirpc.{name}"] = vars(stand_in)[name] = getattr(torch.distributed, name)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
