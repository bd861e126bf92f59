"""The batch scripts with no scheduler, around a small program. tests/cluster has a real SLURM."""

import os
import signal
import subprocess
import sys

import pytest

from mpirpc._process import launcher
from tests.support.launch import ROOT, write_script

PROGRAM = """
    import os, signal, sys
    from mpirpc._mpi import library

    signal.signal(signal.SIGUSR1, lambda *_: os.write(warn, b"x"))
    warned, warn = os.pipe()
    world = library.start().COMM_WORLD
    world.Barrier()
    if world.rank == 0:
        print("training", *sys.argv[1:], flush=True)
    os.read(warned, 1)
    world.Barrier()
    os.write(1, b"saved\\n")
"""


@pytest.fixture
def disturb(tmp_path):
    """Runs a script, and signals it alone. Gives its output, with what it asked the scheduler."""
    (tmp_path / "examples").mkdir()
    write_script(tmp_path / "examples", PROGRAM, "transformer.py")
    for name in ("scontrol", "qsub"):
        write_script(tmp_path, f'#!/bin/sh\necho {name} "$@" $CHECKPOINTS\n', name).chmod(0o755)
    (tmp_path / "nodes").write_text("localhost\nlocalhost\n")
    environment = launcher.environment() | {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "MPIEXEC": launcher.find_mpiexec(),
    }

    def run(script, number, **variables):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        command = ["bash", ROOT / "examples" / script]
        with subprocess.Popen(
            command, env=environment | variables, cwd=tmp_path, start_new_session=True, **pipes
        ) as job:
            try:
                first = job.stdout.readline()
                if number is not None:
                    job.send_signal(number)
                assert job.wait(60) == 0
            finally:
                if job.poll() is None:
                    os.killpg(job.pid, signal.SIGTERM)
            return (first + job.stdout.read()).splitlines()

    return run


@pytest.mark.parametrize(
    ("number", "request_"), [(signal.SIGTERM, []), (signal.SIGUSR1, ["scontrol requeue 7"])]
)
def test_a_signal_to_the_slurm_script_alone_makes_the_ranks_save(disturb, number, request_):
    slurm = {"SLURM_NTASKS": "2", "SLURM_CPUS_PER_TASK": "1", "SLURM_JOB_ID": "7"}
    lines = disturb("slurm/mpirun.sbatch", number, **slurm)
    assert lines == ["training --checkpoint checkpoints/7", "saved", "saved", *request_]


def test_the_pbs_script_saves_in_time_and_submits_itself_again(disturb, tmp_path):
    # Its clock runs from its start, so its launcher here passes the signal on once all are ready.
    patient = f"""#!/bin/bash
        trap 'warned=1' USR1
        mkfifo output
        {launcher.find_mpiexec()} "$@" >output &
        exec <output
        read -r line && echo "$line"
        until [ -n "$warned" ]; do sleep 0.1; done
        kill -USR1 $! && cat && wait $!
    """
    (tmp_path / "patient").write_text(patient)
    (tmp_path / "patient").chmod(0o755)
    pbs = {"PBS_O_WORKDIR": str(tmp_path), "PBS_NODEFILE": "nodes", "PBS_JOBID": "7"}
    ours = {"SECONDS_TO_TRAIN": "2", "ARGUMENTS": "--steps 9", "MPIEXEC": "patient"}
    *lines, again = disturb("pbs/mpiexec.pbs", None, **pbs, **ours)
    assert lines == ["training --checkpoint checkpoints/7 --steps 9", "saved", "saved"]
    assert again.startswith("qsub -v ") and again.endswith("pbs/mpiexec.pbs checkpoints/7")
