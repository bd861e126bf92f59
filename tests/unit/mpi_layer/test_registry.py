"""A report places a wait in the user's code, wherever mpirpc is installed."""

import json
import threading
import time
from pathlib import Path

import pytest

import mpirpc
from mpirpc._mpi import registry

PACKAGE = Path(mpirpc.__file__).parent


def place_of_a_wait_in(file):
    source = "def wait(): return registry.report(0, (), full=True).waits[0].place"
    names = {"registry": registry}
    exec(compile(source, str(file), "exec"), names)
    return names["wait"]()


@pytest.fixture(autouse=True)
def a_wait(monkeypatch):
    wait = registry.Wait((), "test", "barrier", 1, [0])
    monkeypatch.setattr(registry, "waits", {threading.get_ident(): (wait, time.monotonic())})


@pytest.mark.parametrize(
    "file",
    [PACKAGE / "nn.py", PACKAGE / "rpc" / "_api.py", json.__file__, pytest.__file__],
    ids=["top of mpirpc", "inside mpirpc", "standard library", "installed package"],
)
def test_frames_of_libraries_are_passed_over(file):
    assert place_of_a_wait_in(file).startswith(f"place_of_a_wait_in ({__file__}:")


@pytest.mark.parametrize("name", ["train.py", "mpirpc_demo/train.py"])
def test_a_file_beside_the_package_is_the_users(name):
    file = PACKAGE.parent / name
    assert place_of_a_wait_in(file) == f"wait ({file}:1)"
