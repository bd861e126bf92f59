"""`is_lone_tensor` says yes only if a write by anything else could not reach the tensor."""

import numpy as np
import pytest
import torch

from mpirpc._memory.pool import StoragePool
from mpirpc._memory.reach import is_lone_tensor

SIZE = 1 << 16


def judge(function, *keep, pool=None):
    """As a callee does, with one variable for the arguments and one for the result."""
    pool = pool or StoragePool(1 << 20)
    args = (torch.empty(0, dtype=torch.uint8).set_(pool.take(SIZE)).fill_(1),)
    result = function(*args)
    _kept = [each(result, args) for each in keep]
    return is_lone_tensor(result, args, pool)


def itself(tensor):
    return tensor


@pytest.mark.parametrize(
    "function",
    [itself, torch.clone, lambda x: x * torch.ones(1, requires_grad=True)],
    ids=["the argument", "a new tensor", "one with a graph"],
)
def test_a_result_that_nothing_else_has_is_lone(function):
    assert judge(function)


@pytest.mark.parametrize("function", [itself, torch.clone])
@pytest.mark.parametrize(
    "keep",
    [
        lambda result, _: result,
        lambda result, _: result[1:],
        lambda result, _: result.detach(),
        lambda result, _: result.data,
        lambda result, _: result.numpy(),
        lambda result, _: result.untyped_storage(),
        lambda result, _: torch.utils.dlpack.to_dlpack(result),
        lambda result, _: result.share_memory_() is None,
        lambda result, _: setattr(result, "weights", torch.ones(1)),
        lambda result, _: result * torch.ones(1, requires_grad=True),
    ],
)
def test_any_other_way_to_its_memory_or_its_attributes_makes_it_shared(function, keep):
    assert not judge(function, keep)


def test_so_do_kept_arguments_and_foreign_memory():
    array, base = np.ones(SIZE), torch.ones(SIZE)
    assert not judge(itself, lambda _, args: args)
    assert not judge(lambda _: torch.from_numpy(array))
    assert not judge(lambda _: base[1:])
    assert not judge(lambda x: x.to_sparse())
