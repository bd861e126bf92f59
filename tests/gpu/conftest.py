"""These run on two ranks, in processes of their own, since the simulated GPU is there to stay."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

gpus = sys.modules.get("tests.support.gpus")
if gpus is None:
    collect_ignore_glob = ["*"]


@pytest.fixture(autouse=True)
def device(monkeypatch):
    from mpirpc._memory.gpu import ipc

    torch.accelerator.set_device_index(gpus.GPU.index)
    if gpus.IS_SIMULATED:
        monkeypatch.setattr(ipc, "driver", lambda: gpus.library)
        monkeypatch.setattr(ipc, "SLOT_BYTES", 1 << 20)  # so that LARGE goes round


@pytest.fixture(autouse=True)
def route(request, monkeypatch):
    route = getattr(request, "param", "host")
    if route == "mpi" and not gpus.IS_SIMULATED and os.environ.get("MPIRPC_GPU_ROUTE") != route:
        pytest.skip("with a CUDA-aware MPI, set MPIRPC_GPU_ROUTE=mpi")
    monkeypatch.setenv("MPIRPC_GPU_ROUTE", route)
    if route == "mpi" and gpus.IS_SIMULATED:
        monkeypatch.setattr("mpirpc._mpi.transfer.routes._objection", lambda platform: None)
    with gpus.steered(is_reachable=route == "mpi"):
        yield route


@pytest.fixture(autouse=True)
def removed_wait(request, monkeypatch):
    waits = (getattr(request, "param", None) or "").split()
    for wait in waits:
        gpus.remove_wait(monkeypatch, wait)
    return waits


@pytest.fixture(autouse=True)
def no_other_context():
    yield
    if gpus.IS_SIMULATED:
        others = gpus.controls.contexts & ~(1 << gpus.GPU.index)
        gpus.controls.contexts ^= others
        assert not others, "a context was opened on a GPU that is not in use"
    elif gpus.IS_STAND_IN:
        others = gpus.stand_in.stand_in_contexts() & 1
        gpus.stand_in.stand_in_forget_context(0)
        assert not others, "a context was opened on a GPU that is not in use"


@pytest.fixture
def rank():
    import mpirpc.distributed  # noqa: F401  (registers the backend)

    dist.init_process_group("mpi")
    yield dist.get_rank()
    dist.destroy_process_group()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Without its wait, a test must see a wrong value on some rank."""
    from tests.support.peers import barrier, world

    if not pyfuncitem.funcargs["removed_wait"]:
        return (yield)
    has_failed = False
    try:
        yield
    except AssertionError:
        has_failed = True
    barrier()
    assert any(world().allgather(has_failed)), "the test passes without its wait"
    return True
