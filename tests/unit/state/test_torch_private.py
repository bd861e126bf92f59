"""These fail when torch changes a private name that `_state` uses."""

import torch
from torch import nn

from mpirpc._state import _torch_private


def test_loading_code_is_found():
    before, after = nn.Linear(1, 1), nn.Linear(1, 1)
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    modules = [before, after, nn.LazyLinear(1), nn.Linear(1, 1), nn.BatchNorm1d(1)]
    assert list(map(_torch_private.has_loading_code, modules)) == [True] * 3 + [False] * 2


def test_versions_are_an_attribute_of_the_state_dict():
    state = nn.BatchNorm1d(1).state_dict()
    assert _torch_private.versions_in(state) == {"": {"version": 2}}
    del state["num_batches_tracked"]  # which version 1 did not have
    _torch_private.set_versions(state, {"": {"version": 1}})
    assert not nn.BatchNorm1d(1).load_state_dict(state).missing_keys


def test_sparse_parts_are_not_coalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2, 3], (2,), check_invariants=True)
    assert [part.tolist() for part in _torch_private.sparse_parts(tensor)] == [[[1, 1]], [2, 3]]
