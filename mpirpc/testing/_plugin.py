"""The plugin's options and markers, and its check that the MPI tests were not all skipped.

pytest-mpi skips a test that lacks ranks, so a run that was started wrongly would pass without
testing anything. `_Skips` says so in the summary, and fails a run that was meant to use MPI.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from mpirpc._process import launcher
from mpirpc.errors import LaunchError
from mpirpc.testing import _markers
from mpirpc.testing._launching import Launching, become_child

# Parts of the reasons with which pytest-mpi skips a test. A report has nothing else that tells such
# a skip from the test's own.
_LACK_OF_RANKS = ("need --with-mpi", "MPI processes")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpirpc")
    for name, default, purpose in (
        ("timeout", 300, "seconds that a test may take under MPI before it ends the run"),
        ("grace", 15, "seconds that the other ranks have to finish a test that failed on one"),
    ):
        group.addoption(f"--mpi-{name}", type=float, metavar="SECONDS", help=purpose)
        parser.addini(f"mpi_{name}", purpose, default=str(default))
    group.addoption(
        "--mpi-strict",
        action="store_true",
        help="fail if any MPI test is skipped for lack of ranks, or if none runs",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    become_child(config)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "mpi_timeout(seconds): how long this test may take under MPI",
        "rpc_options(**options): the mpirpc.Options for the `rpc` fixture",
    ):
        config.addinivalue_line("markers", line)
    if not hasattr(config.option, "with_mpi"):
        return  # pytest-mpi is not installed
    config.pluginmanager.register(_Skips(config), "mpirpc-skips")
    launch = launcher.find_launch(os.environ)
    if _markers.is_with_mpi(config):
        from mpirpc.testing._ranks import Ranks

        try:
            config.pluginmanager.register(Ranks(config), "mpirpc-ranks")
        except LaunchError as error:
            raise pytest.UsageError(str(error)) from None
    elif launch is None or (launch.launcher, launch.tasks) == ("srun", 1):
        config.pluginmanager.register(Launching(config), "mpirpc-launching")


class _Skips:
    def __init__(self, config: pytest.Config) -> None:
        self._strict = config.getoption("mpi_strict")
        self._with_mpi = _markers.is_with_mpi(config)
        self._tests: set[str] = set()
        self._ran = 0
        self._lacked_ranks: list[str] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._tests = {item.nodeid for item in session.items if item.get_closest_marker("mpi")}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid not in self._tests:
            return
        if report.skipped and not hasattr(report, "wasxfail"):
            if any(reason in str(report.longrepr) for reason in _LACK_OF_RANKS):
                self._lacked_ranks.append(report.nodeid)
        elif report.when == "call" or report.failed:
            self._ran += 1

    def _complaint(self) -> str | None:
        """Return the line for the summary, or None if all is well."""
        skipped = len(self._lacked_ranks)
        if skipped and not self._ran:
            return f"NO MPI TEST RAN: {skipped} skipped for lack of ranks"
        if self._strict and skipped:
            return f"MPI TESTS SKIPPED FOR LACK OF RANKS: {skipped}"
        return "NO MPI TEST RAN" if self._strict and not self._ran else None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Plain `pytest` may be meant to run only the other tests.
        is_meant = (self._strict or self._with_mpi) and not session.config.option.collectonly
        if self._complaint() and is_meant and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, Any, Any]:
        result = yield
        if complaint := self._complaint():
            terminalreporter.write_sep("!", complaint, red=True, bold=True)
            terminalreporter.write_line("Run them with: mpiexec -n N python -m pytest --with-mpi")
        return result
