"""Starts jobs that can outlive a rank."""

import functools
import subprocess
import sys

import pytest

from mpirpc._mpi import launcher
from tests.jobs.launch import run


@functools.cache
def is_available():
    version = subprocess.run([launcher.find_mpiexec(), "--version"], capture_output=True, text=True)
    return "Open MPI) 5" in version.stdout


def mpiexec(ranks, *arguments, **options):
    if not is_available():
        pytest.skip("only Open MPI 5 has ULFM")
    start = [launcher.find_mpiexec(), "--with-ft", "ulfm", "-n", ranks, sys.executable]
    return run([*start, *arguments], **options)
