"""With torch's own sharded tensors, and with torch.distributed.checkpoint as the other party."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed import tensor as dt
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mpirpc import checkpoint
from mpirpc.checkpoint import (
    CheckpointError,
    MetadataIndex,
    PerRank,
    StateMismatchError,
    find_state_dict_object,
)
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import assert_holds, counting, cpus, cut
from tests.support.ranks import assert_same, data_files

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.usefixtures("process_group"),
    pytest.mark.filterwarnings("error::mpirpc.checkpoint.CheckpointWarning"),
]


def whole_mesh(world, names):
    shape = (
        (world.size,)
        if len(names) == 1
        else (world.size // 2, 2)
        if world.size % 2 == 0
        else (world.size, 1)
    )
    return dt.init_device_mesh("cpu", shape, mesh_dim_names=names)


def build(world, kind, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(6, 12),
        nn.Tanh(),
        nn.Linear(12, 6),
        nn.Linear(6, 1),
        nn.Linear(1, 1),
        nn.Linear(1, 1),
    ).double()
    model[5].weight = model[4].weight
    if kind in ("fsdp", "hsdp"):
        fully_shard(model, mesh=whole_mesh(world, ("dp",) if kind == "fsdp" else ("copy", "dp")))
    elif kind != "plain":
        mesh = whole_mesh(world, ("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if kind == "fsdp+tp":
            fully_shard(model, mesh=mesh["dp"])
    return {"model": model, "optim": torch.optim.Adam(model.parameters(), 0.05, foreach=False)}


def train(state, steps):
    losses = []
    for _ in range(steps):
        state["optim"].zero_grad()
        loss = (state["model"](counting(4, 6).double().sin()) - 3).square().mean()
        loss.backward()
        state["optim"].step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("before", "after"),
    [("plain", "fsdp"), ("fsdp", "fsdp+tp"), ("fsdp+tp", "hsdp"), ("hsdp", "tp"), ("tp", "plain")],
)
def test_training_resumes_under_another_parallelism(world, path, before, after):
    expected = train(build(world, "plain", 0), 5)
    state = build(world, before, 0)
    losses = train(state, 2)
    checkpoint.async_save(state, path).result()
    resumed = build(world, after, 1)
    checkpoint.load(resumed, path)
    assert losses + train(resumed, 3) == pytest.approx(expected, rel=1e-9)
    stored = {name for file in data_files(path) for name in load_file(file)}
    assert "model.4.weight" in stored and "model.5.weight" not in stored


def test_the_replicas_of_dtensors_share_the_writing(world, path):
    mesh = whole_mesh(world, ("dp",))
    wholes = [counting(4, 4) + number for number in range(2 * world.size)]
    checkpoint.save([dt.distribute_tensor(whole, mesh, [dt.Replicate()]) for whole in wholes], path)
    assert [len(load_file(file)) for file in data_files(path)] == [2] * world.size
    assert_same(checkpoint.read(path), wholes)
    with pytest.raises(CheckpointError, match="'sum': a DTensor placed as .* redistribute"):
        checkpoint.save({"sum": dt.DTensor.from_local(torch.ones(1), mesh, [dt.Partial()])}, path)


def torchs(world, dim, whole):
    spec = sharding_spec.ChunkShardingSpec(dim, cpus([*range(world.size), 0]))
    tensor = sharded_tensor.zeros(spec, *whole.shape)
    for mine, theirs in zip(
        cut(whole, ChunkShardingSpec(dim, cpus([*range(world.size), 0]))).local_shards(),
        tensor.local_shards(),
        strict=True,
    ):
        theirs.tensor.copy_(mine.tensor)
    return tensor


def test_torchs_sharded_tensor_saves_loads_and_is_indexed(world, path):
    whole = counting(20, 20)
    checkpoint.save({"w": torchs(world, 0, whole)}, path)
    assert_same(checkpoint.read(path), {"w": whole})
    state = {"w": torchs(world, 1, whole * 0)}
    checkpoint.load(state, path)
    assert_holds(state["w"], whole)
    for shard in state["w"].local_shards():
        index = MetadataIndex("w", shard.metadata.shard_offsets, index=0)
        assert find_state_dict_object(state, index) is shard.tensor
    with pytest.raises(ValueError, match="Could not find shard"):
        find_state_dict_object(state, MetadataIndex("w", [1, 1]))


def test_torch_reads_and_reshards_ours(world, path):
    whole = counting(9, 7)
    several = ChunkShardingSpec(0, cpus([*range(world.size), 0, 1]))
    state = {"model": {"w": cut(whole, several), "b": counting(3, dtype=torch.bfloat16)}, "step": 1}
    checkpoint.save(
        {
            **state,
            "rng": PerRank(torch.get_rng_state()),
            "odd": counting(2, dtype=torch.complex128),
        },
        path,
    )
    columns = dt.distribute_tensor(whole * 0, whole_mesh(world, ("dp",)), [dt.Shard(1)])
    theirs = {"model": {"w": columns, "b": torch.zeros(3, dtype=torch.bfloat16)}}
    (generation,) = path.glob("generation-*")
    dcp.load(theirs, storage_reader=dcp.HuggingFaceStorageReader(str(generation)))
    assert_same(columns.full_tensor(), whole)
    assert_same(theirs["model"]["b"], state["model"]["b"])


def test_training_resumes_from_what_torch_saved(world, path):
    state = build(world, "fsdp", 0)
    train(state, 2)
    model, optim = get_state_dict(state["model"], state["optim"])
    dcp.save({"model": model, "optim": optim, "step": 2}, checkpoint_id=path)
    expected = train(state, 3)
    resumed = {**build(world, "hsdp", 1), "step": 0}
    checkpoint.load(resumed, path)
    assert resumed["step"] == 2
    assert train(resumed, 3) == pytest.approx(expected, rel=1e-9)


def zero(world, seed, group=None):
    model = build(world, "plain", seed)["model"]
    parameters = list(model.parameters())
    groups = [{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.02}]
    if group == "none":
        return {"model": model, "optim": torch.optim.Adam(groups, 0.05 + seed)}
    optimizer = ZeroRedundancyOptimizer(groups, torch.optim.Adam, group, lr=0.05 + seed)
    return {"model": model, "optim": optimizer}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_zero_optimizer_resumes_on_any_number_of_ranks(world, path):
    alone = [dist.new_group([rank]) for rank in range(world.size)][world.rank]
    expected, losses = train(zero(world, 0, "none"), 10), []
    for seed, group in enumerate([None, alone, None, "none", None]):
        state = zero(world, seed, group)
        if seed:
            checkpoint.load(state, path)
        losses += train(state, 2)
        checkpoint.async_save(state, path).result()
    assert losses == pytest.approx(expected, rel=1e-9)

    with pytest.raises(CheckpointError, match=f"'optim' is shared by {world.size} .* only 1"):
        checkpoint.save({} if world.rank else state, path)
    with pytest.raises(CheckpointError, match="not been consolidated"):
        checkpoint.save(state, path, collective=False)


def test_sharded_parameters_are_matched_although_fsdp_has_load_hooks(world, path):
    whole = build(world, "plain", 0)["model"].state_dict()
    checkpoint.save({**whole, "0.extra": counting(1), "2.bias": counting(5)}, path)
    model = build(world, "fsdp", 1)["model"]
    with pytest.raises(StateMismatchError, match="'2.bias' has the shape"):
        checkpoint.load(model, path)
    report = checkpoint.load(model, path, strict=False)
    assert (report.unexpected_keys, list(report.mismatched_keys)) == (["0.extra"], ["2.bias"])
    assert_same(model[0].weight.full_tensor().detach(), whole["0.weight"])
