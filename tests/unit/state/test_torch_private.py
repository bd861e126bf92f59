"""These fail when torch changes a private name that `_state` uses."""

import torch
from torch import nn

from mpirpc._memory._torch_private import non_persistent_buffers
from mpirpc._state import _torch_private


def test_loading_code_is_found():
    before, after = nn.Linear(1, 1), nn.Linear(1, 1)
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    modules = [before, after, nn.LazyLinear(1), nn.Linear(1, 1), nn.BatchNorm1d(1)]
    assert list(map(_torch_private.has_loading_code, modules)) == [True] * 3 + [False] * 2


def test_versions_are_an_attribute_of_the_state_dict():
    state = nn.BatchNorm1d(1).state_dict()
    assert _torch_private.metadata_of(state) == {"": {"version": 2}}
    del state["num_batches_tracked"]  # which version 1 did not have
    _torch_private.set_metadata(state, {"": {"version": 1}})
    assert not nn.BatchNorm1d(1).load_state_dict(state).missing_keys


def test_sparse_parts_are_not_coalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2, 3], (2,), check_invariants=True)
    assert [part.tolist() for part in _torch_private.sparse_parts(tensor)] == [[[1, 1]], [2, 3]]


def test_the_quick_walks_find_what_torchs_do():
    shared = nn.BatchNorm1d(2)
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ModuleList([shared, None]), shared)
    assert sorted(map(id, _torch_private.modules_in(model))) == sorted(map(id, model.modules()))
    expected = [*model.parameters(), *model.buffers()]
    assert sorted(map(id, _torch_private.tensors_in(model))) == sorted(map(id, expected))
    named = [(prefix[:-1], each) for prefix, each in _torch_private.named_modules_in(model)]
    assert named == list(model.named_modules(remove_duplicate=False))
    assert _torch_private.own_buffers(shared) == dict(shared.named_buffers())


def test_a_rebuilt_module_shares_no_table_with_the_original():
    model = nn.ModuleDict({"inner": nn.ReLU()})
    model.register_buffer("count", torch.ones(1))
    copy = _torch_private.rebuilt(model, nn.ModuleDict, lambda _: nn.Tanh(), torch.zeros_like)
    assert (type(copy["inner"]), copy.count.item()) == (nn.Tanh, 0)
    assert (type(model["inner"]), model.count.item()) == (nn.ReLU, 1)


def test_writes_are_counted_and_non_persistent_buffers_found():
    tensor, module = torch.ones(1), nn.BatchNorm1d(1)
    assert _torch_private.count_of_writes(tensor) + 1 == _torch_private.count_of_writes(
        tensor.neg_()
    )
    module.register_buffer("table", tensor, persistent=False)
    assert non_persistent_buffers(module) == [("table", tensor)]
