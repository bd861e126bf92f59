"""A DDP module above a remote one, against one process that sees every rank's batch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import mpirpc.distributed  # noqa: F401
from mpirpc import autograd
from tests.support.gradients import remote_gradients
from tests.support.peers import me, peer, size

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def process_group(rpc):
    dist.init_process_group("mpi")
    yield
    dist.destroy_process_group()


def layer(seed):
    module, generator = torch.nn.Linear(4, 4), torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, generator=generator)
    return module


class Head(torch.nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.used = layer(1)
        if has_spare:
            self.never, self.on_rank_0 = layer(2), layer(3)

    def forward(self, x, rank):
        if rank == 0 and hasattr(self, "on_rank_0"):
            x = self.on_rank_0(x)
        return self.used(x).square().mean()


def batch(rank, step):
    return torch.arange(8.0).reshape(2, 4).cos() * (rank + 1) + step


def gradients_in_one_process(has_spare, steps):
    head, below = Head(has_spare), layer(0)
    for step in steps:
        for rank in range(size()):
            body = below if rank == me() else layer(0)
            head(body(batch(rank, step)), rank).backward()
    return (
        {name: None if p.grad is None else p.grad / size() for name, p in head.named_parameters()},
        {name: p.grad for name, p in below.named_parameters()},
    )


@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_ddp_averages_a_contexts_gradients(rpc, option):
    has_spare = option == "find_unused_parameters"
    head, below = Head(has_spare), rpc.remote(peer(), layer, (0,))
    ddp = DistributedDataParallel(head, **{option: True} if option else {})
    results = []
    for steps in ([0], [1], [2, 3]):
        with autograd.context() as context:
            for step in steps:
                hidden = below.rpc_sync().forward(batch(me(), step))
                autograd.backward(context, [ddp(hidden, me())])
            held = autograd.get_gradients(context)
            got = {name: held.get(p) for name, p in head.named_parameters()}
            results.append(((got, remote_gradients(context, below)), steps))
        assert all(p.grad is None for p in head.parameters())
    for got, steps in results:  # only now, when DDP has reused its buckets
        expected = gradients_in_one_process(has_spare, steps)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_no_sync_accumulates_in_the_context(rpc):
    head, below = Head(False), rpc.remote(peer(), layer, (0,))
    ddp = DistributedDataParallel(head)
    with autograd.context() as context:
        with ddp.no_sync():
            autograd.backward(context, [ddp(below.rpc_sync().forward(batch(me(), 0)), me())])
        autograd.backward(context, [ddp(below.rpc_sync().forward(batch(me(), 1)), me())])
        got = {name: autograd.get_gradients(context)[p] for name, p in head.named_parameters()}
    torch.testing.assert_close(got, gradients_in_one_process(False, [0, 1])[0], rtol=1e-4, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_ddp_above_a_checkpointed_call_and_a_constant_target(rpc, reentrant):
    head, below = Head(False), rpc.remote(peer(), layer, (0,))
    ddp, forward = DistributedDataParallel(head), below.rpc_sync().forward
    with autograd.context() as context:
        x = batch(me(), 0).requires_grad_()
        with torch.no_grad():
            target = forward(x)
        hidden = checkpoint(forward, x, use_reentrant=reentrant)
        autograd.backward(context, [ddp(hidden, me()) + target.sum()])
        got = {name: autograd.get_gradients(context)[p] for name, p in head.named_parameters()}
        got = got, remote_gradients(context, below)
    torch.testing.assert_close(got, gradients_in_one_process(False, [0]), rtol=1e-4, atol=1e-4)


def test_a_local_pass_beside_works_on_a_plain_parameter_and_is_refused_on_ddps(rpc):
    head, plain = Head(False), layer(0)
    ddp, seen = DistributedDataParallel(head), []

    def meanwhile():
        with pytest.raises(rpc.MpirpcError, match="run the two passes one after the other"):
            head.used.bias.sum().backward()
        (5 * plain.bias).sum().backward()
        seen.append(plain.bias.grad.tolist())

    with autograd.context() as context, ThreadPoolExecutor(1) as pool:
        loss = ddp(plain(batch(me(), 0)), me())
        loss.register_hook(lambda _: pool.submit(meanwhile).result())
        autograd.backward(context, [loss])
        held = autograd.get_gradients(context)
        got = [{name: held[p] for name, p in each.named_parameters()} for each in (head, plain)]
    torch.testing.assert_close(got, gradients_in_one_process(False, [0]), rtol=1e-4, atol=1e-4)
    assert seen == [plain.bias.grad.tolist()] == [[5] * 4]


def test_a_copy_of_a_ddp_module_is_found_too(rpc):
    def gradients(ddp):
        with autograd.context() as context:
            autograd.backward(context, [ddp(layer(0)(batch(me(), 0)), me())])
            held = autograd.get_gradients(context)
        return {name: held[p] for name, p in ddp.module.named_parameters()}

    ddp, expected = DistributedDataParallel(Head(False)), gradients_in_one_process(False, [0])[0]
    torch.testing.assert_close(gradients(ddp), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients(copy.deepcopy(ddp)), expected, rtol=1e-4, atol=1e-4)
