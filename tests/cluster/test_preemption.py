"""The main example, submitted with the scripts in examples/slurm on two nodes, and requeued."""

import re
import sys
import time

import pytest

from mpirpc._process import launcher
from tests.support.launch import ROOT, mpiexec, succeeded

STEPS = ["--steps", 30, "--sample", 1]


def final_loss(output):
    return re.findall(r"^loss \S+ -> (\S+)$", output, re.MULTILINE)[-1]


def wait_for(condition, log):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


@pytest.fixture(scope="module")
def undisturbed_loss():
    return final_loss(succeeded(mpiexec(2, ROOT / "examples" / "transformer.py", *STEPS)))


@pytest.mark.parametrize(
    ("script", "disturbance"),
    [
        ("mpirun.sbatch", ["scancel", "--batch", "--signal=USR1"]),  # as before the time limit
        ("srun.sbatch", ["scontrol", "requeue"]),  # SIGTERM, as on preemption
    ],
    ids=["time limit", "preemption"],
)
def test_a_requeued_job_ends_with_the_loss_of_an_undisturbed_one(
    two_nodes, tmp_path, undisturbed_loss, script, disturbance
):
    slurm, log = two_nodes, tmp_path / "log"
    log.touch()
    env = {
        "PYTHON": sys.executable,
        "MPIEXEC": launcher.find_mpiexec(),
        "SRUN_MPI": slurm.plugin,
        "CHECKPOINTS": str(tmp_path / "checkpoints"),
    }
    submit = ["sbatch", "--parsable", "--nodes=2", "--output", log]
    submit += [ROOT / "examples" / "slurm" / script, *STEPS]
    job = succeeded(slurm.run(*submit, env=env, cwd=ROOT)).strip()

    def state():
        return succeeded(slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")).strip()

    wait_for(lambda: "training" in log.read_text() or state() == "FAILED", log)
    succeeded(slurm.run(*disturbance, job))
    wait_for(lambda: state() in ("COMPLETED", "FAILED"), log)

    output = log.read_text()
    assert state() == "COMPLETED", output
    (stopped,) = re.findall(r"stopped at step (\d+)", output)
    assert re.findall(r"resumed from step (\d+)", output) == [stopped]
    assert 0 < int(stopped) < STEPS[1]
    assert final_loss(output) == undisturbed_loss
