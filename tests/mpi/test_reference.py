"""docs/api.md lists the counts. tests/unit/test_reference.py checks the rest of it."""

import re

import pytest

from tests.support.launch import ROOT


@pytest.mark.mpi
def test_the_reference_has_every_count(rpc):
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(rpc.stats()) <= set(re.findall(r"`(\w+)`", page))
