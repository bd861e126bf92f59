"""Under plain `pytest`, starts mpiexec for the tests that are marked with a number of ranks.

Tests that want the same number share one job, whose ranks run this pytest's own command line.
Parent and child talk through a temporary folder: the list of tests goes in, and the merged reports
come out. The parent then shows those reports as if it had run the tests itself.
"""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pytest

from mpirpc._process import launcher
from mpirpc.errors import LaunchError
from mpirpc.testing import _markers

_FOLDER = "MPIRPC_PYTEST_FOLDER"
_folder_key = pytest.StashKey[Path]()
# Options that the child overrides. Most would repeat what the parent has done or will do.
_CHILD_OPTIONS = {
    "with_mpi": True,
    "mpi_strict": False,
    "basetemp": None,
    "xmlpath": None,
    "usepdb": False,
    "trace": False,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "cacheclear": False,
    "numprocesses": 0,
    "color": "no",
}


def become_child(config: pytest.Config) -> None:
    """If another pytest started this one, run only what that one asks for."""
    if folder := os.environ.pop(_FOLDER, None):
        config.stash[_folder_key] = Path(folder)
        files, tests = json.loads(Path(folder, "tests.json").read_text())
        vars(config.option).update(_CHILD_OPTIONS)
        config.args = files
        config.pluginmanager.register(_Selection(tests))


def pass_to_parent(config: pytest.Config, reports: list[pytest.TestReport], rank: int) -> bool:
    """Hand a test's reports to the pytest that started this one. Return False if none did."""
    from mpirpc.testing._merging import pack

    folder = config.stash.get(_folder_key, None)
    if folder is not None and rank == 0:
        with open(folder / "reports.jsonl", "a") as file:
            print(json.dumps([pack(config, report) for report in reports], default=repr), file=file)
    return folder is not None


class _Selection:
    """The plugin of a child, which keeps only the tests that the parent asked for."""

    def __init__(self, tests: list[str]) -> None:
        self._tests = tests

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[name] for name in self._tests if name in by_name]


class Launching:
    """The plugin of a parent. It runs a job when it reaches a test that has no report yet."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports: dict[str, list[pytest.TestReport]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        ranks = _wanted_ranks(item)
        if ranks is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        # The previous test has kept its wider fixtures alive for this one, which runs in another
        # process. So tear down those that the next test does not need.
        item.session._setupstate.teardown_exact(nextitem)
        if item.nodeid not in self._reports:
            later = item.session.items[item.session.items.index(item) + 1 :]
            if hasattr(self._config, "workerinput"):
                later = []  # pytest-xdist may give them to other workers
            self._run([item, *(each for each in later if _wanted_ranks(each) == ranks)], ranks)
        for report in self._reports.pop(item.nodeid):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run(self, items: list[pytest.Item], ranks: int) -> None:
        """Run these tests in a job. Afterwards at least the first of them has reports."""
        from mpirpc.testing._merging import unpack

        with tempfile.TemporaryDirectory() as folder:
            files = list(dict.fromkeys(str(item.path) for item in items))
            tests = [item.nodeid for item in items]
            Path(folder, "tests.json").write_text(json.dumps([files, tests]))
            Path(folder, "reports.jsonl").touch()
            status, output = self._launch(ranks, folder)
            lines = Path(folder, "reports.jsonl").read_text().split("\n")[:-1]
        for line in lines:
            reports = [unpack(self._config, data) for data in json.loads(line)]
            self._reports[reports[0].nodeid] = reports

        # The job ended in the first test that has no report. Those after it get another job.
        unfinished = [item for item in items if item.nodeid not in self._reports]
        if unfinished or status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            item = (unfinished or items[-1:])[0]
            text = f"the job on {ranks} ranks ended with status {status}\n\n{output}"
            keywords: Any = dict.fromkeys(item.keywords, 1)
            self._reports[item.nodeid] = [
                pytest.TestReport(item.nodeid, item.location, keywords, "failed", text, "call"),
                pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, "teardown"),
            ]

    def _launch(self, ranks: int, folder: str) -> tuple[int, str]:
        """Run the job, and return its exit status and its output."""
        config = self._config
        arguments = [*map(str, config.invocation_params.args), f"--rootdir={config.rootpath}"]
        if config.inipath is not None:
            arguments += ["-c", str(config.inipath)]
        environment = {"OMP_NUM_THREADS": "1", **launcher.environment(), _FOLDER: folder}
        try:
            with subprocess.Popen(
                [*launcher.command(ranks), "-m", "pytest", *arguments],
                cwd=config.invocation_params.dir,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as job:
                try:
                    output = job.communicate()[0]
                finally:
                    job.terminate()  # a launcher takes its ranks down with it
        except (LaunchError, OSError) as error:
            return 127, str(error)
        return job.returncode, output.decode(errors="replace").replace("\0", "")


def _wanted_ranks(item: pytest.Item) -> int | None:
    return _markers.ranks(item) or _markers.ranks(item, "min_size")
