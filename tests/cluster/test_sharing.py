"""Shared values, names and isolated actors on two hosts."""

import sys

import pytest

from tests.support.launch import ROOT, succeeded
from tests.support.sharing import BYTES

PROGRAM = ROOT / "tests" / "support" / "sharing.py"


def test_a_value_crosses_to_the_other_host_once(hosts):
    before = hosts.bytes_received()
    assert "one copy on each of 2 hosts" in succeeded(hosts.mpiexec(2, PROGRAM))
    assert BYTES < hosts.bytes_received() - before < 1.1 * BYTES


@pytest.mark.any_mpi
def test_under_slurm(two_nodes):
    job = two_nodes.run(
        "srun", f"--mpi={two_nodes.plugin}", "-N", 2, "-n", 3, sys.executable, PROGRAM
    )
    assert "one copy on each of 2 hosts" in succeeded(job)
