"""One driver saves and loads remote objects. The same model in one process gives the answers."""

import errno
import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc import checkpoint
from mpirpc.checkpoint import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    PerRank,
    StateMismatchError,
    _driver,
)
from mpirpc.checkpoint._format import safetensors
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support.cuts import counting
from tests.support.models import driver
from tests.support.ranks import assert_same, async_save, data_files, flip, load, save

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def layer(seed, width=4):
    module = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)).double()
    for number, parameter in enumerate(module.parameters()):
        parameter.detach().copy_((counting(*parameter.shape) * (seed + 1) + number).sin())
    return module


def build(places, seed=0):
    """Each layer is on the rank that `places` gives, or local for None."""
    layers = [
        layer(seed + n) if rank is None else RemoteModule(f"rank:{rank}/cpu", layer, (seed + n,))
        for n, rank in enumerate(places)
    ]
    model = nn.Sequential(layers[0], nn.Sequential(*layers[1:]))
    remote = any(rank is not None for rank in places)

    def parameters(module):
        if isinstance(module, RemoteModule):
            return module.remote_parameters()
        return [mpirpc.RRef(p) if remote else p for p in module.parameters()]

    groups = [
        {"params": parameters(layers[0]), "lr": 0.01 + seed},
        {"params": [p for module in layers[1:] for p in parameters(module)]},
    ]
    make = (
        (lambda *a, **k: DistributedOptimizer(torch.optim.Adam, *a, **k))
        if remote
        else torch.optim.Adam
    )
    return {"model": model, "optim": make(groups, lr=0.05, eps=1e-3)}


def train(state, steps):
    def loss():
        return (state["model"](counting(5, 4).double().cos()) - 1).square().mean()

    losses = []
    for _ in range(steps):
        if isinstance(state["optim"], DistributedOptimizer):
            with dist_autograd.context() as context:
                losses.append(loss())
                dist_autograd.backward(context, losses[-1:])
                state["optim"].step(context)
        else:
            state["optim"].zero_grad()
            losses.append(loss())
            losses[-1].backward()
            state["optim"].step()
    return [value.item() for value in losses]


def test_training_resumes_with_the_modules_anywhere(world, path):
    if world.rank:
        return
    last = world.size - 1
    placements = [[1, None, last], [0, 1, 1], [None] * 3, [last, 0, None]]
    expected, losses = train(build([None] * 3), 2 * len(placements)), []
    for turn, places in enumerate(placements):
        state = build(places, seed=turn)
        if turn:
            load(state, path)
        losses += train(state, 2)
        async_save(state, path).result() if turn % 2 else save(state, path)
    assert losses == pytest.approx(expected, rel=1e-9)


def test_the_checkpoint_is_that_of_one_process_and_each_owner_writes_its_part(
    world, path, monkeypatch
):
    if world.rank:
        return
    local, remote = build([None] * 3), build([None, 1, world.size - 1])
    train(local, 1)
    train(remote, 1)
    crossed, everyone = [], _driver._DriverParticipants._everyone
    monkeypatch.setattr(
        _driver._DriverParticipants,
        "_everyone",
        lambda *args: crossed.append((args[1:], everyone(*args))) or crossed[-1][1],
    )
    save({**remote, "rng": PerRank(counting(1))}, path)
    load({**remote, "rng": PerRank(None)}, path)
    assert crossed and "tensor(" not in repr(crossed)

    saved, optim = checkpoint.read(path), local["optim"].state_dict()
    torch.testing.assert_close(saved["model"], dict(local["model"].state_dict()))
    torch.testing.assert_close(saved["optim"]["state"], optim["state"])
    assert_same(saved["optim"]["param_groups"], optim["param_groups"])
    drivers, *owners = (set(load_file(file)) for file in data_files(path))
    assert "model.0.0.weight" in drivers and not any(key.startswith("model.1") for key in drivers)
    assert {"model.1.0.0.weight", "optim.state.4.exp_avg"} <= owners[0]


def test_remote_modules_may_be_the_whole_state_or_in_a_list(world, path):
    if world.rank:
        return
    save(RemoteModule("rank:1/cpu", layer, (1,)), path)
    assert_same(checkpoint.read(path), layer(1).state_dict())
    save({"stages": [RemoteModule("rank:1/cpu", layer, (seed,)) for seed in (1, 2)]}, path)
    stages = [RemoteModule("rank:1/cpu", layer, (0, width)) for width in (4, 3)]
    with pytest.raises(StateMismatchError, match=r"\(rank 1\): 'stages.1.0.weight' has the shape"):
        load({"stages": stages}, path)
    assert_same(stages[0].state_dict(), layer(0).state_dict())
    load({"stages": stages}, path, strict=False)
    assert_same(stages[0].state_dict(), layer(1).state_dict())


def test_an_owners_failure_names_it_and_keeps_the_old_checkpoint(world, path, monkeypatch):
    def fill_the_disk(descriptor, data, offset):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    manager = CheckpointManager(path, collective=False)
    if world.rank == 0:
        state = build([None, 1])
        for step in (1, 2):
            manager.save(step, state)
    world.Barrier()
    if world.rank == 1:
        monkeypatch.setattr(safetensors, "write_at", fill_the_disk)
    world.Barrier()
    if world.rank == 0:
        with pytest.raises(CheckpointError, match=r"^\w+ \(rank 1\): cannot write .*No space"):
            manager.save(2, state)
        assert manager.restore(state) == 2
        flip(data_files(path / "step-00000002")[1])
        with pytest.warns(CheckpointWarning, match=r"skipped step 2, .*\(rank 1\)"):
            assert manager.restore(state) == 1
    world.Barrier()


def test_a_driver_is_told_of_a_worker_that_a_signal_would_kill(world, path):
    if world.rank == 0:
        manager = CheckpointManager(path, signals=True, collective=False)
        with manager, pytest.raises(CheckpointError, match=r"\(rank 1\).* not .*watch_signals"):
            manager.preempted()
        assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


@driver
def test_remote_modules_with_loading_code_decide_on_their_owner(path):
    saved = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
    checkpoint.save(saved, path, collective=False)
    model = nn.Sequential(*(RemoteModule("worker1/cpu", nn.LazyLinear, (2,)) for _ in range(2)))
    checkpoint.load(model, path, collective=False)
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
