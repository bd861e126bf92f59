import asyncio
import gc
import os
import re
import resource

import numpy as np
import pytest
import torch

import mpirpc
from mpirpc._memory.segments import Segment
from tests.support.peers import barrier, echo, eventually, me, peer, size, stat
from tests.support.ranks import assert_same

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

MIB = 1 << 20
COUNTS = pytest.mark.parametrize("count", [3, 20_000, 200_001], ids=["tiny", "small", "large"])


def assorted(count):
    matrix = torch.arange(2.0 * count).view(count, 2)
    return {
        "matrix": matrix,
        "tied": matrix.T,
        "array": np.arange(count, dtype=np.int16),
        "fortran": np.asfortranarray(np.arange(2 * count, dtype=np.int8).reshape(count, 2)),
        "strided": np.arange(count, dtype=np.int8)[::2],
        "bfloat16": torch.arange(count).bfloat16(),
        "empty": torch.empty(0, 3),
        "plain": ["text", None, 1.5],
    }


def check_and_spoil(rref, count):
    value = rref.to_here()
    assert_same(value, assorted(count))
    value["matrix"].zero_()
    value["array"][:] = 7
    value["plain"].clear()
    assert not value["tied"].any()


def segments():
    """The names of the segments that this process holds or maps."""
    links = [os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd")]
    with open("/proc/self/maps") as maps:
        return set(re.findall(r"memfd:(mpirpc-[0-9a-f]{16})", " ".join([*links, *maps])))


def total(rref):
    return int(rref.to_here().sum())


@COUNTS
def test_no_write_of_the_maker_or_of_a_reader_reaches_another_reader(count):
    value = assorted(count)
    rref = mpirpc.put(value)
    value["matrix"].zero_()
    for _ in range(2):
        mpirpc.rpc_all(check_and_spoil, (rref, count))
    rref.local_value()["plain"].clear()
    assert_same(asyncio.run(awaited(rref)), assorted(count))
    assert_same(mpirpc.rpc_sync(peer(), awaited, (rref,)), assorted(count))


async def awaited(rref):
    return await rref


@pytest.mark.parametrize(
    "value", [None, 3, "", b"x" * MIB, torch.ones(2), torch.ones(MIB)], ids=type
)
def test_a_bare_value(value):
    for found in mpirpc.rpc_all(mpirpc.RRef.to_here, (mpirpc.put(value),)):
        assert_same(found, value)


def test_a_host_has_one_copy_which_lasts_until_its_last_rref_and_last_reader():
    gc.collect()  # an earlier test's traceback may hold a value that it has read
    barrier()
    if me() == 0:
        rref, sent = mpirpc.put(torch.ones(4 * MIB)), stat(0, "bytes_sent")
        for _ in range(3):
            assert mpirpc.rpc_all(total, (rref,)) == [4 * MIB] * size()
            eventually(lambda: stat(1, "held_rrefs") == 0)
        assert stat(0, "bytes_sent") - sent < MIB
        assert mpirpc.rpc_all(segments) == [segments()] * size() and len(segments()) == 1
        assert stat(1, "shared_bytes") >= 16 * MIB
        reader = mpirpc.remote(1, mpirpc.RRef.to_here, (rref,))
        del rref
        eventually(lambda: [*map(len, mpirpc.rpc_all(segments))] == [0, 1, 0, 0][: size()])
        assert stat(1, "shared_bytes") == 0 and reader.rpc_sync().sum() == 4 * MIB
        del reader
        eventually(lambda: not any(mpirpc.rpc_all(segments)))
    barrier()


@pytest.mark.rpc_options(max_message_bytes=MIB)
def test_ranks_that_cannot_open_each_others_memory_get_one_copy_each(monkeypatch):
    monkeypatch.setattr(Segment, "open", lambda *_: None)
    barrier()
    if me() == 0:
        value = torch.arange(MIB + 5)
        rref, received = mpirpc.put(value), stat(1, "bytes_received")
        with mpirpc.Executor(tasks_per_worker=4) as pool:
            assert set(pool.map(total, [rref] * 24)) == {int(value.sum())}
        assert value.nbytes < stat(1, "bytes_received") - received < 1.1 * value.nbytes
    barrier()


@COUNTS
def test_handles_in_a_value_work_and_live_as_long_as_it_does(count):
    handles = mpirpc.put(torch.ones(count)), mpirpc.RRef(5), mpirpc.Actor(peer(), list, ([1],))
    rref = mpirpc.put((*handles, torch.ones(count)))
    del handles
    gc.collect()
    assert mpirpc.rpc_all(use_handles, (rref,)) == [(count, 5, [1])] * size()


def use_handles(rref):
    inner, plain, actor, _ = rref.to_here()
    return total(inner), plain.to_here(), actor.rpc_sync().copy()


def test_a_module_and_a_closure():
    layer, scale = torch.nn.Linear(600, 600), 3
    rref, x = mpirpc.put((layer, lambda y: y * scale)), torch.randn(600)
    expected = layer(x).detach() * scale
    torch.nn.init.zeros_(layer.weight)
    assert torch.allclose(mpirpc.rpc_sync(peer(), apply, (rref, x)), expected)


def apply(rref, x):
    layer, function = rref.to_here()
    return function(layer(x)).detach()


def test_no_gradient_is_lost_in_silence():
    rref = mpirpc.put(torch.ones(3, requires_grad=True) * 2)
    with pytest.raises(mpirpc.MpirpcError, match="by an RRef"):
        rref.to_here().sum().backward()
    with torch.no_grad():
        assert not rref.to_here().requires_grad


@pytest.mark.slow
def test_many_values_use_up_no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        if me() == 0:
            sizes = [MIB] * 300 + [40_000] * 300 + [1] * 1000
            rrefs = [mpirpc.put(np.full(it, at % 251, np.uint8)) for at, it in enumerate(sizes)]
            found = mpirpc.rpc_sync(1, ends_of_all, (rrefs,))
            assert found == [at % 251 for at in range(len(sizes))]
        barrier()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def ends_of_all(rrefs):
    return [int(value[-1]) for value in await asyncio.gather(*map(awaited, rrefs))]


def test_what_cannot_be_put_raises_and_leaves_nothing(tmp_path):
    with pytest.raises(mpirpc.SerializationError, match=r"value of put.*generator"):
        mpirpc.put([torch.ones(MIB), mpirpc.RRef(1), (it for it in ())])
    huge = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=1 << 41)
    with pytest.raises(mpirpc.LimitError, match=r"no memory to put.*are available"):
        mpirpc.put(np.asarray(huge))
    assert mpirpc.rpc_sync(peer(), echo, (mpirpc.put(1),)).to_here() == 1
