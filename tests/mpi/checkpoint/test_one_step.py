"""A model on several owners is saved, read and loaded at one step, while trainers are stepping."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc import checkpoint
from mpirpc.nn import RemoteEmbedding, RemoteModule
from mpirpc.optim import DistributedOptimizer
from mpirpc.weights import Publisher, Subscriber
from tests.support import peers
from tests.support.levels import in_background, in_threads
from tests.support.models import driver
from tests.support.ranks import async_save, load, save

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


class Count(torch.optim.Optimizer):
    """Each step adds 1 to every weight and to its state."""

    def __init__(self, params):
        super().__init__(params, {"fails_on": None})

    @torch.no_grad()
    def step(self):
        if self.param_groups[0]["fails_on"] == peers.me():
            raise ZeroDivisionError
        for parameter in self.param_groups[0]["params"]:
            parameter += 1
            self.state[parameter].setdefault("total", torch.zeros_like(parameter)).add_(1)


class Shift(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.by = nn.Parameter(torch.zeros(2))
        self.inner = nn.Identity() if inner is None else RemoteModule(f"rank:{inner}", Shift)

    def forward(self, x):
        return self.inner(x + self.by)

    def inner_parameters(self):
        return self.inner.remote_parameters()


def spread():
    """A local layer, a remote one with another inside it, and a table on two owners."""
    last = peers.size() - 1
    table = RemoteEmbedding([1, 0], 2, 2, _weight=torch.zeros(2, 2))
    model = nn.Sequential(table, Shift(), RemoteModule(f"rank:{last}", Shift, (last - 1,)))
    rrefs = [*table.remote_parameters(), mpirpc.RRef(model[1].by), *model[2].remote_parameters()]
    rrefs += model[2].get_module_rref().rpc_sync().inner_parameters()
    return {"model": model, "optim": DistributedOptimizer(Count, rrefs, concurrent=True)}


def train(state, before_step=lambda: None):
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [state["model"](torch.arange(2)).sum()])
        before_step()
        state["optim"].step(context)


def counts_in(value):
    if isinstance(value, torch.Tensor):
        return set(value.flatten().tolist())
    parts = value.values() if isinstance(value, dict) else ()
    return set().union(*map(counts_in, parts))


def saved_by(how):
    def read(state, path):
        how(state, path)
        return checkpoint.read(path)

    return read


def published(state, path):
    publisher = Publisher(comm=[0])
    publisher.publish(1, state)
    into = {"model": {key: torch.empty_like(it) for key, it in state["model"].state_dict().items()}}
    Subscriber(0, comm=[0], strict=False).pull(into)
    publisher.close()
    return into


READERS = {
    "save": saved_by(save),
    "model alone": saved_by(lambda state, path: save(state["model"], path)),
    "async_save": saved_by(lambda state, path: async_save(state, path).result()),
    "collective": saved_by(lambda state, path: checkpoint.save(state, path, comm=[0])),
    "model.state_dict": lambda state, _: state["model"].state_dict(),
    "table.state_dict": lambda state, _: state["model"][0].state_dict(),
    "optimizer.state_dict": lambda state, _: state["optim"].state_dict(),
    "publish": published,
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@driver
def test_every_reader_gets_one_step_beside_busy_trainers(path, reader):
    state, seen = spread(), set()
    with in_threads(lambda: train(state), lambda: train(state)):
        while len(seen) < 12:
            counts = counts_in(reader(state, path))
            assert len(counts) <= 1
            seen |= counts


def arrive(pause):
    if peers.me() == 1:
        peers.signal(f"{pause} reached")
        peers.hold(pause)


class Late:
    """A setting that holds up the step's message on rank 1, while it is unpickled."""

    def __init__(self, pause):
        self.pause = pause

    def __reduce__(self):
        return arrive, (self.pause,)


def half_a_step(state, pause):
    """Start a step, and return its future once this rank has taken it and rank 1 has not."""
    group, local = state["optim"].param_groups[0], state["model"][1].by
    before = local[0].item()
    step = in_background(train, state, lambda: group.update(late=Late(pause)))
    mpirpc.rpc_sync(1, peers.hold, (f"{pause} reached",))
    peers.eventually(lambda: local[0].item() > before)
    del group["late"]
    return step


