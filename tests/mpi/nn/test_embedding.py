"""Remote tables. torch's modules in one process give the answers."""

import pickle

import pytest
import torch
from torch import nn, optim

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc import sharding
from mpirpc.nn import RemoteEmbedding, RemoteEmbeddingBag, RemoteModule, _embedding
from mpirpc.optim import DistributedOptimizer, GradScaler, clip_grad_norm_
from tests.support import peers
from tests.support.models import assert_same_state, driver, linear
from tests.support.tables import BATCHES, ROWS, WIDTH, servers, tables, train

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

COMMON = [
    {},
    {"sparse": True},
    {"padding_idx": 5},
    {"padding_idx": -1, "sparse": True},
    {"max_norm": 1.5, "norm_type": 1.0},
    {"scale_grad_by_freq": True, "padding_idx": 0},
]


def assert_train_alike(local, remote, kind, call, **settings):
    optimizers = (
        kind(local.parameters(), **settings),
        DistributedOptimizer(kind, remote.remote_parameters(), **settings),
    )
    for ids in BATCHES:
        expected, actual = (
            train(table, optimizer, lambda table, ids=ids: call(table, ids))
            for table, optimizer in zip((local, remote), optimizers, strict=True)
        )
        torch.testing.assert_close(actual, expected)
        assert_same_state(remote, local)
    return optimizers


def plain(table, ids):
    return table(ids)


def with_offsets(table, ids):
    flat = ids.flatten().int()
    offsets = torch.tensor([0, 0, min(1, len(flat)), len(flat)], dtype=torch.int32)
    weights = flat.double().cos() if table.mode == "sum" else None
    return table(flat, offsets, weights)


@driver
def test_an_embedding_trains_as_torchs_does():
    for settings in COMMON:
        assert_train_alike(*tables(nn.Embedding, **settings), optim.SGD, plain, lr=0.1)


@driver
def test_float32_gradients_of_repeated_ids_are_torchs_whatever_their_strides():
    def pooled(table, ids):  # the gradient of a sum is expanded
        return table(ids.int()).mul_(2).sum(1)

    def transposed(table, ids):
        return table(ids.T).transpose(0, 2).contiguous()

    for settings in COMMON:
        for call in (plain, pooled, transposed):
            both = [table.float() for table in tables(nn.Embedding, **settings)]
            assert_train_alike(*both, optim.SGD, call, lr=0.1)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@driver
def test_a_table_trains_inside_compiled_code(kind):
    both = [table.float() for table in tables(kind)]
    compiled = torch.compile(lambda table, ids: table(ids).cos(), backend="eager")
    assert_train_alike(*both, optim.SGD, compiled, lr=0.1)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@driver
def test_a_bag_trains_as_torchs_does(mode):
    for settings in [*COMMON, {"include_last_offset": True}]:
        if mode != "max" or not settings.keys() & {"sparse", "scale_grad_by_freq"}:
            for call in (plain, with_offsets):
                both = tables(nn.EmbeddingBag, mode=mode, **settings)
                assert_train_alike(*both, optim.SGD, call, lr=0.1)


@pytest.mark.parametrize(
    ("kind", "sparse", "settings"),
    [
        (optim.AdamW, False, {"weight_decay": 0.3}),
        (optim.SGD, True, {"momentum": 0.9}),
        (optim.SparseAdam, True, {}),
        (optim.Adagrad, True, {"lr_decay": 0.5}),
    ],
)
@driver
def test_optimizers_count_steps_and_keep_state_as_for_one_table(kind, sparse, settings):
    local, remote = tables(nn.Embedding, sparse=sparse)
    expected, actual = assert_train_alike(local, remote, kind, plain, lr=0.1, **settings)

    def dense(optimizer):
        (entry,) = optimizer.state_dict()["state"].values()
        return {k: v.to_dense() if torch.is_tensor(v) else v for k, v in entry.items()}

    torch.testing.assert_close(dense(actual), dense(expected))
    assert actual.state_dict()["param_groups"] == expected.state_dict()["param_groups"]
    _, moved = tables(nn.Embedding, [1, 1, 0, 1], sparse=sparse)
    resumed = DistributedOptimizer(kind, moved.remote_parameters(), lr=7)
    moved.load_state_dict(remote.state_dict())
    resumed.load_state_dict(actual.state_dict())
    for table, optimizer in [(local, expected), (moved, resumed)]:
        train(table, optimizer, lambda table: table(BATCHES[0]))
    assert_same_state(moved, local)


@driver
def test_rows_are_cut_as_a_chunk_sharding_spec_cuts_them():
    for rows, count in [(11, 3), (5, 4), (2, 4), (8, 1)]:
        owners = [peers.peer(n) for n in range(count)]
        weight = torch.randn(rows, 2)
        table = RemoteEmbedding.from_pretrained(owners, weight)
        spec = sharding.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in owners])
        shards = spec.build_metadata([rows, 2], sharding.TensorProperties()).shards_metadata
        expected = [
            (shard.placement.rank(), weight.narrow(0, shard.shard_offsets[0], size).tolist())
            for shard in shards
            if (size := shard.shard_sizes[0])
        ]
        rrefs = table.remote_parameters()
        assert [(rref.owner().id, rref.to_here().tolist()) for rref in rrefs] == expected


@driver
def test_a_new_table_is_drawn_by_its_owners_whatever_the_cut():
    def drawn(workers, seed):
        torch.manual_seed(seed)
        before = mpirpc.stats()
        table = RemoteEmbedding(workers, 40_000, 16, padding_idx=30_000)
        assert all(mpirpc.stats()[k] - before[k] < 20_000 for k in ("bytes_sent", "bytes_received"))
        return table.state_dict()["weight"]

    weight = drawn([1], 0)
    assert torch.equal(weight, drawn([1, 1, 1], 0)) and not torch.equal(weight, drawn([1], 1))
    assert abs(weight.mean()) < 0.01 and abs(weight.std() - 1) < 0.01
    assert len(weight.unique(dim=0)) == len(weight) and not weight[30_000].any()


