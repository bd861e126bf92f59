"""Starts jobs that can outlive a rank."""

import sys

import pytest

from mpirpc._process import launcher
from tests.support.launch import launcher_version, run


def is_available():
    return "Open MPI) 5" in launcher_version()


def mpiexec(ranks, *arguments, **options):
    if not is_available():
        pytest.skip("only Open MPI 5 has ULFM")
    start = [launcher.find_mpiexec(), "--with-ft", "ulfm", "-n", ranks, sys.executable]
    return run([*start, *arguments], **options)
