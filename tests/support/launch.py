"""Runs whole jobs as subprocesses."""

import functools
import subprocess
import textwrap
from pathlib import Path

import pytest

from mpirpc._process import launcher

ROOT = Path(__file__).resolve().parents[2]


def run(command, *, timeout=120, env=None, cwd=None):
    """Run a command to its end. A hang fails the test, with the output so far."""
    command = [str(word) for word in command]
    environment = {"OMP_NUM_THREADS": "1", **launcher.environment(), **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=cwd, text=True, **pipes) as job:
        try:
            out, err = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # a launcher takes its ranks down with it
            try:
                out, err = job.communicate(timeout=10)
            finally:
                job.kill()
            pytest.fail(f"{command} hung for {timeout} s\n{out}\n{err}")
    return subprocess.CompletedProcess(command, job.returncode, out, err)


def mpiexec(ranks, *arguments, **options):
    """Run `python ARGUMENTS` on so many ranks."""
    return run([*launcher.command(ranks), *arguments], **options)


@functools.cache
def launcher_version():
    return succeeded(run([launcher.find_mpiexec(), "--version"]))


def write_script(folder, source, name="job.py"):
    script = Path(folder) / name
    script.write_text(textwrap.dedent(source))
    return script


def succeeded(job):
    """The job's standard output, after checking its status."""
    assert job.returncode == 0, f"status {job.returncode}\n{job.stdout}\n{job.stderr}"
    return job.stdout
