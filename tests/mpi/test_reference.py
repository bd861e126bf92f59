"""docs/api.md leaves out no public name."""

import dataclasses
import re

import pytest

from tests.support.launch import ROOT


@pytest.mark.mpi
def test_the_reference_has_every_name_field_and_count(rpc):
    modules = (rpc, rpc.autograd, rpc.functions, rpc.nn, rpc.optim)
    names = {name for module in modules for name in module.__all__}
    names |= {name for name in vars(rpc.RRef) if not name.startswith("_")}
    names |= {field.name for field in dataclasses.fields(rpc.Options)} | set(rpc.stats())
    code = re.findall(r"`+([^`]+)`+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    assert not names - set(re.findall(r"\w+", " ".join(code)))
