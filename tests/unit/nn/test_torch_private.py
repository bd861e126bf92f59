"""The private parts of torch.nn.Module that mpirpc.nn relies on."""

import inspect

import pytest
import torch
from torch import nn

from mpirpc.nn import RemoteModule, _torch_private


@pytest.mark.parametrize("name", ["_save_to_state_dict", "_load_from_state_dict"])
def test_the_overridden_methods_have_torchs_parameters(name):
    ours, torchs = (inspect.signature(getattr(cls, name)) for cls in (RemoteModule, nn.Module))
    assert list(ours.parameters) == list(torchs.parameters)


def test_a_child_saves_its_own_keys_and_is_shown_its_own_metadata():
    class Child(nn.Module):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[f"{prefix}inner.key"] = 1
            destination._metadata[prefix[:-1]] = {"note": 2}

        def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
            self.shown = dict(state_dict), prefix, local_metadata

    parent = nn.Sequential(Child())
    parent.load_state_dict(parent.state_dict(), assign=True)
    metadata = {"note": 2, "assign_to_params_buffers": True}
    assert parent[0].shown == ({"0.inner.key": 1}, "0.", metadata)


def test_a_view_leads_to_its_base():
    base = torch.ones(4)
    assert _torch_private.base_of(base[1:][1:]) is _torch_private.base_of(base) is base


def test_a_modules_tables_have_these_names():
    module = nn.Sequential(nn.BatchNorm1d(1))
    tables = [vars(module[0])[name] for name in _torch_private.TENSOR_TABLES]
    assert [*map(len, tables), len(vars(module)[_torch_private.CHILDREN])] == [2, 3, 1]
    module.register_forward_hook(print, with_kwargs=True), module.register_forward_pre_hook(print)
    module.register_full_backward_hook(print), module.register_full_backward_pre_hook(print)
    assert [len(vars(module)[name]) for name in _torch_private.HOOKS] == [1] * 4
    assert sum(map(len, _torch_private.hook_tables(module).values())) == 5
