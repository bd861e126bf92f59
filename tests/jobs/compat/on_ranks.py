"""Tests that need `install`, which cannot be undone. test_run.py gives them a job of their own."""

import os
import threading
import zlib
from types import MappingProxyType

import pytest
import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.distributed.rpc as rpc
from torch import Tensor, nn
from torch.distributed.nn.api.remote_module import RemoteModule, _RemoteModule
from torch.distributed.rpc import RRef
from torch.distributed.rpc.api import _use_rpc_pickler
from torch.distributed.rpc.internal import _internal_rpc_pickler, _InternalRPCPickler
from torch.multiprocessing import reductions

import mpirpc
from mpirpc.rpc.internal import default_timeout
from tests.support.faults import slow_to_set_its_group
from tests.support.peers import held_on, hold

pytestmark = pytest.mark.mpi

RANK = int(os.environ["RANK"])
PEER = f"worker{1 - RANK}"


@pytest.fixture(autouse=True)
def running():
    options = rpc.TensorPipeRpcBackendOptions(
        rpc_timeout=45, num_worker_threads=3, init_method="unused://", _transports=["uv"]
    )
    rpc.init_rpc(f"worker{RANK}", rpc.BackendType.TENSORPIPE, RANK, 2, options)
    yield
    rpc.shutdown()


def test_torchs_names_lead_to_ours_and_no_tensorpipe_agent_starts():
    from torch.distributed.optim import DistributedOptimizer, ZeroRedundancyOptimizer

    assert DistributedOptimizer is mpirpc.optim.DistributedOptimizer
    assert torch.distributed.optim.optimizer.DistributedOptimizer is DistributedOptimizer
    assert ZeroRedundancyOptimizer.__module__.startswith("torch.")
    assert torch.distributed.nn.RemoteModule is RemoteModule
    assert issubclass(RemoteModule, mpirpc.nn.RemoteModule)
    assert RRef is torch.nn.parallel.distributed.RRef is torch._jit_internal.RRef is mpirpc.RRef
    assert rpc._is_current_rpc_agent_set()
    assert torch._C._distributed_rpc._is_current_rpc_agent_set()
    assert isinstance(RRef(1), torch._C._distributed_rpc.PyRRef)
    with pytest.raises(RuntimeError, match="agent is not set"):
        rpc.internal._get_current_rpc_agent()  # still TensorPipe's


def test_a_call_right_after_init_process_group_finds_the_callees_group(monkeypatch):
    if RANK == 1:
        slow_to_set_its_group(monkeypatch)
    dist.init_process_group("gloo")
    assert rpc.rpc_sync(PEER, dist.get_rank) == 1 - RANK
    dist.barrier()
    dist.destroy_process_group()


class Guarded:
    def __init__(self):
        self.lock = threading.Lock()


class GuardedPickler(mpirpc.Pickler):
    dispatch_table = MappingProxyType({Guarded: lambda _: (Guarded, ())})


def test_rpc_that_is_started_natively_is_left_as_it_is():
    rpc.shutdown()
    mpirpc.init_rpc(rpc_backend_options=mpirpc.Options(pickler=GuardedPickler()))
    with held_on(PEER) as name:
        upper = mpirpc.remote(PEER, hold, (name, "late")).remote().upper()
    assert upper.to_here() == "LATE"
    _internal_rpc_pickler._register_reducer(Crowd, lambda _: (Crowd, ()))
    assert mpirpc.rpc_sync(PEER, type, (Guarded(),)) is Guarded
    children = torch.multiprocessing.start_processes(int, join=False, start_method="fork")
    assert children.pids() != [os.getpid()] and children.join()


class Crowd:
    """Counts the handlers that run at once."""

    def __init__(self):
        self.full, self.inside, self.most = threading.Barrier(3), [], 0

    def enter(self):
        self.inside.append(None)
        self.most = max(self.most, len(self.inside))
        self.full.wait(30)
        self.inside.pop()
        return self.most


def test_the_timeout_and_the_thread_count_are_honoured():
    assert rpc.get_rpc_timeout() == default_timeout() == 45
    crowd = rpc.remote(PEER, Crowd)
    crowd._get_future().wait()
    assert max(torch.futures.wait_all([crowd.rpc_async().enter() for _ in range(9)])) == 3


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ValueError("no gradient")


def fail_in_backward(tensor):
    return FailsInBackward.apply(tensor)


