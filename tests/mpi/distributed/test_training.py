"""torch's parallel wrappers, each against the same model in one process."""

import contextlib
import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from mpirpc._mpi import library
from tests.support.data import on_devices

pytestmark = pytest.mark.mpi


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5))


def batches(size, steps=3):
    return torch.randn(steps, size, 4, 7, generator=torch.Generator().manual_seed(1))


def train(model, data, every=1):
    """Plain SGD, with an update after each `every` batches."""
    for step, batch in enumerate(data, 1):
        local = step % every and isinstance(model, DistributedDataParallel)
        with model.no_sync() if local else contextlib.nullcontext():
            model(batch).float().square().mean().backward()
        if step % every == 0:
            with torch.no_grad():
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        parameter -= 0.3 * parameter.grad
            model.zero_grad()
    return [whole(each.detach()).cpu() for each in model.parameters()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@on_devices
@pytest.mark.parametrize(
    ("options", "every"),
    [
        ({}, 1),
        ({"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True}, 1),
        ({"static_graph": True}, 1),
        ({}, 2),
    ],
)
def test_ddp(rank, size, options, every, device):
    model = network().to(device)
    nn.init.constant_(model[0].bias, rank)  # DDP takes rank 0's
    reference, data = network(), batches(size, 4)
    nn.init.zeros_(reference[0].bias)
    ours = train(DistributedDataParallel(model, **options), data[:, rank].to(device), every)
    assert_close(ours, train(reference, data, every))


class Branches(nn.Module):
    """Each batch picks one branch, and no batch picks the last."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(network() for _ in range(3))

    def forward(self, batch):
        if batch.dim() == 3:
            return torch.stack([self(each) for each in batch])
        return self.branches[int(batch[0, 0] > 0)](batch)


def test_ddp_with_unused_parameters(rank, size):
    model, data = DistributedDataParallel(Branches(), find_unused_parameters=True), batches(size)
    assert_close(train(model, data[:, rank]), train(Branches(), data))


def test_ddp_with_sparse_gradients(rank, size):
    torch.manual_seed(0)
    model, data = nn.Embedding(20, 3, sparse=True), torch.randint(20, (3, size, 4))
    expected = train(copy.deepcopy(model), data)
    assert_close(train(DistributedDataParallel(model), data[:, rank]), expected)


def test_ddp_with_uneven_inputs(rank, size, gloo):
    def trained(group):
        model = DistributedDataParallel(network(), process_group=group)
        with model.join():
            train(model, batches(size)[: 1 + rank % 2, rank])
        return list(model.parameters())

    assert_close(trained(None), trained(gloo))


@pytest.mark.parametrize("hook", [default_hooks.allreduce_hook, default_hooks.fp16_compress_hook])
def test_ddp_hooks(rank, size, hook):
    model, data = DistributedDataParallel(network(), bucket_cap_mb=1e-5), batches(size)
    model.register_comm_hook(None, hook)
    assert_close(train(model, data[:, rank]), train(network(), data), atol=1e-3, rtol=1e-3)


def test_a_ddp_hook_that_runs_collectives_from_callbacks(rank, size, gloo):
    def trained(group):
        model = DistributedDataParallel(network(), process_group=group)
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(model, batches(size, 4)[:, rank])

    assert_close(trained(None), trained(gloo))


def test_a_compiled_ddp_model_with_buffers(rank, size, gloo):
    def trained(group, prepare):
        model = network().append(nn.BatchNorm1d(5))
        return train(
            prepare(DistributedDataParallel(model, process_group=group)), batches(size)[:, rank]
        )

    compiled = trained(None, lambda model: torch.compile(model, backend="eager"))
    assert_close(compiled, trained(gloo, lambda model: model))


def shard(model, mesh, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


@on_devices
def test_fsdp2(rank, size, device):
    mesh, data = init_device_mesh(device, (size,)), batches(size)
    expected = train(network(), data)
    assert_close(train(shard(network(), mesh), data[:, rank].to(device)), expected)
    mixed = shard(network(), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_close(train(mixed, data[:, rank].to(device)), expected, atol=0.01, rtol=0.01)


def test_fsdp2_replicated_over_a_mesh_of_two_dimensions(rank, size):
    shape = (2, size // 2) if size % 2 == 0 else (size, 1)
    mesh, data = init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard")), batches(size)
    assert_close(train(shard(network(), mesh), data[:, rank]), train(network(), data))


def test_dtensor_moves_between_placements(rank, size):
    mesh, tensor = init_device_mesh("cpu", (size,)), torch.arange(35.0).reshape(5, 7)
    rows = distribute_tensor(tensor + rank, mesh, [Shard(0)])  # scatters rank 0's
    columns = rows.redistribute(mesh, [Shard(1)])
    assert torch.equal(columns.to_local(), tensor.chunk(size, 1)[rank])
    assert torch.equal((columns @ columns.T).full_tensor(), tensor @ tensor.T)
    partial = DTensor.from_local(tensor * rank, mesh, [Partial("avg")])
    for placement in (Shard(0), Replicate()):
        assert_close(whole(partial.redistribute(mesh, [placement])), tensor * (size - 1) / 2)


@pytest.mark.filterwarnings("ignore:.*ShardedTensor")
def test_torchs_sharded_tensor_gathers_on_the_cpu(rank, size):
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{each}/cpu" for each in range(size)])
    output = torch.zeros(size, 2) if rank == 0 else None
    sharded_tensor.ones(spec, size, 2).gather(0, output)
    assert rank > 0 or output.eq(1).all()


def test_tensor_parallelism(size):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(), init_device_mesh("cpu", (size,)), plan)
    assert_close(train(model, batches(1)[:, 0]), train(network(), batches(1)))


@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_torchs_checkpoints(size, save, tmp_path):
    folder = library.start().COMM_WORLD.bcast(tmp_path)
    mesh, tensor = init_device_mesh("cpu", (size,)), torch.arange(35.0).reshape(5, 7)
    save({"x": distribute_tensor(tensor, mesh, [Shard(0)]), "step": 3}, checkpoint_id=folder)
    state = {"x": distribute_tensor(torch.zeros(5, 7), mesh, [Shard(1)]), "step": 0}
    dcp.load(state, checkpoint_id=folder)
    assert torch.equal(state["x"].full_tensor(), tensor) and state["step"] == 3
