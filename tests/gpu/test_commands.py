"""`mpirpc doctor`, `mpirpc bench gpu` and the main example, inside this job."""

import re
import runpy
import sys

import pytest

from mpirpc._mpi.teams.create import open_team
from mpirpc.cli import doctor
from mpirpc.cli.bench import gpu
from tests.support import gpus
from tests.support.gpus import GPU
from tests.support.launch import ROOT
from tests.support.peers import world

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def on_one_gpu(monkeypatch, tmp_path):
    monkeypatch.chdir(world().bcast(tmp_path))
    monkeypatch.setattr("mpirpc.cli._gpus._BYTES", 1 << 20)
    monkeypatch.setattr(gpu, "devices_of", lambda team: [GPU] * team.size)


def report(capsys):
    team = open_team("doctor")
    status = doctor._examine(team, None)
    team.close()
    return status, world().bcast(capsys.readouterr().out)


def test_doctor_reports_the_route_and_what_ipc_would_give(capsys):
    status, text = report(capsys)
    assert status == 0
    assert re.search(rf"GPU route +host, [\d.]+ GB/s, {GPU} of rank 0 to {GPU} of rank 1", text)
    assert re.search(r"GPU route +with MPIRPC_GPU_ROUTE=ipc, [\d.]+ GB/s", text)


@gpus.simulated_only
@pytest.mark.parametrize("route", ["ipc"], indirect=True)
def test_doctor_says_why_ipc_is_not_used(route, capsys):
    with gpus.steered(refuses_ipc=True):
        status, text = report(capsys)
    assert status == 0 and re.search("GPU route +host, ", text)
    assert "warning: no CUDA IPC" in text and "--gpus-per-node" in text


@pytest.mark.parametrize("route", ["fast"], indirect=True)
def test_doctor_fails_on_a_route_that_does_not_exist(route, capsys):
    status, text = report(capsys)
    assert status == 1 and "error: MPIRPC_GPU_ROUTE must be one of" in text


def test_the_benchmark_has_a_yardstick_for_each_row():
    rows = world().bcast(gpu.run(quick=True))
    assert {row.work: set(row.seconds) for row in rows} == {
        "echo of 4 KiB": {"mpirpc", "by ipc"},
        "echo of 4 MiB": {"mpirpc", "by ipc"},
        "host route, one way, of 4 MiB": {"mpirpc", "bare MPI", "pinned copy"},
        "pause of async_save of 4 MiB": {"mpirpc", "pinned copy"},
    }


def test_the_example_learns_on_the_gpu_as_on_the_cpu(monkeypatch, capsys):
    losses = {}
    for device in ("cpu", str(GPU)):
        options = f"--device {device} --steps 2 --log-every 1 --sample 2".split()
        monkeypatch.setattr("sys.argv", ["transformer.py", *options])
        with pytest.raises(SystemExit, match="^(None)?$"):
            runpy.run_path(str(ROOT / "examples/transformer.py"), run_name="__main__")
        output = world().bcast(capsys.readouterr().out)
        losses[device] = [*map(float, re.findall(r"step \d loss (\S+)", output))]
    assert len(losses["cpu"]) == 2 and losses[str(GPU)] == pytest.approx(losses["cpu"], abs=1e-3)


@gpus.simulated_only
def test_a_program_runs_on_the_simulated_gpu(monkeypatch, tmp_path, capsys):
    program = tmp_path / f"program{world().rank}.py"
    program.write_text(
        "import sys, torch\n"
        "ones = torch.ones(1, 1, 2, device=sys.argv[1], requires_grad=True)\n"
        "torch.nn.functional.conv1d(ones, ones).backward()\n"
        "print(ones.grad.tolist())\n"
    )
    monkeypatch.setattr("sys.argv", ["simulated_gpu", str(program), str(GPU)])
    monkeypatch.setattr("sys.path", [*sys.path])
    runpy.run_module("tests.support.simulated_gpu", run_name="__main__")
    assert capsys.readouterr().out == "[[[2.0, 2.0]]]\n"
