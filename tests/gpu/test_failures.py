"""Bad maps and settings, memory that runs out, and calls that are given up."""

import logging
import re
import threading
from types import SimpleNamespace

import pytest
import torch

import mpirpc
from mpirpc._memory.gpu import buffers
from mpirpc._mpi.transfer import routes, staged
from mpirpc.errors import DeadlineError, LaunchError, LimitError
from mpirpc.rpc._serialization import gpu_payload
from tests.support import gpus
from tests.support.gpus import GPU, LARGE, SIZES, SMALL, holds, late, leads, on, simulated_only
from tests.support.peers import echo, world

pytestmark = [pytest.mark.mpi, pytest.mark.rpc_options(device_maps=gpus.MAPS)]


@pytest.mark.parametrize("is_source", [True, False])
def test_a_map_with_a_device_that_is_not_there_fails_every_rank(is_source):
    absent = torch.device(GPU.type, torch.accelerator.device_count())
    maps = {"worker1": {absent: GPU} if is_source else {GPU: absent}}
    options = mpirpc.Options(device_maps=maps if world().rank == 0 else {})
    problem = f"map of worker0 for worker1 has .*{absent}.*, but worker{int(not is_source)} sees"
    with pytest.raises(LaunchError, match=problem):
        mpirpc.init_rpc(rpc_backend_options=options)


def test_so_does_a_route_that_does_not_exist(monkeypatch):
    if world().rank == 1:
        monkeypatch.setenv("MPIRPC_GPU_ROUTE", "nvlink")
    with pytest.raises(LaunchError, match="worker1: MPIRPC_GPU_ROUTE must be one of host, ipc"):
        mpirpc.init_rpc()


def test_mpi_gets_pointers_only_on_request(monkeypatch):
    monkeypatch.setattr(routes, "_objection", lambda platform: None)
    monkeypatch.delenv("MPIRPC_GPU_ROUTE")
    assert not routes.gives_pointers()
    monkeypatch.setenv("MPIRPC_GPU_ROUTE", " MPI ")
    assert routes.gives_pointers()


@simulated_only
def test_and_not_those_of_a_device_that_no_mpi_knows(monkeypatch):
    monkeypatch.setenv("MPIRPC_GPU_ROUTE", "mpi")
    with pytest.raises(LaunchError, match="is mpi, but no MPI library takes sim pointers"):
        mpirpc.init_rpc()
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 0)
    assert routes.asked_for() == "mpi"  # a job's other hosts may have GPUs


@pytest.mark.parametrize(
    ("platform", "answers", "version", "is_on", "objection"),
    [
        ("CUDA", {}, 5, False, None),
        ("CUDA", {"cuda": 1}, 5, False, None),
        ("CUDA", {"cuda": 0}, 5, True, "says that it takes no CUDA pointers"),
        ("CUDA", {"cuda": 1}, 4, True, None),
        ("CUDA", {"cuda": 1}, 4, False, "has its CUDA support off"),
        ("ROCm", {"cuda": 1, "rocm": 0}, 5, True, "takes no ROCm pointers"),
        ("ROCm", {"cuda": 0, "hip": 1}, 5, True, None),
        ("XPU", {"ze": 0}, 5, True, "takes no XPU pointers"),
    ],
)
def test_nor_if_the_library_says_no(platform, answers, version, is_on, objection, monkeypatch):
    queries = {f"MPIX_Query_{name}_support": each.__int__ for name, each in answers.items()}
    stand_in = SimpleNamespace(
        CDLL=lambda path: SimpleNamespace(**queries),
        c_bool=SimpleNamespace(in_dll=lambda loaded, name: is_on),
    )
    monkeypatch.setattr(routes, "ctypes", stand_in)
    monkeypatch.setattr("mpi4py.MPI.get_vendor", lambda: ("Open MPI", (version, 1, 0)))
    found = routes._objection.__wrapped__(platform)
    assert objection in found if objection else found is None


@simulated_only
@pytest.mark.parametrize("route", ["ipc"], indirect=True)
def test_a_pair_whose_trial_fails_goes_through_the_host(route, caplog):
    options = mpirpc.Options(device_maps=gpus.MAPS)
    with gpus.steered(refuses_ipc=world().rank == 1), caplog.at_level(logging.WARNING):
        session = mpirpc.init_rpc(rpc_backend_options=options)
    with session as me:
        assert holds(mpirpc.rpc_sync(1 - me.id, echo, (late(LARGE),)), LARGE)
    assert ("CUDA IPC failed: cuIpcOpenMemHandle" in caplog.text) == (me.id == 0)