def has_hold():
    from mpirpc._parameters import pauses

    return any(hold.release.alive for hold in list(pauses._holds))


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@driver
def test_a_reader_waits_for_a_step_that_is_late_on_one_owner(path, reader):
    state = spread()
    with peers.held_on(1) as pause:
        step = half_a_step(state, pause)
        reading = in_background(reader, state, path)
        peers.eventually(lambda: mpirpc.rpc_sync(1, has_hold))
    assert counts_in(reading.result()) == {1}
    step.result()
    train(state)
    assert counts_in(state["model"].state_dict()) == {2}


@driver
def test_a_load_is_not_followed_by_half_of_an_earlier_step(path):
    state = spread()
    save(state["model"], path)
    with peers.held_on(1) as pause:
        step = half_a_step(state, pause)
        loading = in_background(load, state["model"], path)
        peers.eventually(lambda: mpirpc.rpc_sync(1, has_hold))
    loading.result(), step.result()
    assert counts_in(state["model"].state_dict()) == {0}


@pytest.mark.parametrize("options", [{"collective": False}, {"comm": [0]}], ids=str)
@driver
def test_half_of_a_failed_step_is_not_saved_until_a_load_has_mended_it(path, options):
    state = spread()
    train(state)
    checkpoint.save(state, path, **options)
    state["optim"].param_groups[0]["fails_on"] = 1
    with pytest.raises(ZeroDivisionError):
        train(state)
    for read in (lambda: checkpoint.save(state, path, **options), state["model"].state_dict):
        with pytest.raises(mpirpc.MpirpcError, match="failed on rank 1, and other owners took it"):
            read()
    checkpoint.load(state, path, **options)
    assert counts_in(state["model"].state_dict()) == {1}
    train(state)
    checkpoint.save(state, path, **options)
    assert counts_in(checkpoint.read(path)) == {2}


_own = {}


def own_parameter():
    return mpirpc.RRef(_own["layer"].by)


def test_owners_that_save_their_own_layers_together_save_one_step(path):
    _own["layer"] = layer = Shift()
    peers.barrier()

    def save_often():
        for _ in range(15):
            checkpoint.save({f"layer{peers.me()}": layer}, path)
            assert peers.me() or len(counts_in(checkpoint.read(path))) == 1

    if peers.me():
        save_often()
        return
    rrefs = [mpirpc.rpc_sync(rank, own_parameter) for rank in range(peers.size())]
    optimizer = DistributedOptimizer(Count, rrefs)

    def step():
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [sum((rref.to_here() * 1).sum() for rref in rrefs)])
            optimizer.step(context)

    with in_threads(step):
        save_often()


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("way", ["load", "pull"])
@driver
def test_new_weights_may_arrive_between_another_trainers_forward_and_backward(path, way, as_dict):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))

    model, old = build(0), build(0)
    DistributedOptimizer(Count, map(mpirpc.RRef, model.parameters()), concurrent=True)
    state = model.state_dict() if as_dict else model
    save(build(1), path)
    Publisher(comm=[0]).publish(1, build(1))
    ways = {"load": lambda: load(state, path), "pull": lambda: Subscriber(0, comm=[0]).pull(state)}
    with dist_autograd.context() as context:
        loss = model(torch.ones(3)).sum()
        in_background(ways[way]).result()
        dist_autograd.backward(context, [loss])
        gradient = dist_autograd.get_gradients(context)[model[0].weight]
    old(torch.ones(3)).sum().backward()
    torch.testing.assert_close(gradient, old[0].weight.grad)
    for loaded in (model.state_dict(), state if as_dict else model.state_dict()):
        torch.testing.assert_close(loaded, build(1).state_dict())


def filled(state, count):
    return {key: torch.full_like(it, count) for key, it in state["model"].state_dict().items()}


def by_checkpoint(state, values, path):
    save(values, path)
    return lambda: load(state["model"], path)


def by_pull(state, values, path):
    Publisher(str(path), comm=[0]).publish(1, values)
    subscriber = Subscriber(0, str(path), comm=[0])
    return lambda: subscriber.pull(state["model"])


