"""The plugin for `--with-mpi`: every rank runs each test, and rank 0 prints one report.

After collection and after each test, the ranks exchange their results over a `Link`. That keeps
them at the same test, and gives each the same merged report, so that all make the same decisions,
such as stopping for `-x`.
"""

from __future__ import annotations

import math
import os
from collections.abc import Generator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from mpirpc._mpi import library
from mpirpc.testing import _launching, _markers, _merging
from mpirpc.testing._link import Link

_END = "the end of the run"


class Ranks:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._grace = _markers.seconds(config, "mpi_grace")
        self._timeout = _markers.seconds(config, "mpi_timeout")
        self.link = Link()
        self._collection_errors: list[pytest.CollectReport] = []
        self._subtest_failures: list[pytest.TestReport] | None = None  # None between tests
        for plugin in config.pluginmanager.get_plugins():
            if type(plugin).__module__ == "pytest_mpi":
                vars(plugin)["_is_testing_mpi"] = False  # or it prints a page of MPI's settings
        if self.link.rank > 0:
            self._fall_silent()

    def _fall_silent(self) -> None:
        """Send this rank's terminal output and JUnit file nowhere, since rank 0 writes them."""
        plugins = self._config.pluginmanager
        if reporter := plugins.unregister(name="terminalreporter"):
            nowhere = open(os.devnull, "w")  # noqa: SIM115
            self._config.add_cleanup(nowhere.close)
            plugins.register(type(reporter)(self._config, nowhere), "terminalreporter")
        for plugin in plugins.get_plugins():
            if type(plugin).__name__ == "LogXML":
                plugin.logfile = os.devnull

    def pytest_report_header(self) -> str:
        return f"mpirpc: {self.link.size} ranks on {library.describe()}"

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report)

    def pytest_sessionstart(self) -> None:
        self.link.begin("collection", max(self._timeout, 600))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        mine = [item.nodeid for item in session.items]
        errors = {report.nodeid: report.longreprtext for report in self._collection_errors}
        collected = self.link.exchange("collection", (mine, errors))
        first, errors_of_first = collected[0]
        for rank, (tests, errors) in enumerate(collected):
            for name in errors.keys() - errors_of_first.keys():
                raise session.Interrupted(f"rank {rank} could not collect {name}:\n{errors[name]}")
            if tests != first and not errors_of_first:
                pairs = zip([*first, None], [*tests, None], strict=False)
                ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
                raise session.Interrupted(
                    f"ranks must collect the same tests in the same order, but rank 0 has {ours} "
                    f"where rank {rank} has {theirs}. Is a parameter from a set, or the rank?"
                )
        if errors_of_first and any(tests != first or not errors for tests, errors in collected):
            raise session.Interrupted("errors during collection")
        try:
            return (yield)
        finally:
            if self._subtest_failures is None:  # otherwise this rank alone has left a test early
                self.link.earlier_failures.clear()
                self.link.begin(_END, max(self._timeout, 600))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        wanted = _markers.ranks(item)
        if wanted not in (None, self.link.size):
            pytest.skip(f"needs {wanted} MPI processes, and there are {self.link.size}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        config, hook = self._config, item.ihook
        is_debugged = config.getoption("usepdb", False) or config.getoption("trace", False)
        timeout = _markers.seconds(config, "mpi_timeout", item)
        self._grace = math.inf if is_debugged else _markers.seconds(config, "mpi_grace")
        self.link.begin(item.nodeid, math.inf if is_debugged else timeout)
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        failures: list[pytest.TestReport] = []
        self._subtest_failures = failures
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        self._subtest_failures = None
        packed = [_merging.pack(config, report) for report in (*reports, *failures)]
        by_rank = self.link.exchange(item.nodeid, packed)
        merged = _merging.merge([[_merging.unpack(config, r) for r in each] for each in by_rank])
        is_child = _launching.pass_to_parent(config, merged, self.link.rank)
        for report in merged:
            if report.failed and not is_child:
                title = f" {item.nodeid} ".center(80, "_")
                self.link.earlier_failures.append(f"{title}\n\n{report.longreprtext}")
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A report that comes while a test runs is a subtest's. Rank 0 prints its own, and the other
        # ranks' failures go into the test's merged report.
        if self._subtest_failures is not None and report.failed and self.link.rank > 0:
            self._subtest_failures.append(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo is None:  # a strict xfail, whose test raised nothing
            report.passed_unexpectedly = True
        if report.failed or (report.skipped and hasattr(report, "wasxfail")):
            failure = _merging.describe_failures({self.link.rank: report})
            output = "".join(f"\n--- {title} ---\n{text}" for title, text in report.sections)
            self.link.fail(failure + output, self._grace)
        return report

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.link.fail(f"rank {self.link.rank}: {excinfo.exconly()}", self._grace)

    def pytest_internalerror(self, excrepr: object) -> None:
        self.link.fail(f"rank {self.link.rank}: {excrepr}", self._grace)

    def pytest_unconfigure(self) -> None:
        # A rank that exits with a failure ends the job, so all wait for rank 0 to print its report.
        self.link.exchange(_END)
        self.link.close()
        library.exit_together()
