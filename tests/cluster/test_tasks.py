"""Isolated tasks on a SLURM of two nodes, and on two hosts."""

import sys

import pytest

from tests.support import isolated_job
from tests.support.launch import succeeded


def test_isolated_tasks_outlive_a_signal_to_the_whole_step(two_nodes, tmp_path):
    start = ["srun", f"--mpi={two_nodes.plugin}", "--nodes=2", "--ntasks=2", sys.executable]
    assert "all is well" in succeeded(two_nodes.run(*start, isolated_job.__file__, tmp_path))


@pytest.mark.any_mpi
def test_isolated_tasks_run_on_another_host(hosts, tmp_path):
    out = succeeded(hosts.mpiexec(1, isolated_job.__file__, tmp_path))
    assert "a child prints" in out and "all is well" in out
