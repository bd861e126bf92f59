import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import ReduceOp

from mpirpc._memory.views import bytes_of
from mpirpc.distributed._reductions import reducer_for


def fold(op, parts):
    result = torch.empty_like(parts[0])
    reducer = reducer_for(ReduceOp(op), result.dtype)
    reducer.fold(bytes_of(result), [*map(bytes_of, parts)], len(parts))
    return result


@given(st.data(), st.sampled_from([torch.int8, torch.uint8, torch.int32, torch.int64]))
def test_an_integer_mean_is_exact_and_rounds_toward_zero(data, dtype):
    limits = torch.iinfo(dtype)
    numbers = data.draw(st.lists(st.integers(limits.min, limits.max), min_size=1, max_size=300))
    mean = fold(ReduceOp.AVG, [torch.tensor([each], dtype=dtype) for each in numbers])
    assert mean.item() == math.trunc(Fraction(sum(numbers), len(numbers)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_narrow_floats_are_rounded_once(dtype):
    parts = list(torch.rand(9, 70_000, generator=torch.manual_seed(0)).to(dtype))
    expected = sum(each.float() for each in parts).to(dtype)
    assert torch.equal(fold(ReduceOp.SUM, parts).float(), expected.float())


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(ReduceOp.BOR, torch.bfloat16), (ReduceOp.MAX, torch.complex64), (ReduceOp.SUM, torch.qint8)],
)
def test_a_reduction_without_a_meaning_is_refused(op, dtype):
    with pytest.raises(ValueError, match=f"ReduceOp.{op.name} with {dtype}"):
        reducer_for(ReduceOp(op), dtype)
