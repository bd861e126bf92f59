"""A TorchRL trainer fills a replay buffer on another worker from an RPC collector, and samples it.

mpirpc run -n 2 tests/jobs/compat/programs/with_torchrl.py
"""

import os

import torch
from torch.distributed import rpc
from torchrl.collectors.distributed import RPCCollector
from torchrl.collectors.distributed.rpc import _rpc_init_collection_node
from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer
from torchrl.envs import PendulumEnv


def make_buffer():
    return RemoteTensorDictReplayBuffer(storage=LazyTensorStorage(1000), batch_size=16)


def train():
    collector = RPCCollector(
        [PendulumEnv],
        frames_per_batch=20,
        total_frames=60,
        launcher="submitit_delayed",  # the node has been started by other means
        tcp_port=int(os.environ["MASTER_PORT"]),
    )
    buffer = rpc.remote("COLLECTOR_NODE_1", make_buffer)
    kind, collected = RemoteTensorDictReplayBuffer, []
    for batch in collector:
        collected.append(batch.reshape(-1))
        rpc.rpc_sync(buffer.owner(), kind.extend, (buffer, collected[-1]))
    sample = rpc.rpc_sync(buffer.owner(), kind.sample, (buffer, 16))
    everything = torch.cat(collected)
    assert torch.equal(sample["action"], everything["action"][sample["index"]])
    print(f"sampled {len(sample)} of {len(everything)} frames")
    collector.shutdown()


if __name__ == "__main__":
    if os.environ["RANK"] == "0":
        train()
    else:
        address = (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
        _rpc_init_collection_node(1, *address, 2, None, {})
