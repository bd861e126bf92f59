"""`mpirpc status` on a job that is stuck in several ways at once, and the report of a crash."""

import re
import shutil
import subprocess
import sys

import pytest

from mpirpc._process import launcher, processes
from mpirpc.cli import status
from tests.support.launch import mpiexec, run, succeeded
from tests.support.stuck import STUCK, check_report, is_stuck


def test_a_stuck_job_is_shown_in_brief_and_goes_on(tmp_path):
    command = [*launcher.command(7), STUCK, tmp_path]
    with subprocess.Popen(command, env=launcher.environment(), stdin=subprocess.DEVNULL) as job:
        try:
            assert is_stuck(tmp_path)
            check_report(succeeded(run([sys.executable, "-m", "mpirpc", "status", job.pid])), 7)
            (tmp_path / "go").write_text("x")
            assert job.wait(60) == 0
        finally:
            job.terminate()


def test_a_process_with_no_ranks_is_an_error():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        result = run([sys.executable, "-m", "mpirpc", "status", other.pid])
    assert result.returncode == 1 and f"no rank is process {other.pid}" in result.stderr


def test_a_segfault_names_the_rank_and_its_stack():
    program = """if True:
        import ctypes
        from mpirpc._mpi.teams.create import open_team

        def load_batch():
            ctypes.string_at(0)

        team = open_team("test")
        if team.rank == 1:
            load_batch()
        team.barrier("x")
    """
    result = mpiexec(2, "-c", program)
    assert result.returncode != 0
    assert re.findall(r"this is rank (\d+) \(process \d+ on ", result.stderr) == ["1"]
    assert "Segmentation fault" in result.stderr and "line 6 in load_batch" in result.stderr


def test_with_no_argument_one_job_is_shown_and_several_are_listed(monkeypatch, capsys):
    program = "from mpirpc._mpi import library; library.start(); print(flush=True); input()"
    command, pipes = (
        [sys.executable, "-c", program],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert first.stdout.readline() and second.stdout.readline()
        monkeypatch.setattr(processes, "own_processes", lambda: iter([first.pid, second.pid]))
        assert status.main([]) == 1
        listed = re.findall(r"mpirpc status (\d+) +# rank 0: ", capsys.readouterr().err)
        assert sorted(map(int, listed)) == sorted([first.pid, second.pid])
        second.communicate(b"\n")
        assert status.main([]) == 0
        assert capsys.readouterr().out.startswith("rank 0 is not waiting in mpirpc")
        first.communicate(b"\n")


def test_a_rank_in_a_container_is_found_by_its_pid_outside():
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or run([*unshare, "true"]).returncode:
        pytest.skip("this host lets us make no PID namespace")
    program = "import mpirpc\nwith mpirpc.init_rpc():\n print(flush=True)\n input()"
    command = [*unshare, sys.executable, "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container:
        container.stdout.readline()
        result = run([sys.executable, "-m", "mpirpc", "status", container.pid])
        container.communicate(b"\n")
    assert "rank 0" in succeeded(result)
