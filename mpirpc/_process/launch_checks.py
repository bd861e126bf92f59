"""Tells a launcher that does not fit the MPI library, from what it left in the environment.

Such a pair either crashes inside MPI_Init, or runs every task as a job of one rank.
"""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

ALLOW_SINGLE = "MPIRPC_SINGLE_RANK"


class Library(NamedTuple):
    vendor: str
    version: tuple[int, ...]
    description: str

    def __str__(self) -> str:
        return f"{self.vendor} {'.'.join(map(str, self.version))}"

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"

    @property
    def lacks_pmix(self) -> bool:
        """MPICH shows how it was configured. Of other libraries we cannot tell."""
        text = self.description.lower()
        return self.vendor == "MPICH" and "mpich configure" in text and "pmix" not in text


class Launch(NamedTuple):
    launcher: str
    tasks: int


_SRUN = "srun"
_OPEN_MPI = "Open MPI's mpiexec"
_HYDRA = "MPICH's mpiexec"
_TORCHRUN = "torchrun"


def find_launch(environment: Mapping[str, str]) -> Launch | None:
    """Who started this process, and how many like it."""

    def count(name: str) -> int:
        text = environment.get(name, "")
        return int(text) if text.isdigit() else 1

    # In a SLURM job mpiexec starts its daemons with srun, so its own variables come first.
    if "TORCHELASTIC_RUN_ID" in environment and count("WORLD_SIZE") > 1:
        return Launch(_TORCHRUN, count("WORLD_SIZE"))
    if "OMPI_COMM_WORLD_SIZE" in environment:
        return Launch(_OPEN_MPI, count("OMPI_COMM_WORLD_SIZE"))
    by_srun = "SLURM_STEP_NUM_TASKS" in environment
    if "PMI_SIZE" in environment and ("MPI_LOCALNRANKS" in environment or not by_srun):
        return Launch(_HYDRA, count("PMI_SIZE"))
    return Launch(_SRUN, count("SLURM_STEP_NUM_TASKS")) if by_srun else None


def before_init(library: Library, environment: Mapping[str, str], mpiexec: str) -> str | None:
    """What is wrong, if MPI_Init would crash. `mpiexec` is the library's own."""
    launch = find_launch(environment)
    if launch is None:
        return None
    has_pmix = "PMIX_RANK" in environment
    if library.lacks_pmix and has_pmix and "PMI_RANK" not in environment:
        return _misfit(library, launch, mpiexec, "which cannot start under it")
    # Open MPI 4 speaks PMI-2 only if it was built to, and 5 never does.
    is_old = library.is_open_mpi and library.version < (5,)
    is_direct = launch.launcher == _SRUN and not has_pmix and "FLUX_JOB_ID" not in environment
    if is_old and is_direct and ("PMI_RANK" not in environment or _lacks_pmi(library, mpiexec)):
        return _misfit(library, launch, mpiexec, "which cannot start under it")
    return None


def _lacks_pmi(library: Library, mpiexec: str) -> bool:
    """Whether this Open MPI's own `ompi_info` lists its ways to start, with no PMI among them."""
    try:
        listing = subprocess.check_output([Path(mpiexec).with_name("ompi_info")], timeout=20)
    except (OSError, subprocess.SubprocessError):
        return False
    version = ".".join(map(str, library.version))
    pattern = rf"MCA pmix: (\w+) .*Component v{re.escape(version)}\)"
    components = set(re.findall(pattern, listing.decode(errors="replace")))
    return bool(components) and components.isdisjoint({"s1", "s2", "cray"})


def after_init(
    library: Library, environment: Mapping[str, str], mpiexec: str, size: int
) -> str | None:
    """What is wrong, if the tasks did not find each other."""
    launch = find_launch(environment)
    if launch is None or launch.tasks == 1 or size > 1 or environment.get(ALLOW_SINGLE) == "1":
        return None
    problem = _misfit(library, launch, mpiexec, "which sees each as a job of one rank")
    return f"{problem}\nIf the tasks are meant to be independent, set {ALLOW_SINGLE}=1."


def srun_option(library: Library) -> str:
    return "--mpi=pmi2" if library.lacks_pmix or "Intel" in library.vendor else "--mpi=pmix"


def _misfit(library: Library, launch: Launch, mpiexec: str, outcome: str) -> str:
    if launch.launcher == _SRUN:
        start = ["srun", srun_option(library), "-K"]
        note = "\n(`srun --mpi=list` shows what this SLURM offers; mpiexec also works in a job.)"
    else:
        start, note = [mpiexec], ""
    line = shlex.join([*start, "-n", str(launch.tasks), sys.executable, *sys.orig_argv[1:]])
    return (
        f"{launch.launcher} started {launch.tasks} tasks in a way that does not fit {library}, "
        f"{outcome}. Use:\n    {line}{note}"
    )