@pytest.mark.parametrize("node", [0, 1])
def test_an_error_in_a_backward_pass_names_the_worker_that_raised_it(node):
    leaf = torch.ones(2, requires_grad=True)
    with dist_autograd.context() as context_id:
        loss = rpc.rpc_sync(node, fail_in_backward, (leaf,)).sum()
        with pytest.raises(RuntimeError, match=f"^Error on Node {node}: no gradient"):
            dist_autograd.backward(context_id, [loss])


def device_of(tensor):
    return str(tensor.device)


def test_device_maps_are_honoured():
    rpc.shutdown()
    options = rpc.TensorPipeRpcBackendOptions()
    options.set_device_map(PEER, {"cpu": "meta"})
    rpc.init_rpc(f"worker{RANK}", rank=RANK, world_size=2, rpc_backend_options=options)
    assert rpc.rpc_sync(PEER, device_of, (torch.ones(2),)) == "meta"


def test_a_world_larger_than_the_job_is_refused():
    rpc.shutdown()
    with pytest.raises(mpirpc.LaunchError, match="launch with -n 5"):
        rpc.init_rpc(f"worker{RANK}", rank=RANK, world_size=5)
    rpc.init_rpc(f"worker{RANK}", rank=1 - RANK)
    assert rpc.get_worker_info().id == 1 - RANK


def test_debug_info_counts_what_is_there():
    mine = RRef("shared")
    theirs = rpc.api._all_gather(mine)[PEER]
    with dist_autograd.context():
        info = rpc._get_debug_info()
    rpc.api._barrier(["worker0", "worker1"])
    assert (info["num_owner_rrefs"], info["num_user_rrefs"]) == ("1", "1")
    assert info["num_autograd_contexts"] == 1
    assert theirs._get_type() is str


class SharingPickler(_InternalRPCPickler):
    def __init__(self):
        super().__init__()
        for cls in (torch.UntypedStorage, *torch._storage_classes):
            self._dispatch_table[cls] = reductions.reduce_storage
        self._dispatch_table[torch.storage.TypedStorage] = reductions.reduce_typed_storage
        for cls in (Tensor, nn.Parameter):
            self._dispatch_table[cls] = reductions.reduce_tensor


def fill(module, value):
    with torch.no_grad():
        module.weight.fill_(value)


def test_a_dispatch_table_shares_a_modules_memory_while_it_is_in_use():
    torch.multiprocessing.set_sharing_strategy("file_system")
    module = nn.Linear(3, 2).share_memory()
    with _use_rpc_pickler(SharingPickler()):
        rpc.rpc_sync(PEER, fill, (module, 5))
    assert module.weight.eq(5).all()
    rpc.rpc_sync(PEER, fill, (module, 6))
    assert module.weight.eq(5).all()


class ZippingPickler(_InternalRPCPickler):
    written = read = 0

    def serialize(self, obj):
        ZippingPickler.written += 1
        data, tensors = super().serialize(obj)
        return zlib.compress(data), tensors

    def deserialize(self, binary_data, tensor_table):
        ZippingPickler.read += 1
        return super().deserialize(zlib.decompress(binary_data), tensor_table)


def scale(tensor, rref, offset=0):
    return tensor * rref.to_here() + offset, ZippingPickler.read


def test_a_result_that_looks_like_a_call_arrives_as_it_was():
    with _use_rpc_pickler(_InternalRPCPickler()):
        for value in [(int, (), None), (int, 0, 0), (int, (), {})]:
            assert rpc.rpc_sync(rpc.get_worker_info(), tuple, (value,)) == value


def test_own_serialize_and_deserialize_carry_rrefs_gradients_and_proxies():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    words = rpc.remote(PEER, str, ("a b",))
    with _use_rpc_pickler(ZippingPickler()), dist_autograd.context() as context_id:
        y, read = rpc.rpc_sync(PEER, scale, (x, RRef(3)), {"offset": 1})
        dist_autograd.backward(context_id, [y.sum()])
        assert dist_autograd.get_gradients(context_id)[x].tolist() == [3, 3]
        assert words.rpc_sync().split() == ["a", "b"]
    assert (y.tolist(), ZippingPickler.written) == ([4, 7], 2) and read >= 1


class Locked:
    def __init__(self):
        self.lock = threading.Lock()


def test_a_reducer_can_be_registered_with_torchs_pickler():
    with pytest.raises(TypeError, match="cannot pickle"):
        rpc.rpc_sync(PEER, type, (Locked(),))
    _internal_rpc_pickler._register_reducer(Locked, lambda _: (Locked, ()))
    assert rpc.rpc_sync(PEER, type, (Locked(),)) is Locked


