"""Every rank can work out every rank's input, and so the right answer, without communicating."""

import functools

import pytest
import torch
from torch.distributed import ReduceOp

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [*FLOATS, *INTEGERS, *COMPLEX]

on_devices = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)

# For the backend's tests. With a radix of 2, three ranks or more relay each other's blocks.
direct_and_relayed = pytest.mark.parametrize("radix", [None, 2])

_PAIRWISE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def values(seed, shape, dtype=torch.float32):
    """Small whole numbers for floats, so that the order of a sum is of no matter."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_complex:
        return torch.view_as_complex(values(seed, (*shape, 2), dtype.to_real()))
    low, high = (0, 2) if dtype == torch.bool else (-3, 4)
    if dtype in INTEGERS and dtype != torch.bool:
        low, high = -120, 120  # enough for narrow integers to overflow
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def ops_for(dtype):
    count = 2 if dtype.is_complex else 5 if dtype.is_floating_point else 8
    return [(name, getattr(ReduceOp, name)) for name in list(_PAIRWISE)[:count]]


def reduced(name, tensors):
    dtype = tensors[0].dtype
    if name == "AVG" and dtype in INTEGERS:
        total = sum(each.long() for each in tensors)
        return total.div(len(tensors), rounding_mode="trunc").to(dtype)
    total = functools.reduce(_PAIRWISE[name], tensors)
    return total / len(tensors) if name == "AVG" else total


def strided(tensor):
    """The same values, with a gap after each."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def same(actual, expected, what=""):
    assert actual.dtype == expected.dtype, what
    assert torch.equal(actual.cpu(), expected), f"{what}: {actual} is not {expected}"
