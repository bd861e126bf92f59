import re
import shlex
import subprocess
import sys

import pytest

from mpirpc._process import launcher
from tests.support.endings import EARLY_FAILURE, VICTIM
from tests.support.launch import succeeded
from tests.support.stuck import STUCK, check_report, is_stuck
from tests.support.terminal import EVERY_RANK_STOPS, answer_prompts, on_terminal

START = ["-c", "from mpirpc._mpi import library; print('size', library.start().COMM_WORLD.size)"]


@pytest.mark.parametrize("is_none", [True, False])
def test_a_wrong_mpi_option_is_an_error_with_a_line_that_works(slurm, is_none):
    wrong = "none" if is_none else {"pmix": "pmi2", "pmi2": "pmix"}[slurm.plugin]
    result = slurm.srun(2, *START, plugin=wrong, timeout=60)
    assert result.returncode != 0
    assert "size" not in result.stdout
    line = re.search(r"Use:\n +(srun .*)", result.stderr)
    assert line, result.stderr
    assert succeeded(slurm.run(*shlex.split(line[1]))).count("size 2") == 2


def test_mpiexec_of_one_rank_in_a_larger_allocation_is_no_error(slurm):
    assert "size 1" in succeeded(slurm.run("salloc", "-n", 4, *launcher.command(1), *START))


@pytest.mark.parametrize(
    ("fate", "text"),
    [
        ("raise", "KeyError: 'the fault of rank one'"),
        ("exit0", "the meeting cannot finish: rank 1 has exited"),
        ("kill", "task 1: Killed"),
    ],
)
def test_a_lost_task_ends_the_step_with_no_need_for_srun_k(slurm, fate, text):
    result = slurm.srun(3, VICTIM, "team", fate, timeout=60)
    assert result.returncode != 0
    assert text in result.stderr
    if fate == "kill" and slurm.plugin == "pmi2":  # under PMIx, SLURM is quicker than we are
        assert "the meeting cannot finish: rank 1 has died" in result.stderr


def test_a_task_that_fails_before_mpi_starts_ends_the_step(slurm):
    program = EARLY_FAILURE.format(first="", failure="raise OSError('no data')")
    result = slurm.srun(2, "-c", program, timeout=20)
    assert result.returncode != 0
    assert "no data" in result.stderr


def test_a_killed_task_fails_the_calls_to_it(slurm):
    result = slurm.srun(2, VICTIM, "rpc", "kill", timeout=60)
    assert result.returncode != 0
    if slurm.plugin == "pmi2":
        assert re.search(r"WorkerLostError: .*worker1", result.stderr), result.stderr


def test_status_shows_a_stuck_job_on_two_nodes(two_nodes, tmp_path):
    start = [two_nodes.folder / "run", "srun", f"--mpi={two_nodes.plugin}", "-N2", "-n6"]
    with subprocess.Popen(
        [*start, sys.executable, STUCK, tmp_path], stdin=subprocess.DEVNULL
    ) as job:
        try:
            assert is_stuck(tmp_path)
            number = succeeded(two_nodes.run("squeue", "-h", "-t", "R", "-o", "%i")).strip()
            report = two_nodes.run(sys.executable, "-m", "mpirpc", "status", "--job", number)
            check_report(succeeded(report), 6)
            (tmp_path / "go").write_text("x")
            assert job.wait(60) == 0
        finally:
            job.terminate()


def test_breakpoints_reach_the_terminal_of_srun(two_nodes):
    start = [two_nodes.folder / "run", "srun", f"--mpi={two_nodes.plugin}", "-N2", "-n3"]
    with on_terminal([*start, sys.executable, "-c", EVERY_RANK_STOPS]) as terminal:
        assert answer_prompts(terminal, 3) == {0: 0, 1: 11, 2: 22}


def test_breakpoints_with_no_terminal_are_passed_over(two_nodes):
    start = ["srun", f"--mpi={two_nodes.plugin}", "-N2", "-n2", sys.executable]
    result = two_nodes.run(*start, "-c", EVERY_RANK_STOPS)
    succeeded(result)
    assert result.stderr.count("passing over breakpoint()") == 2
