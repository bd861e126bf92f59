"""Programs, and parts of programs, in which a rank comes to a bad end."""

from pathlib import Path

VICTIM = Path(__file__).with_name("victim.py")
OPENING = """
import atexit, ctypes, os, signal, sys, threading, time
from mpirpc._mpi import library
from mpirpc._mpi.health import diagnosis
from mpirpc._mpi.teams.create import open_subteam, open_team
from mpirpc._mpi.waiting import wait_until
from mpirpc.errors import DeadlineError, WorkerLostError

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

team = open_team("test", timeout=60)
"""
EARLY_FAILURE = """
import os, sys
{first}
import mpirpc

if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
    {failure}
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
"""
