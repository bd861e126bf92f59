"""A driver's checkpoints of remote tables. torch's module in one process gives the answers."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import mpirpc
from mpirpc import checkpoint
from mpirpc.nn import RemoteEmbedding, RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support.models import assert_same_state, driver, linear
from tests.support.ranks import assert_same, async_save, data_files, load, save
from tests.support.tables import BATCHES, ROWS, WIDTH, servers, tables, train

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def build(workers, kind, seed=0):
    """A table on these workers, or local for None, and with Adam a local layer after it."""
    local, remote = tables(nn.EmbeddingBag, workers, seed, sparse=kind is not optim.Adam)
    model = nn.Sequential(remote if workers else local, linear(seed))
    head = list(model[1].parameters()) if kind is optim.Adam else []
    if workers:
        rrefs = [*remote.remote_parameters(), *map(mpirpc.RRef, head)]
        return {"model": model, "optim": DistributedOptimizer(kind, rrefs, lr=0.1 + seed)}
    return {"model": model, "optim": kind([local.weight, *head], lr=0.1 + seed)}


def steps(state):
    for ids in BATCHES[:2]:
        train(state["model"], state["optim"], lambda model, ids=ids: model(ids))


@pytest.mark.parametrize("kind", [optim.Adam, optim.SparseAdam, optim.Adagrad])
@pytest.mark.filterwarnings("error::mpirpc.checkpoint.CheckpointWarning")
@driver
def test_training_resumes_on_any_servers_and_in_torchs_module(kind, path):
    expected = build(None, kind)
    for turn, workers in enumerate([servers(), [1], None, [0, 1, 1, 0, 1], [1, 0]]):
        state = build(workers, kind, seed=turn)
        if turn % 2:
            steps(state)  # so that there is state to load into
        if turn:
            load(state, path)
        steps(state)
        steps(expected)
        assert_same_state(state["model"], expected["model"])
        async_save(state, path).result() if turn % 2 else save(state, path)
        saved, optimizer = checkpoint.read(path), expected["optim"].state_dict()
        torch.testing.assert_close(saved["model"], dict(expected["model"].state_dict()))
        torch.testing.assert_close(saved["optim"]["state"], optimizer["state"])
        assert_same(saved["optim"]["param_groups"], optimizer["param_groups"])


@pytest.mark.filterwarnings("error::mpirpc.checkpoint.CheckpointWarning")
@driver
def test_sparse_momentum_resumes_on_any_servers(path):
    kind = functools.partial(optim.SGD, momentum=0.9)
    expected = build(None, kind)
    for turn, workers in enumerate([servers(), None, [0, 1, 1], [1]]):
        state = build(workers, kind, seed=turn)
        if turn:
            load(state, path)
        steps(state)
        steps(expected)
        torch.testing.assert_close(
            state["model"][0].state_dict(), expected["model"][0].state_dict()
        )
        save(state, path)


@driver
def test_each_server_writes_and_reads_its_own_rows(path):
    table, other = (RemoteEmbedding(workers, 30_000, 8) for workers in ([1, 1], [1, 1, 1]))
    before = mpirpc.stats()
    save(table, path)
    load(other, path)
    assert all(mpirpc.stats()[k] - before[k] < 50_000 for k in ("bytes_sent", "bytes_received"))
    assert_same_state(other, table)
    save(RemoteEmbedding([1, 0], ROWS, WIDTH), path)
    shapes = [[list(t.shape) for t in load_file(file).values()] for file in data_files(path)]
    assert shapes == [[[6, WIDTH]], [[5, WIDTH]]]


@driver
def test_a_table_may_be_shared_or_inside_a_remote_module(path):
    def spread(table):
        return nn.Sequential(table, RemoteModule("worker1/cpu", nn.Sequential, (linear(0), table)))

    local, table = tables(nn.Embedding)
    save(spread(table), path)
    expected = nn.Sequential(local, nn.Sequential(linear(0), local))
    torch.testing.assert_close(checkpoint.read(path), dict(expected.state_dict()))
    loaded = spread(tables(nn.Embedding, [1, 0], seed=1)[1])
    load(loaded, path)
    assert_same_state(loaded, expected)


@driver
def test_a_table_of_another_shape_is_refused_and_left_as_it_was(path):
    save(build(servers(), optim.Adam)["model"][0], path)
    table = RemoteEmbedding(servers(), ROWS + 1, WIDTH)
    before = table.state_dict()
    with pytest.raises(checkpoint.StateMismatchError, match=r"shape \[12, 4\], but \[11, 4\]"):
        load(table, path)
    assert_same(table.state_dict(), before)