@torch.jit.script
def add_one(x: Tensor, times: int = 1) -> Tensor:
    return x + times


@torch.jit.script
def fetch_and_call(rref: RRef[Tensor], to: str) -> Tensor:
    return rpc.rpc_async(to, add_one, (rref.to_here(),)).wait()


def apply(function, value):
    return function(value)


def test_scripted_functions_are_targets_and_arguments():
    assert rpc.rpc_sync(PEER, add_one, (torch.ones(1),), {"times": 2}) == 3
    assert rpc.rpc_sync(PEER, apply, (add_one, torch.ones(1))) == 2
    with pytest.raises(RuntimeError, match="missing value for argument 'x'"):
        rpc.remote(PEER, add_one)


def test_a_scripted_function_that_uses_rpc_runs_as_python():
    arguments = (RRef(torch.ones(1)), f"worker{RANK}")
    assert rpc.rpc_sync(PEER, fetch_and_call, arguments) == fetch_and_call(*arguments) == 2


class CallsInScript(nn.Module):
    def forward(self, to: str) -> Tensor:
        return rpc.rpc_sync(to, add_one, (torch.ones(1),))


class HoldsRRef(nn.Module):
    def __init__(self):
        super().__init__()
        self.rref = RRef(torch.ones(1))

    def forward(self) -> Tensor:
        return self.rref.to_here()


def test_a_scripted_method_that_uses_rpc_says_that_it_cannot():
    with pytest.raises(RuntimeError, match="inside TorchScript"):
        torch.jit.script(CallsInScript())(PEER)
    with pytest.raises(RuntimeError, match="RRef' to a TorchScript type"):
        torch.jit.script(HoldsRRef())


@torch.jit.interface
class Layer:
    def forward(self, input: Tensor) -> Tensor:
        pass


class Parent(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x: Tensor) -> Tensor:
        return self.child(x) + self.child.forward_async(x).wait()


def is_scripted(rref):
    return isinstance(rref.local_value(), torch.jit.ScriptModule)


def gradient_of(rref, context_id):
    return dist_autograd.get_gradients(context_id)[rref.local_value()]


def test_a_scripted_parent_calls_a_remote_module_and_gradients_reach_it():
    child = _RemoteModule(PEER, nn.Linear, (3, 2), _module_interface_cls=Layer)
    assert rpc.rpc_sync(PEER, is_scripted, (child.get_module_rref(),))
    eager = Parent(child)
    scripted = torch.jit.script(eager)
    weight, bias = eager.child.remote_parameters()
    x = torch.tensor([1.0, 2.0, 3.0])
    for parent in (scripted, scripted, scripted, eager):  # TorchScript optimizes on later runs
        with dist_autograd.context() as context_id:
            y = parent(x)
            dist_autograd.backward(context_id, [y.sum()])
            gradient = rpc.rpc_sync(PEER, gradient_of, (weight, context_id))
        torch.testing.assert_close(y, 2 * (weight.to_here() @ x + bias.to_here()))
        assert gradient.tolist() == [[2, 4, 6]] * 2
        torch.testing.assert_close(parent(x), y)  # outside a context


def test_a_remote_module_refuses_what_torchs_does_and_passes_the_mode_on():
    parent = Parent(RemoteModule(PEER, nn.Dropout, (1.0,)))
    with pytest.raises(ValueError, match="``state_dict`` not supported"):
        parent.state_dict()
    assert parent(torch.ones(1)) == 0
    assert parent.eval()(torch.ones(1)) == 2
    with pytest.raises(RuntimeError, match="_module_interface_cls"):
        torch.jit.script(parent)


def test_a_remote_module_keeps_the_modes_of_a_handler_as_torchs_does():
    class Probe(nn.Module):
        def forward(self):
            return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    module = RemoteModule(PEER, Probe)
    with torch.no_grad(), torch.autocast("cpu"):
        assert module.forward() == module.forward_async().wait() == (True, False)


def test_torchs_sharded_tensor_makes_rrefs_to_its_shards():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    torch.distributed.init_process_group("gloo")
    spec = sharding_spec.ChunkShardingSpec(0, ["worker0/cpu", "worker1/cpu"])
    tensor = sharded_tensor.full(spec, (4, 2), RANK, init_rrefs=True)
    torch.distributed.barrier()  # it is filled after its RRefs have been sent
    (shard,) = tensor.remote_shards()[1 - RANK]
    assert shard.to_here().tensor.eq(1 - RANK).all()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
