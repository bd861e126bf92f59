import inspect
import pickle

import pytest
import torch

import mpirpc


def test_the_defaults_are_torchs():
    options = mpirpc.Options()
    assert (options.rpc_timeout, options.num_worker_threads, options.device_maps) == (60, 16, {})


@pytest.mark.parametrize(
    "name", ["init_rpc", "shutdown", "rpc_sync", "rpc_async", "remote", "get_worker_info"]
)
def test_calls_take_torchs_arguments(name):
    theirs = inspect.signature(getattr(pytest.importorskip("torch.distributed.rpc"), name))
    ours = inspect.signature(getattr(mpirpc, name))
    for our, their in zip(ours.parameters.values(), theirs.parameters.values(), strict=False):
        assert our.name == their.name
        assert their.default in (our.default, their.empty)
    assert len(ours.parameters) >= len(theirs.parameters)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rpc_timeout", -1),
        ("rpc_timeout", float("nan")),
        ("rpc_timeout", "60"),
        ("num_worker_threads", 0),
        ("max_calls_in_flight", 1.5),
        ("piece_bytes", 1 << 31),
        ("pickler", mpirpc.Pickler),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        mpirpc.Options(**{name: value})


@pytest.mark.parametrize("maps", [{0: 0}, {"ps": [0, 0]}, {1: {0: 0}}, {"ps": {0: None}}])
def test_device_maps_of_the_wrong_form_are_named(maps):
    with pytest.raises(TypeError, match="device_maps"):
        mpirpc.Options(device_maps=maps)


def test_device_maps_take_whatever_torch_device_does_and_are_one_to_one():
    options = mpirpc.Options(device_maps={"ps": {0: "cuda:1", "cpu:0": "xpu"}})
    options.set_device_map("ps", {torch.device("cuda"): 1, "cuda:1": "cpu"})
    for clash in ({0: 2}, {2: 1}):
        with pytest.raises(ValueError, match="1-to-1"):
            options.set_device_map("ps", clash)
    pairs = {str(here): str(there) for here, there in options.device_maps["ps"].items()}
    assert pairs == {"cuda:0": "cuda:1", "cpu": "xpu:0", "cuda:1": "cpu"}


def test_worker_infos_are_values_with_checked_names():
    info = mpirpc.WorkerInfo("trainer:1", 1)
    assert {info: "found"}[pickle.loads(pickle.dumps(info))] == "found"
    for name in ("", "a/b", "x" * 128, "line\n"):
        with pytest.raises(RuntimeError, match="Worker name must match"):
            mpirpc.WorkerInfo(name, 0)


def test_calls_before_init_rpc_say_what_to_do():
    for call in (
        lambda: mpirpc.rpc_sync(0, int),
        lambda: mpirpc.RRef(1),
        mpirpc.shutdown,
        mpirpc.autograd.context().__enter__,
    ):
        with pytest.raises(RuntimeError, match=r"call mpirpc.init_rpc\(\) first"):
            call()
