"""Two PyG workers each hold half of a graph's features, and run a layer on all of them.

mpirpc run -n 2 tests/jobs/compat/programs/with_pyg.py
"""

import os

import torch
from torch_geometric.distributed import DistContext, LocalFeatureStore, rpc
from torch_geometric.nn import SAGEConv

NODES = 40


def main(rank):
    torch.manual_seed(0)
    features, edges = torch.randn(NODES, 8), torch.randint(NODES, (2, 200))
    homes, model = torch.arange(NODES) % 2, SAGEConv(8, 3)
    mine = (homes == rank).nonzero()[:, 0]
    store = LocalFeatureStore.from_data(mine, features[mine])
    store.num_partitions, store.partition_idx = 2, rank
    store.node_feat_pb, store.meta = homes, {"is_hetero": False}

    context = DistContext(rank, rank, 2, 2, "trainers")
    rpc.init_rpc(context, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    assert rpc.rpc_is_initialized()
    store.set_rpc_router(rpc.RPCRouter(rpc.rpc_partition_to_workers(context, 2, rank)))
    rpc.global_barrier()
    fetched = store.lookup_features(torch.arange(NODES)).wait()
    assert torch.equal(model(fetched, edges), model(features, edges))
    rpc.shutdown_rpc()
    assert not rpc.rpc_is_initialized()
    if rank == 0:
        print(f"looked up {len(fetched)} nodes")


if __name__ == "__main__":
    main(int(os.environ["RANK"]))
