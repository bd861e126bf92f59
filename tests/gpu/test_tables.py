"""Remote tables with rows or ids on a GPU. torch's modules on the CPU give the answers."""

import pytest
import torch
from torch import nn

from mpirpc.optim import DistributedOptimizer
from tests.support import gpus
from tests.support.gpus import GPU
from tests.support.tables import BATCHES, tables, train

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.rpc_options(device_maps=gpus.MAPS),
    pytest.mark.usefixtures("rpc"),
]


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(("rows_on", "ids_on"), [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)], ids=str)
def test_a_table_trains_as_torchs_does(kind, rows_on, ids_on):
    both = tables(kind, [f"worker1/{rows_on}", f"worker0/{rows_on}"], padding_idx=3)
    local, remote = (table.float() for table in both)
    own = torch.optim.SGD(local.parameters(), lr=0.1)
    optimizer = DistributedOptimizer(torch.optim.SGD, remote.remote_parameters(), lr=0.1)
    for ids in BATCHES:
        expected = train(local, own, lambda table, ids=ids: table(ids))
        actual = train(remote, optimizer, lambda table, ids=ids: table(ids.to(ids_on)))
        assert actual.device.type == torch.device(ids_on).type
        torch.testing.assert_close(actual.cpu(), expected)
    torch.testing.assert_close(remote.state_dict()["weight"].cpu(), local.weight.detach())
