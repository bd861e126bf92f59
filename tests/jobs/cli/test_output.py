"""`mpirpc run --label` and `--log-dir`, in jobs that end badly."""

import sys

from tests.support.launch import run, write_script

PROGRAM = """
    import ctypes, os, sys
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    print("one", world.rank, end=" ")
    print("line\\nand é")
    os.system("echo child")
    os.write(2, b"native\\n")
    world.Barrier()
    if world.rank == 1:
        exec(sys.argv[1])
    world.Barrier()
"""


def job(folder, option, failure):
    script = write_script(folder, PROGRAM)
    return run([sys.executable, "-m", "mpirpc", "run", "-n", 2, option, script, failure])


def lines_of(rank):
    return [f"one {rank} line", "and é", "child"]


def test_every_line_has_its_rank_up_to_a_crash(tmp_path):
    result = job(tmp_path, "--label", "ctypes.string_at(0)")
    assert result.returncode != 0
    for rank in (0, 1):
        label = f"[{rank}] "
        own = [line[4:] for line in result.stdout.splitlines() if line.startswith(label)]
        assert own == lines_of(rank)
        assert f"{label}native\n" in result.stderr
    assert "[1] Fatal Python error: Segmentation fault" in result.stderr


def test_each_rank_adds_to_its_own_log_and_a_failure_names_it(tmp_path):
    logs = tmp_path / "my logs"
    logs.mkdir()
    (logs / "rank-0.log").write_text("earlier\n")
    result = job(tmp_path, f"--log-dir={logs}", "raise KeyError('the fault')")
    assert result.returncode != 0 and "child" not in result.stdout
    assert f"Its output is in {logs / 'rank-1.log'}" in result.stderr
    assert (logs / "rank-0.log").read_text().splitlines()[:5] == ["earlier", *lines_of(0), "native"]
    assert "KeyError: 'the fault'" in (logs / "rank-1.log").read_text()


def test_a_crash_names_the_log_that_has_its_stack(tmp_path):
    (tmp_path / "rank-0.log").write_text("Fatal Python error: before a requeue\n")
    result = job(tmp_path, f"--log-dir={tmp_path}", "ctypes.string_at(0)")
    log = tmp_path / "rank-1.log"
    assert result.returncode != 0 and "in string_at" in log.read_text()
    assert [line for line in result.stderr.splitlines() if line.startswith("mpirpc")] == [
        f"mpirpc: rank 1 crashed: Segmentation fault. Its output is in {log}"
    ]