@driver
def test_each_distinct_id_is_sent_once_and_to_all_owners_together(monkeypatch):
    _, table = tables(nn.Embedding, [1, 0])
    batches, call_each = [], _embedding.call_each

    def recording(function, calls):
        batches.append([(owner, arguments[1].tolist()) for owner, arguments in calls])
        return call_each(function, calls)

    monkeypatch.setattr(_embedding, "call_each", recording)
    with torch.no_grad():  # in training, an owner with no row to give is called too
        table(torch.tensor([[9, 2, 9], [2, 2, 0]]))
        table(torch.tensor([7, 7]))
    assert batches == [[(1, [0, 2]), (0, [3])], [(0, [1])]]
    monkeypatch.undo()


@driver
def test_bad_ids_are_refused_before_anything_is_sent():
    for kind in (nn.Embedding, nn.EmbeddingBag):
        local, table = tables(kind)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_embedding, "call_each", None)
            for bad in (ROWS, -1, 2**40):
                with pytest.raises(IndexError, match=f"has {ROWS} rows, .* row {bad}"):
                    table(torch.tensor([[0, bad]]))
            with pytest.raises(RuntimeError, match="not torch.float32"):
                table(torch.ones(1, 1))
            with pytest.raises(TypeError, match="not list"):
                table([1])
        torch.testing.assert_close(table(BATCHES[0]), local(BATCHES[0]))


@driver
def test_bad_arguments_name_the_cause():
    for workers, error, message in [
        ("worker1", TypeError, "list of workers"),
        ([], ValueError, "empty"),
        (["nobody"], RuntimeError, "workers are worker0"),
    ]:
        with pytest.raises(error, match=message):
            RemoteEmbedding(workers, 4, 2)
    with pytest.raises(AssertionError, match="Padding_idx must be within"):
        RemoteEmbedding([1], 4, 2, padding_idx=4)
    with pytest.raises(ValueError, match="sum, mean or max"):
        RemoteEmbeddingBag([1], 4, 2, mode="min")
    table = RemoteEmbedding([1, "worker0/cpu"], 4, 2)
    assert repr(table) == "RemoteEmbedding(4, 2, on worker1, worker0)"
    with pytest.raises(AttributeError, match=r"remote_parameters\(\)"):
        table.weight.sum()
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        table.load_state_dict({"weight": torch.ones(5, 2)})
    with pytest.raises(RuntimeError, match='(?s)Missing.*"weight".*Unexpected.*"bias"'):
        table.load_state_dict({"bias": torch.ones(4, 2)})
    with pytest.raises(ValueError, match="Adafactor updates each row from the whole"):
        DistributedOptimizer(optim.Adafactor, table.remote_parameters())
    with pytest.raises(RuntimeError, match="Cannot pickle RemoteEmbedding"):
        pickle.dumps(table)


@driver
def test_shapes_dtypes_and_modes_are_torchs():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        weight = torch.randn(ROWS, WIDTH).to(dtype)
        for freeze in (True, False):
            local = nn.Embedding.from_pretrained(weight, freeze)
            table = RemoteEmbedding.from_pretrained(servers(), weight, freeze)
            for ids in (torch.tensor(3), BATCHES[0].T, BATCHES[0][None].int(), BATCHES[0][:0]):
                for mode in (torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu")):
                    with mode:
                        actual, expected = table(ids), local(ids)
                    assert actual.requires_grad == expected.requires_grad
                    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Tower(nn.Module):
    def __init__(self, bag):
        super().__init__()
        self.bag, self.head = bag, linear(0)

    def forward(self, ids):
        return self.head(self.bag(ids) * self.bag(ids.flip(0)))


@driver
def test_a_table_trains_inside_a_remote_module_with_scaling_and_one_norm():
    local_bag, bag = tables(nn.EmbeddingBag, sparse=True)
    local, tower = Tower(local_bag), RemoteModule("worker1/cpu", Tower, (bag,))
    local_bag.sparse = False  # torch cannot clip a sparse gradient
    local_optimizer, scaler = optim.SGD(local.parameters(), lr=0.1), GradScaler()
    optimizers = [
        DistributedOptimizer(optim.SGD, part.remote_parameters(), lr=0.1, concurrent=True)
        for part in (bag, tower)
    ]
    for ids in BATCHES[:2]:
        local_optimizer.zero_grad()
        local(ids).square().sum().backward()
        expected = nn.utils.clip_grad_norm_(local.parameters(), 0.5)
        local_optimizer.step()
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [scaler.scale(tower(ids).square().sum())])
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            torch.testing.assert_close(clip_grad_norm_(context, optimizers, 0.5), expected)
            for optimizer in optimizers:
                scaler.step(optimizer, context)
        scaler.update()
    assert_same_state(tower, local)


def count_lookups(table, optimizer, steps):
    for _ in range(steps):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [-table(BATCHES[0]).sum()])
            optimizer.step(context)


@driver
def test_trainers_on_every_rank_share_a_table_and_lose_no_step():
    local, table = tables(nn.Embedding, sparse=True)
    optimizer = DistributedOptimizer(optim.SGD, table.remote_parameters(), lr=1)
    mpirpc.rpc_all(count_lookups, (table, optimizer, 10))
    counts = BATCHES[0].flatten().bincount(minlength=ROWS)[:, None] * 10 * peers.size()
    torch.testing.assert_close(table.state_dict()["weight"], local.weight + counts)