def set_control(name, value):
    setattr(gpus.controls, name, value)


@pytest.fixture
def short_on(rpc):
    """`short_on(rank, name)` lets that rank allocate only a few bytes of some kind."""
    yield lambda rank, name: mpirpc.rpc_sync(rank, set_control, (name, 64))
    if world().rank == 0 and gpus.IS_SIMULATED:
        restore_memory()


def restore_memory():
    for name in ("largest_on_device", "largest_pinned"):
        mpirpc.rpc_all(set_control, (name, 2**62))


@simulated_only
@SIZES
@pytest.mark.parametrize("route", ["host", "ipc"], indirect=True)
@leads
def test_a_callee_with_no_gpu_memory_fails_the_one_call(size, route, short_on):
    short_on(1, "largest_on_device")
    problem = rf"worker1.* has no room for {size * 4:,} bytes on {GPU}, so it cannot take a call"
    with pytest.raises(LimitError, match=problem):
        mpirpc.rpc_sync(1, echo, (late(size),))
    restore_memory()
    assert holds(mpirpc.rpc_sync(1, echo, (late(size, 1),)), size, 1)


@simulated_only
@SIZES
@pytest.mark.parametrize("rank", [0, 1])
@leads
def test_so_does_a_rank_with_no_pinned_memory(size, rank, short_on):
    mpirpc.rpc_sync(rank, gpus.empty_the_ring)
    short_on(rank, "largest_pinned")
    problem = rf"worker{rank}.* has no room for [\d,]+ bytes of pinned memory for {GPU}"
    with pytest.raises(LimitError, match=problem):
        mpirpc.rpc_sync(1, echo, (late(size),))
    restore_memory()
    assert holds(mpirpc.rpc_sync(1, echo, (late(size, 1),)), size, 1)


def made_and_then_short(size, name):
    tensor = late(size)
    gpus.empty_the_ring()
    set_control(name, 64)
    return tensor


@simulated_only
@SIZES
@leads
def test_so_does_either_end_of_a_result(size, short_on):
    problem = rf"worker1.* has no room for [\d,]+ bytes of pinned memory for {GPU}"
    with pytest.raises(LimitError, match=problem):
        mpirpc.rpc_sync(1, made_and_then_short, (size, "largest_pinned"))
    restore_memory()
    short_on(0, "largest_on_device")
    with pytest.raises(LimitError, match=f"worker0.* has no room for {size * 4:,} bytes on {GPU}"):
        mpirpc.rpc_sync(1, late, (size,))
    restore_memory()
    assert holds(mpirpc.rpc_sync(1, late, (size,)), size)


@simulated_only
@pytest.mark.parametrize("route", ["host", "ipc"], indirect=True)
@pytest.mark.parametrize("copy", [False, True])
@leads
def test_with_no_room_for_a_copy_on_the_gpu_it_goes_to_the_host(route, copy, short_on):
    tensors = [late(LARGE), late(9000, 1), late(9000, 2)]
    short_on(0, "largest_on_device")
    future = mpirpc.rpc_async(1, all_hold, (tensors,), copy=copy)
    for tensor in tensors:
        tensor.zero_()
    assert future.wait()
    short_on(0, "largest_pinned")
    with pytest.raises(LimitError, match=re.escape(f"{LARGE * 4:,} bytes of pinned memory")):
        mpirpc.rpc_async(1, all_hold, (tensors,), copy=copy)


def all_hold(tensors):
    return all(holds(tensor, len(tensor), first) for first, tensor in enumerate(tensors))


arrived = []


def keep(tensor):
    arrived.append(tensor.cpu())


def take_arrivals():
    found, arrived[:] = arrived[:], []
    return found


@pytest.mark.rpc_options(device_maps=gpus.MAPS, num_worker_threads=1)
@pytest.mark.parametrize("is_short", [False, True][: 1 + gpus.IS_SIMULATED])
@leads
def test_a_write_after_a_timeout_does_not_reach_the_handler(is_short, short_on):
    mpirpc.rpc_sync(1, echo, (tensor := late(LARGE),))
    if is_short:
        short_on(0, "largest_on_device")
    with gpus.stalled() as stream, on(stream):
        with pytest.raises(DeadlineError):
            mpirpc.rpc_sync(1, keep, (tensor,), timeout=0.05)
        tensor.zero_()
    found = mpirpc.rpc_sync(1, take_arrivals)
    assert len(found) == 1 and torch.equal(found[0], gpus.numbers(LARGE))


