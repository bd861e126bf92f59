"""A result is what it was when its handler returned, and only shared memory is copied for that."""

import ctypes
import gc
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc._memory.pool import StoragePool
from mpirpc._parameters.updates import stepping
from mpirpc.optim import DistributedOptimizer
from tests.support import peers
from tests.support.levels import in_threads
from tests.support.models import driver

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]
N = 1 << 18


def numbers_in(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        dense = value.to_dense() if getattr(value, "is_sparse", False) else value
        return {dense.min().item(), dense.max().item()}
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        return set().union(*map(numbers_in, value.values() if isinstance(value, dict) else value))
    return {value}


class Server:
    def __init__(self):
        self.model, self.lock = nn.Linear(512, 512), threading.Lock()
        nn.init.zeros_(self.model.weight), nn.init.zeros_(self.model.bias)
        self.plain, self.array = torch.zeros(N), np.zeros(N)
        self.holder = types.SimpleNamespace(kept={"w": torch.zeros(N)}, history=[0])
        self.sparse = torch.ones(N).to_sparse() * 0
        self.on_numpy = np.zeros(N)
        self.storage = torch.zeros(N).untyped_storage()
        self.graded = torch.zeros(N, requires_grad=True)
        self.graded.grad = torch.zeros(N)

    @torch.no_grad()
    def step(self):
        with self.lock:
            tensors = self.plain, self.holder.kept["w"], self.sparse._values(), self.graded.grad
            for each in (*self.model.parameters(), *tensors, torch.empty(0).set_(self.storage)):
                each += 1
            self.array += 1
            self.on_numpy += 1
            self.holder.history[0] += 1

    def get(self, what):
        with self.lock:
            return RESULTS[what](self)

    async def get_later(self, what):
        return self.get(what)

    def get_then_step(self, what):
        time.sleep(0.05)  # until the caller has stopped polling
        threading.Timer(0.05, self.step).start()
        return self.get(what)


RESULTS = {
    "tensor": lambda it: it.plain,
    "view": lambda it: it.plain[1:].view(3, -1).t(),
    "detached": lambda it: [it.model.weight.detach(), it.model.bias.data],
    "state_dict": lambda it: it.model.state_dict(),
    "parameters": lambda it: list(it.model.parameters()),
    "module": lambda it: it.model,
    "gradient": lambda it: it.graded.grad,
    "object": lambda it: it.holder,
    "its dict": lambda it: (it.holder.kept,),
    "array": lambda it: it.array,
    "view of an array": lambda it: it.array[1:].reshape(3, -1).T,
    "array on a tensor": lambda it: it.plain.numpy(),
    "tensor on an array": lambda it: torch.from_numpy(it.on_numpy),
    "tensor on a storage": lambda it: torch.empty(0).set_(it.storage),
    "sparse": lambda it: it.sparse,
    "tuple": lambda it: (it.plain, [it.graded.grad]),
}


@pytest.mark.parametrize("what", RESULTS)
@driver
def test_a_write_after_the_return_does_not_reach_the_caller(what):
    server = mpirpc.remote(1, Server)
    server.rpc_sync().step()
    future = server.rpc_async().get_then_step(what)
    ctypes.PyDLL(None).usleep(200_000)  # holds the GIL, so the result stays on its way
    assert numbers_in(future.wait()) == {1}


def pull_beside_steps(server, caller, what):
    with in_threads(server.local_value().step):
        return mpirpc.rpc_sync(caller, pull_often, (server, what))


def pull_often(server, what):
    seen = []
    for _ in range(40):
        try:
            seen.append(numbers_in(server.rpc_sync().get(what)))
        except mpirpc.SerializationError as error:
            assert "another thread wrote" in str(error)
    return seen


@pytest.mark.parametrize("what", ["tensor", "state_dict", "module"])
@driver
def test_results_are_whole_beside_a_thread_that_steps_under_the_same_lock(what):
    seen = mpirpc.rpc_sync(1, pull_beside_steps, (mpirpc.remote(1, Server), 0, what))
    assert len(seen) >= 20 and {*map(len, seen)} == {1}


class Meddler:
    """Lets another thread write the first tensor while the result is being pickled."""

    def __init__(self, tensor, times):
        self.tensor, self.times = tensor, times

    def __reduce__(self):
        if self.times:
            self.times -= 1
            thread = threading.Thread(target=self.tensor.add_, args=(1,))
            thread.start(), thread.join()
        return tuple, ()


def meddled(size, count, times=1):
    tensors = [torch.zeros(size) for _ in range(count)]
    return [*tensors, Meddler(tensors[0], times)]


@pytest.mark.parametrize("size", [4, N])
@driver
def test_a_write_that_gets_in_first_is_copied_again_or_fails_the_call(size):
    assert numbers_in(mpirpc.rpc_sync(1, meddled, (size, 1))) == {1}
    assert numbers_in(mpirpc.remote(1, meddled, (size, 2)).to_here()[0]) == {1}
    with pytest.raises(mpirpc.SerializationError, match="another thread wrote to the tensors"):
        mpirpc.rpc_sync(1, meddled, (size, 2))


class Count(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter += 1
            time.sleep(0.001)


def model_of(server):
    return server.local_value().model


def parameters_of(model):
    return [mpirpc.RRef(each) for each in model.local_value().parameters()]


@driver
def test_a_fetch_never_sees_half_of_a_distributed_optimizers_step():
    model = mpirpc.remote(1, model_of, (mpirpc.remote(1, Server),))
    optimizer = DistributedOptimizer(Count, mpirpc.rpc_sync(1, parameters_of, (model,)))

    def step():
        with dist_autograd.context() as context:
            optimizer.step(context)

    with in_threads(step):
        seen = [numbers_in(model.to_here()) for _ in range(30)]
    assert {*map(len, seen)} == {1} and seen[0] != seen[-1]


class Stepping:
    """While it is being pickled, a step begins on another thread, and stops halfway."""

    def __init__(self, tensors):
        self.tensors, self.is_first = tensors, True

    def step(self, halfway):
        with stepping(self.tensors):
            self.tensors[0] += 1
            halfway.set()
            time.sleep(0.1)
            self.tensors[1] += 1

    def __reduce__(self):
        if self.is_first:
            self.is_first, halfway = False, threading.Event()
            threading.Thread(target=self.step, args=(halfway,)).start()
            halfway.wait()
        return tuple, ()


def stepped_meanwhile():
    tensors = [torch.zeros(4), torch.zeros(4)]
    return [Stepping(tensors), *tensors]


@driver
def test_nor_half_of_a_step_that_begins_before_the_first_tensor_is_read():
    assert numbers_in(mpirpc.remote(1, stepped_meanwhile).to_here()) == {1}


FRESH = {
    "tensor": lambda x, a: x + 1,
    "echo": lambda x, a: x,
    "view of the argument": lambda x, a: x[1:],
    "views": lambda x, a: (x + 1).chunk(2),
    "nest": lambda x, a: {"a": [x, x], "b": types.SimpleNamespace(y=(x * 2).view(2, -1).t())},
    "with a graph": lambda x, a: x + torch.ones(1, requires_grad=True),
    "array": lambda x, a: a + 1,
    "echoed array": lambda x, a: a,
}
_copies = []


def fresh(what, x, array):
    return FRESH[what](x, array)


def count_copies(is_on):
    if is_on:
        _copies[:] = [take := StoragePool.take_array]
        StoragePool.take_array = lambda pool, size: _copies.append(size) or take(pool, size)
    else:
        StoragePool.take_array = _copies.pop(0)
    return [size for size in _copies if isinstance(size, int) and size >= N]


@pytest.mark.parametrize("what", [*FRESH, None])
@driver
def test_what_nothing_else_can_reach_is_not_copied(what):
    server, arguments = mpirpc.remote(1, Server), (torch.ones(N), np.ones(N))
    mpirpc.rpc_sync(1, count_copies, (True,))
    try:
        got = mpirpc.rpc_sync(1, fresh, (what, *arguments)) if what else None
        server.rpc_sync().get("tensor")
    finally:
        copies = mpirpc.rpc_sync(1, count_copies, (False,))
    assert copies == [4 * N]  # the server's own tensor
    assert not what or numbers_in(got) == numbers_in(fresh(what, *arguments))


@pytest.mark.parametrize("method", ["get", "get_later"])
@pytest.mark.parametrize("what", [it for it in RESULTS if it not in ("parameters", "module")])
@driver
def test_an_actors_later_method_does_not_change_what_remote_has_kept(what, method):
    actor = mpirpc.Actor(1, Server)
    kept = getattr(actor.remote(), method)(what)
    kept.to_here()
    actor.rpc_sync().step()
    assert numbers_in(kept.to_here()) == {0}


class Learner(Server):
    def mixture(self):
        return {"lock": self.lock, "plain": self.plain, "weight": self.model.weight, "me": self}

    def scaled(self):
        self.last = self.model.bias + 1
        return self.last


def describe_mixture(kept):
    value = kept.local_value()
    own = value["me"]
    return [value["lock"] is own.lock, value["weight"] is own.model.weight, value["plain"].max()]


@driver
def test_what_an_actor_keeps_by_reference_and_the_graph_of_a_copy():
    actor = mpirpc.Actor(1, Learner)
    kept = actor.remote().mixture()
    actor.rpc_sync().step()
    assert mpirpc.rpc_sync(1, describe_mixture, (kept,)) == [True, True, 0]
    optimizer = DistributedOptimizer(
        torch.optim.SGD, mpirpc.rpc_sync(1, parameters_of, (actor.remote().get("module"),)), lr=1
    )
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [actor.remote().scaled().to_here().sum()])
        optimizer.step(context)
    assert numbers_in(actor.rpc_sync().get("module").bias) == {0}


_agents = weakref.WeakSet()


class Agent:
    def __init__(self):
        self.own = mpirpc.RRef(self)
        _agents.add(self)

    def keep(self, rref):
        self.given = rref

    def share(self):
        return self.own


def count_agents():
    gc.collect()
    return len(_agents)


@driver
def test_an_object_with_an_rref_to_itself_lives_only_while_others_refer_to_it():
    agent = mpirpc.remote(1, Agent)
    agent.rpc_sync().keep(agent)
    own = agent.rpc_sync().share()
    del agent
    for _ in range(5):
        assert mpirpc.rpc_sync(1, count_agents) == 1
        assert own.rpc_sync().share() == own
        time.sleep(0.02)
    del own
    peers.eventually(lambda: mpirpc.rpc_sync(1, count_agents) == 0)


def echo(*values):
    return values


@pytest.mark.parametrize("size", [2, 300])
@pytest.mark.parametrize("beside", [(), ([],), (np.ones(N),), (torch.ones(4, 4).t(), [])], ids=len)
@driver
def test_dimensions_of_size_one_keep_their_strides(size, beside):
    grey = torch.rand(2, 1, size, size).to(memory_format=torch.channels_last)
    for tensor in (grey, grey.contiguous().clone(memory_format=torch.contiguous_format), grey[:0]):
        got = mpirpc.rpc_sync(1, echo, (tensor, *beside))[0]
        assert got.stride() == tensor.stride() and torch.equal(got, tensor)
