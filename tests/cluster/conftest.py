"""A real SLURM, and two hosts. `scripts/mpirun_tests.sh --cluster` runs these tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mpirpc._process import launcher
from tests.support.launch import launcher_version, run, succeeded

HERE = Path(__file__).parent
PACKAGES = "slurmctld slurmd slurm-client munge libpmix-dev iproute2"
SLURM = ("slurmctld", "slurmd", "srun", "munged", "ip")


def pytest_collection_modifyitems(config, items):
    if not any(Path(name.split("::")[0]).resolve().is_relative_to(HERE) for name in config.args):
        for item in items:
            if item.path.is_relative_to(HERE):
                item.add_marker(pytest.mark.skip(reason="run scripts/mpirun_tests.sh --cluster"))


def rig(script, *programs, on=()):
    missing = [program for program in programs if shutil.which(program) is None]
    if os.geteuid() != 0 or missing:
        pytest.fail(f"these tests need root, and: apt-get install {PACKAGES}", pytrace=False)
    folder = subprocess.check_output([HERE / script, "up", *on], text=True).strip()
    yield Path(folder)
    subprocess.run([HERE / script, "down", folder], check=True)


@pytest.fixture(scope="session")
def is_open_mpi():
    return "HYDRA" not in launcher_version()


class Slurm:
    def __init__(self, folder, plugin):
        self.folder = folder
        self.plugin = plugin  # the right value for `srun --mpi=`

    def run(self, *command, **options):
        return run([self.folder / "run", *command], **options)

    def srun(self, tasks, *arguments, plugin=None, **options):
        start = ["srun", f"--mpi={plugin or self.plugin}", "-n", tasks, sys.executable]
        return self.run(*start, *arguments, **options)


class Hosts:
    def __init__(self, folder, is_open_mpi):
        self.folder = folder
        self.is_open_mpi = is_open_mpi

    def mpiexec(self, each, *arguments, launch_options=(), **options):
        return run([*self.command(each, launch_options), *arguments], **options)

    def command(self, each, launch_options=()):
        """The start of a command that runs Python on so many ranks of each host."""
        rsh, places = self.folder / "rsh", f"10.77.0.1:{each},10.77.0.2:{each}"
        if self.is_open_mpi:
            where = [
                "--mca",
                "plm_rsh_agent",
                rsh,
                "--host",
                places,
                "--map-by",
                f"ppr:{each}:node",
            ]
        else:
            where = ["-launcher", "rsh", "-launcher-exec", rsh, "-iface", "eth0", "-hosts", places]
        start = [self.folder / "on", 1, launcher.find_mpiexec(), *where, *launch_options]
        return [*map(str, [*start, "-n", 2 * each, sys.executable])]

    def bytes_received(self):
        return int(succeeded(run([self.folder / "bytes"])))


@pytest.fixture(scope="session")
def slurm(is_open_mpi):
    for folder in rig("slurm.sh", *SLURM):
        yield Slurm(folder, "pmix" if is_open_mpi else "pmi2")


@pytest.fixture(scope="session")
def hosts(is_open_mpi):
    for folder in rig("hosts.sh", "ip", "unshare"):
        yield Hosts(folder, is_open_mpi)


@pytest.fixture(scope="session")
def two_nodes(hosts, is_open_mpi):
    for folder in rig("slurm.sh", *SLURM, on=[hosts.folder]):
        yield Slurm(folder, "pmix" if is_open_mpi else "pmi2")
