"""Programs in the manner of PyTorch's RPC tutorials give the same numbers on both."""

import importlib.util
import sys

import pytest
import torch

from tests.support import launch

pytestmark = pytest.mark.any_mpi

PROGRAMS = "tests.jobs.compat.programs"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
OPTIONS = {
    "cwd": launch.ROOT,
    "env": {"TP_SOCKET_IFNAME": LOOPBACK, "GLOO_SOCKET_IFNAME": LOOPBACK},
    "timeout": 240,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    ours, torchs = tmp_path_factory.mktemp("mpirpc"), tmp_path_factory.mktemp("torch")
    command = [sys.executable, "-m", "mpirpc", "run", "-n", 4, "-m", PROGRAMS, ours]
    launch.succeeded(launch.run(command, **OPTIONS))
    launch.succeeded(launch.run([sys.executable, "-m", PROGRAMS, torchs, "--fork"], **OPTIONS))
    return ours, torchs


@pytest.mark.parametrize("name", ["batching_server", "embedding_server", "observers"])
def test_the_numbers_equal_torch_rpcs(folders, name):
    ours, torchs = (torch.load(folder / name) for folder in folders)
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0)


def test_the_pipeline_differs_only_by_the_order_in_which_gradients_are_summed(folders):
    ours, torchs = (torch.load(folder / "pipeline") for folder in folders)
    torch.testing.assert_close(ours, torchs, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("package", "program", "words"),
    [
        ("torchrl", "with_torchrl", "sampled 16 of 60 frames"),
        ("torch_geometric", "with_pyg", "looked up 40 nodes"),
    ],
)
def test_a_library_that_is_built_on_torch_rpc_works(package, program, words):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    command = [sys.executable, "-m", "mpirpc", "run", "-n", 2, "-m", f"{PROGRAMS}.{program}"]
    assert words in launch.succeeded(launch.run(command, **OPTIONS))
