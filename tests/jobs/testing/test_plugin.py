"""The pytest plugin, as a user meets it."""

import re
import sys
import xml.etree.ElementTree as ET

import pytest

from tests.support.launch import ROOT, mpiexec, run, succeeded, write_script

pytestmark = pytest.mark.any_mpi

PYTEST = ["-m", "pytest", "-p", "mpirpc.testing", "-p", "no:hypothesispytest", "--color=no", "-ra"]
OPENING = """
    import ctypes, os, threading
    import pytest

    def world():
        from mpi4py import MPI
        return MPI.COMM_WORLD
"""


def on_two_ranks(folder, source, *options):
    write_script(folder, OPENING + source, "test_user.py")
    return mpiexec(2, *PYTEST, "--with-mpi", *options, cwd=folder, timeout=90)


def plain(folder, source, *options):
    write_script(folder, OPENING + source, "test_user.py")
    return run([sys.executable, *PYTEST, *options], cwd=folder, timeout=90)


def test_all_ranks_make_one_report(tmp_path):
    source = """
    @pytest.fixture
    def broken_teardown():
        yield
        assert world().rank == 0, "in teardown"

    def test_passes(): assert world().allreduce(1) == 2
    def test_fails_on_one():
        print("said by", world().rank)
        assert world().rank == 0, "only on one"
    def test_fails_on_both(): raise OSError("the same on both")
    def test_teardown(broken_teardown): pass
    def test_skips_on_one():
        if world().rank == 0: pytest.skip("not here")
    def test_skips(): pytest.skip("nowhere")
    @pytest.mark.xfail(strict=True)
    def test_expected_on_one(): assert world().rank == 0
    """
    result = on_two_ranks(tmp_path, source, "--junitxml=report.xml")
    assert result.returncode == 1
    assert re.findall(r"= (.*) in [\d.]+s", result.stdout) == [
        "2 failed, 3 passed, 1 skipped, 1 xfailed, 1 error"
    ]
    assert "rank 1: AssertionError: only on one" in result.stdout
    assert "ranks 0, 1: OSError" in result.stdout
    assert re.search(r"\(rank 1\) -+\nsaid by 1", result.stdout)
    assert ET.parse(tmp_path / "report.xml").find("testsuite").get("failures") == "2"
    assert "ending the job" not in result.stderr


def test_a_failure_before_a_collective_ends_the_run_with_every_traceback(tmp_path):
    source = """
    def test_earlier(): assert world().rank == 1, "an earlier failure"
    def test_stuck():
        assert world().rank == 0, "the cause"
        world().Barrier()
    """
    result = on_two_ranks(tmp_path, source, "--mpi-grace=1")
    assert result.returncode != 0
    assert "rank 0: AssertionError: an earlier failure" in result.stdout
    assert "rank 1: AssertionError: the cause" in result.stdout
    assert "in test_stuck\n      world().Barrier()" in result.stdout


def test_a_hang_ends_the_run_with_one_report_of_the_stacks(tmp_path):
    source = """
    @pytest.mark.mpi_timeout(2)
    def test_hangs():
        if world().rank == 1:
            threading.Event().wait()
        world().Barrier()
    """
    result = on_two_ranks(tmp_path, source)
    assert result.returncode != 0
    assert result.stdout.count("test_hangs took longer than mpi_timeout (2 s)") == 1
    assert re.search(r"rank 1, MainThread:\n(.+\n)+? +threading.Event\(\).wait", result.stdout)


def test_ranks_that_collect_different_tests_are_told_so(tmp_path):
    source = """
    @pytest.mark.parametrize("x", [world().rank])
    def test_it(x): world().Barrier()
    """
    result = on_two_ranks(tmp_path, source)
    assert result.returncode != 0
    assert "rank 0 has test_user.py::test_it[0] where rank 1 has" in result.stdout


def test_a_rank_that_leaves_the_run_ends_it(tmp_path):
    source = """
    def test_leaves():
        if world().rank == 1: pytest.exit("had enough")
    """
    result = on_two_ranks(tmp_path, source)
    assert result.returncode != 0
    assert "rank 1: _pytest.outcomes.Exit: had enough" in result.stdout


def test_a_run_that_skips_every_mpi_test_fails_loudly(tmp_path):
    source = """
    @pytest.mark.mpi(min_size=3)
    def test_three(): pass
    @pytest.mark.mpi(ranks=1)
    def test_one(): pass
    """
    result = on_two_ranks(tmp_path, source)
    assert result.returncode == 1
    assert "NO MPI TEST RAN: 2 skipped for lack of ranks" in result.stdout


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--mpi-strict"], 1)])
def test_plain_pytest_loads_no_torch_or_mpi_and_says_what_it_skipped(tmp_path, options, status):
    source = """
    import sys
    def test_light(): assert not {"torch", "mpi4py.MPI"} & set(sys.modules)
    @pytest.mark.mpi
    def test_any_number(): pass
    """
    result = plain(tmp_path, source, *options)
    assert result.returncode == status
    assert "NO MPI TEST RAN" in result.stdout
    assert "1 passed, 1 skipped" in result.stdout


def test_plain_pytest_starts_mpiexec_and_carries_on_after_a_crash(tmp_path):
    source = """
    @pytest.fixture(scope="module")
    def pid(): return os.getpid()
    def test_here(pid): assert pid == os.getpid()
    @pytest.mark.mpi(ranks=2)
    @pytest.mark.parametrize("text", ["a b", "$(c)::[d]"])
    def test_two(text): assert world().allreduce(1) == 2
    @pytest.mark.mpi(min_size=3)
    def test_three(): assert world().rank < 2, "the last of three"
    @pytest.mark.mpi(ranks=2)
    def test_crashes(): ctypes.string_at(0) if world().rank else world().Barrier()
    @pytest.mark.mpi(ranks=2)
    def test_later(): assert world().size == 2
    @pytest.mark.mpi(ranks=2)
    def test_deselected(): assert False
    """
    result = plain(tmp_path, source, "-k", "not deselected")
    assert result.returncode == 1
    assert "2 failed, 4 passed, 1 deselected" in result.stdout
    assert "rank 2: AssertionError: the last of three" in result.stdout
    assert "the job on 2 ranks ended" in result.stdout
    assert "Segmentation fault" in result.stdout


def test_the_rpc_fixture_takes_options_and_fails_on_leaks(tmp_path):
    source = """
    import time
    kept = []

    @pytest.mark.rpc_options(rpc_timeout=0.05)
    def test_options(rpc):
        with pytest.raises(TimeoutError):
            rpc.rpc_sync(1 - world().rank, time.sleep, args=(1.5,))
    def test_garbage_is_no_leak(rpc):
        cycle = [rpc.remote(0, abs, args=(-1,))]
        cycle.append(cycle)
    def test_leaks(rpc):
        if world().rank == 1:
            kept.append(rpc.remote(0, abs, args=(-1,)))
    """
    result = on_two_ranks(tmp_path, source)
    assert "3 passed, 1 error" in result.stdout, result.stdout
    assert "test_leaks" in result.stdout
    assert "rank 1: Failed: the test left behind: leaked_rrefs=1" in result.stdout


def test_the_script_refuses_an_unknown_stage():
    script = ROOT / "scripts" / "mpirun_tests.sh"
    result = run([script, "--everything"])
    assert result.returncode == 2
    assert "unknown option '--everything'" in result.stderr
    assert "--cluster" in succeeded(run([script, "--help"]))