LOADERS = {
    "load_state_dict": lambda state, values, _: lambda: state["model"].load_state_dict(values),
    "load": by_checkpoint,
    "pull": by_pull,
}


@pytest.mark.parametrize("reader", ["model alone", "model.state_dict"])
@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
@driver
def test_a_reader_gets_one_whole_load_beside_two_loaders(path, loader, reader):
    state, seen = spread(), set()
    loads = [loader(state, filled(state, count), f"{path}-{count}") for count in (1, 2)]
    with in_threads(*loads):
        for _ in range(10):
            seen |= (counts := counts_in(READERS[reader](state, path)))
            assert len(counts) == 1
    assert len(counts_in(state["model"].state_dict())) == 1


@pytest.mark.parametrize("what", ["model", "optim"])
@driver
def test_load_state_dict_is_not_followed_by_half_of_an_earlier_step(what):
    state = spread()
    train(state)
    saved = copy.deepcopy(state[what].state_dict())
    with peers.held_on(1) as pause:
        step = half_a_step(state, pause)
        loading = in_background(state[what].load_state_dict, saved)
        peers.eventually(lambda: mpirpc.rpc_sync(1, has_hold))
    loading.result(), step.result()
    assert counts_in(state[what].state_dict()) == {1}


def receive(name, value):
    _own[name] = value


def share_from_rank_0():
    """Two remote layers and their optimizer, which every rank gets a copy of."""
    if peers.me() == 0:
        layers = [RemoteModule(f"rank:{rank}", Shift) for rank in (0, 1)]
        rrefs = [rref for layer in layers for rref in layer.remote_parameters()]
        mpirpc.rpc_all(receive, ("shared", (layers, DistributedOptimizer(Count, rrefs))))
    peers.barrier()
    layers, optimizer = _own.pop("shared")
    return {"model": nn.Sequential(*layers), "optim": optimizer}


def test_trainers_that_share_a_model_step_and_then_publish_together(world):
    state, publisher = share_from_rank_0(), Publisher(comm=world)
    for version in range(1, 6):
        train(state)
        publisher.publish(version, state["model"])
    into = nn.Sequential(Shift(), Shift())
    assert Subscriber(0, comm=[peers.me()]).pull(into, at_least=5) == 5
    assert counts_in(into.state_dict()) == {5 * peers.size()}
    peers.barrier()


def test_ranks_that_save_overlapping_parts_beside_a_trainer_save_one_step(path):
    state = share_from_rank_0()
    model = state["model"]
    own = {"all": model} if peers.me() == 0 else {"last": model[1]}
    with in_threads(lambda: train(state)) if peers.me() == 1 else contextlib.nullcontext():
        for _ in range(25):
            checkpoint.save(own, path)
            assert peers.me() or len(counts_in(checkpoint.read(path))) == 1
    peers.barrier()


@driver
def test_an_interrupted_reader_leaves_no_hold_while_its_exception_lives(monkeypatch):
    from mpirpc._parameters import pauses

    def interrupt(calls):
        monkeypatch.undo()
        raise KeyboardInterrupt

    state = spread()
    monkeypatch.setattr(pauses, "wait_for_all", interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        state["model"].state_dict()
    train(state)
    assert kept.traceback and counts_in(state["model"].state_dict()) == {1}


@pytest.mark.parametrize("change", ["step", "plain step", *LOADERS])
@driver
def test_a_state_dict_stays_whole_when_the_model_moves_on(path, change):
    state = spread()
    changes = {"step": lambda: train(state), "plain step": Count(state["model"].parameters()).step}
    make = changes.get(change) or LOADERS[change](state, filled(state, 1), path)
    best = state["model"].state_dict()
    make()
    assert counts_in(best) == {0} and counts_in(state["model"].state_dict()) == {1}


@pytest.mark.parametrize("way", ["load", "pull"])
@driver
def test_a_load_into_a_state_dict_reaches_the_remote_layers(path, way):
    model = (state := spread())["model"]
    save(values := {"model": filled(state, 3)}, path)
    Publisher(str(path), comm=[0]).publish(1, values)
    into = {"model": model.state_dict()}
    load(into, path) if way == "load" else Subscriber(0, str(path), comm=[0]).pull(into)
    assert counts_in(into) == counts_in(model.state_dict()) == {3}
