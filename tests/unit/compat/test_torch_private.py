"""Fails, naming the name, when torch changes something that compat reads or replaces."""

import importlib

import pytest
import torch

from mpirpc.compat import _names, _script, _torch_private


@pytest.mark.parametrize("module", _names.REPLACEMENTS)
def test_torch_has_every_name_that_is_replaced(module):
    assert not _names.REPLACEMENTS[module].keys() - vars(importlib.import_module(module)).keys()


@pytest.mark.parametrize("package", _names.ON_IMPORT)
def test_torch_keeps_its_classes_where_they_are_replaced(package):
    home, _, names = _names.ON_IMPORT[package]
    module = importlib.import_module(f"{package}.{home}")
    assert {getattr(module, name).__module__ for name in names} == {module.__name__}


def test_spawn_calls_start_processes_by_its_global_name(monkeypatch):
    module = importlib.import_module("torch.multiprocessing.spawn")
    monkeypatch.setattr(module, "start_processes", lambda *args, **kwargs: "replaced")
    assert torch.multiprocessing.spawn(print) == "replaced"


def test_torchs_pickler_and_all_gather_keep_their_state_where_it_is_looked_for():
    assert _torch_private.active_pickler() is _torch_private.standard_pickler
    assert torch.Tensor in _torch_private.reducers_of(_torch_private.standard_pickler)
    assert set() == torch.distributed.rpc.api._ALL_WORKER_NAMES
    _torch_private.forget_gathers()


def test_a_scripted_function_is_found_by_name_with_its_original():
    def double(x):
        return 2 * x

    found = _torch_private.find_script_function(torch.jit.script(double).qualified_name)
    assert found(torch.ones(1)) == 2
    assert _torch_private.python_original(found) is double
    assert _torch_private.find_script_function("__torch__.no_such_function") is None


def test_rpc_is_seen_in_compiled_code_but_not_in_its_strings():
    def fetch(rref: torch.distributed.rpc.RRef[int]) -> int:
        return rref.to_here()

    def speak() -> str:
        return "RRef[int] prim::rpc_sync"

    assert _script._uses_rpc(torch.jit.script(fetch))
    assert not _script._uses_rpc(torch.jit.script(speak))