@pytest.mark.skipif(gpus.IS_SIMULATED, reason="it needs torch's CUDA allocator")
@leads
def test_running_out_of_real_gpu_memory(rpc):
    mpirpc.rpc_sync(1, limit_memory, (1e-6,))
    try:
        with pytest.raises(LimitError, match=f"worker1.* has no room for .* bytes on {GPU}"):
            mpirpc.rpc_sync(1, echo, (late(100 * LARGE),))
    finally:
        mpirpc.rpc_sync(1, limit_memory, (1.0,))
    assert holds(mpirpc.rpc_sync(1, echo, (late(SMALL),)), SMALL)


def limit_memory(fraction):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(fraction, GPU)


@pytest.mark.rpc_options(device_maps=gpus.MAPS, max_message_bytes=1 << 20)
@leads
def test_gpu_tensors_count_towards_the_largest_message(rpc):
    with pytest.raises(LimitError, match="max_message_bytes"):
        mpirpc.rpc_sync(1, echo, (late(LARGE),))


@SIZES
def test_leaving_at_once_does_not_wait_for_the_gpu(size, monkeypatch):
    monkeypatch.setattr("mpirpc.rpc._agent.shutdown._FLUSH_SECONDS", 0.01)
    me = mpirpc.init_rpc(rpc_backend_options=mpirpc.Options(device_maps=gpus.MAPS)).__enter__()
    if me.id == 1:
        mpirpc.shutdown()
        return
    mpirpc.rpc_sync(1, echo, (late(size),))
    with gpus.stalled() as stream, on(stream):
        future = mpirpc.rpc_async(1, echo, (late(size),))
        mpirpc.shutdown(graceful=False)
    with pytest.raises(mpirpc.MpirpcError, match="shut down"):
        future.wait()


@pytest.mark.parametrize("step", ["_joined", "_split"])
@leads
def test_an_interrupt_while_packing_or_unpacking_leaves_the_stream_and_later_calls(step, rpc):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with on() as stream:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(gpu_payload, step, interrupt)
            mpirpc.rpc_sync(1, echo, (late(SMALL),))
        assert torch.accelerator.current_stream(GPU) == stream
        assert holds(mpirpc.rpc_sync(1, echo, (late(SMALL, 1),)), SMALL, 1)


@pytest.mark.parametrize("route", ["host", "ipc"], indirect=True)
def test_a_callee_that_leaves_in_the_middle_of_a_transfer_costs_no_slots(route, monkeypatch):
    has_begun = threading.Event()

    def never_copy(*_):
        has_begun.set()
        while True:
            yield

    options = mpirpc.Options(device_maps=gpus.MAPS)
    with monkeypatch.context() as patch:
        patch.setattr(staged, "_copy_in", never_copy)
        patch.setattr("mpirpc.rpc._agent.shutdown._FLUSH_SECONDS", 0.01)
        mpirpc.init_rpc(rpc_backend_options=options)
        if world().rank == 0:
            with pytest.raises(mpirpc.WorkerLostError):
                mpirpc.rpc_sync(1, echo, (late(5 * LARGE),))
        else:
            assert has_begun.wait(30)
        mpirpc.shutdown(graceful=False)
    with mpirpc.init_rpc(rpc_backend_options=options) as me:
        assert holds(mpirpc.rpc_sync(1 - me.id, echo, (late(LARGE),)), LARGE)
    assert len(buffers.ring._free) == buffers._SLOTS


@pytest.mark.parametrize("setting", ["0", "1"])
def test_cray_mpich_gets_pointers_only_with_its_gpu_support_on(setting, monkeypatch):
    monkeypatch.setattr(routes, "ctypes", SimpleNamespace(CDLL=lambda path: None))
    monkeypatch.setattr("mpi4py.MPI.Get_library_version", lambda: "MPI VERSION : CRAY MPICH 8.1")
    monkeypatch.setattr("mpi4py.MPI.get_vendor", lambda: ("MPICH", (3, 4, 0)))
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", setting)
    found = routes._objection.__wrapped__("CUDA")
    assert found is None if setting == "1" else "MPICH_GPU_SUPPORT_ENABLED" in found
