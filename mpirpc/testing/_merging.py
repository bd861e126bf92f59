"""Makes one report of a test out of the reports of all ranks, and packs reports for sending."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from mpirpc._text import name_ranks


def pack(config: pytest.Config, report: pytest.TestReport) -> Any:
    return config.hook.pytest_report_to_serializable(config=config, report=report)


def unpack(config: pytest.Config, data: Any) -> pytest.TestReport:
    report = config.hook.pytest_report_from_serializable(config=config, data=data)
    if isinstance(report.longrepr, list):  # JSON has no tuples
        report.longrepr = tuple(report.longrepr)
    return report


def merge(by_rank: Sequence[Sequence[pytest.TestReport]]) -> list[pytest.TestReport]:
    """Return one report for each phase. It fails if any rank failed, and skips if all skipped."""
    merged: list[pytest.TestReport] = []
    for when in ("setup", "call", "teardown"):
        phase = {
            rank: report
            for rank, reports in enumerate(by_rank)
            for report in sorted(reports, key=lambda report: report.failed)
            if report.when == when
        }
        if phase:
            report = _merge_phase(phase)
            if when != "call" or report.failed or merged[0].passed:
                merged.append(report)
    return merged


def describe_failures(failures: Mapping[int, Any]) -> str:
    """Return the tracebacks of these ranks' reports. Ranks that failed alike share one."""
    alike: dict[str, list[int]] = {}
    for rank, report in failures.items():
        alike.setdefault(report.longreprtext, []).append(rank)
    first = next(iter(alike.values()))
    crash = getattr(failures[first[0]].longrepr, "reprcrash", None)
    if crash is None:
        return "\n\n".join(f"{name_ranks(ranks)}: {text}" for text, ranks in alike.items())
    # pytest's summary shows the first line.
    headline = f"{name_ranks(first)}: " + crash.message.partition("\n")[0]
    parts = [f"[{name_ranks(ranks)}]\n{text}" for text, ranks in alike.items()]
    return "\n\n".join([headline, *parts])


def _merge_phase(phase: Mapping[int, pytest.TestReport]) -> pytest.TestReport:
    expected = [r for r in phase.values() if r.skipped and hasattr(r, "wasxfail")]
    failures = {
        rank: report
        for rank, report in phase.items()
        # A test that is expected to fail need not fail on every rank.
        if report.failed and not (expected and getattr(report, "passed_unexpectedly", False))
    }
    passed = [report for report in phase.values() if report.passed]
    # Start from the most telling report: a failure, an expected failure, a pass, or else a skip.
    merged = copy.copy([*failures.values(), *expected, *passed, *phase.values()][0])
    if failures:
        merged.longrepr = describe_failures(failures)
    merged.duration = max(report.duration for report in phase.values())
    merged.sections = [
        (f"{title} (rank {rank})", text)
        for rank, report in phase.items()
        for title, text in report.sections
    ]
    return merged
