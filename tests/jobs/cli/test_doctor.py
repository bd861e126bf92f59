import os
import sys

import pytest

from mpirpc._process import launcher
from tests.support.launch import mpiexec, run, succeeded, write_script

DOCTOR = ["-m", "mpirpc", "doctor"]


def test_it_reports_on_a_job_and_tidies_up(tmp_path):
    out = succeeded(mpiexec(2, *DOCTOR, "--checkpoint", tmp_path / "yet" / "to come"))
    rows = {line[:14].strip(): line[14:] for line in out.splitlines()}
    assert out.count("MPI library") == 1
    assert os.path.isfile(rows["loaded from"].split(" (")[0])
    assert (rows["ranks"], rows["thread level"]) == ("2", "MPI_THREAD_MULTIPLE")
    assert "to rank 1 on" in rows["round trip"]
    assert list(tmp_path.iterdir()) == []


def test_it_finds_what_is_wrong_with_one_rank(tmp_path):
    for name, torch in [("a", "raise OSError('no libtorch')"), ("b", "raise OSError('nor here')")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "torch.py").write_text(torch)
    other = tmp_path / "mpiexec"
    other.touch(0o755)
    source = """
        import os, sys
        from mpi4py import MPI
        import mpirpc

        os.chdir("ab"[MPI.COMM_WORLD.rank])
        sys.path.insert(0, os.getcwd())
        os.environ["PATH"] = os.path.dirname(os.getcwd())
        if MPI.COMM_WORLD.rank == 1:
            mpirpc.__version__ = "9.9"
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from mpirpc.cli import doctor

        sys.exit(doctor.main(["--checkpoint", "."]))
    """
    result = mpiexec(2, write_script(tmp_path, source), cwd=tmp_path)
    assert result.returncode == 1
    assert "error: torch cannot be imported on rank 0: OSError: no libtorch" in result.stdout
    assert "9.9 on rank 1" in result.stdout
    assert "error: rank 1 cannot see what rank 0 wrote" in result.stdout
    assert ("rank 1 may use only one core" in result.stdout) == (os.cpu_count() > 1)
    assert (f"hides the MPI of {other}" in result.stdout) == (" wheel)" in result.stdout)


@pytest.mark.parametrize(
    ("env", "text"),
    [
        ({"MPI4PY_LIBMPI": "no-such-library.so"}, "pip install mpich"),
        ({"MPI4PY_RC_THREAD_LEVEL": "funneled"}, "below MPI_THREAD_MULTIPLE"),
        ({"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2"}, f"{launcher.find_mpiexec()} -n 2 "),
    ],
)
def test_it_fails_on_what_cannot_work(env, text):
    result = run([sys.executable, *DOCTOR], env=env)
    assert result.returncode == 1
    assert text in result.stderr
    assert "Traceback" not in result.stderr
