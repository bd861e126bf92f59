"""What each ReduceOp does to each dtype.

The arithmetic is NumPy's where it has the dtype: it starts no threads beside those of the rank's
own compute, and autograd does not see it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch.distributed import ReduceOp

_FUNCTIONS = {
    "SUM": "add",
    "AVG": "add",
    "PREMUL_SUM": "add",
    "PRODUCT": "multiply",
    "MIN": "minimum",
    "MAX": "maximum",
    "BAND": "bitwise_and",
    "BOR": "bitwise_or",
    "BXOR": "bitwise_xor",
}
_SUMS = {"SUM": "SUM", "AVG": "SUM", "PREMUL_SUM": "SUM"}
# Not MIN and MAX: MPI's may drop a NaN, or keep it on some ranks only.
_FLOAT_NATIVE = {**_SUMS, "PRODUCT": "PROD"}
_INTEGER_NATIVE = {"PRODUCT": "PROD"} | {
    name: name for name in ("SUM", "MIN", "MAX", "BAND", "BOR", "BXOR")
}
# Not the narrow integers: Open MPI's vectorized sums of them saturate, where torch's wrap.
NATIVE = {
    torch.float32: ("FLOAT", _FLOAT_NATIVE),
    torch.float64: ("DOUBLE", _FLOAT_NATIVE),
    torch.int32: ("INT32_T", _INTEGER_NATIVE),
    torch.int64: ("INT64_T", _INTEGER_NATIVE),
}
_INTEGERS = {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_SERIAL_ELEMENTS = 32768  # torch runs an operation on no more than this in the calling thread


def reducer_for(op: ReduceOp, dtype: torch.dtype) -> Reducer:
    """Raises ValueError if the operation has no meaning for the dtype."""
    return _reducer(op.op.name, dtype)  # type: ignore[attr-defined]


@functools.cache
def _reducer(op: str, dtype: torch.dtype) -> Reducer:
    if dtype.is_complex:
        allowed = op in _SUMS
    elif dtype.is_floating_point:
        allowed = op in _FUNCTIONS and not op.startswith("B")
    else:
        allowed = op in _FUNCTIONS and op != "PREMUL_SUM" and _name(dtype) in _INTEGERS
    if not allowed:
        raise ValueError(f"Cannot use ReduceOp.{op} with {dtype}")
    dtype = dtype.to_real()
    is_narrow = dtype.is_floating_point and dtype.itemsize < 4
    return (NarrowFloatReducer if is_narrow else Reducer)(op, dtype)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Reducer:
    def __init__(self, op: str, dtype: torch.dtype) -> None:
        self.op, self.dtype, self.itemsize = op, dtype, dtype.itemsize
        self._name = _name(dtype)
        datatype, operations = NATIVE.get(dtype, ("", {}))
        self.native = (datatype, operations[op]) if op in operations else None

    def fold(self, into: memoryview, parts: Sequence[memoryview]) -> None:
        out, total, *rest = (np.frombuffer(each, self._name) for each in (into, *parts))
        if not rest:
            out[:] = total
        elif self.op == "AVG" and not self.dtype.is_floating_point:
            out[:] = _integer_mean([total, *rest])
        else:
            function = getattr(np, _FUNCTIONS[self.op])
            with np.errstate(all="ignore"):  # infinities are routine under loss scaling
                for part in rest:
                    total = function(total, part, out=out)
            self.finish_native(into, len(parts))

    def finish_native(self, total: memoryview, ranks: int) -> None:
        if self.op == "AVG":
            values = np.frombuffer(total, self._name)
            with np.errstate(all="ignore"):
                values /= ranks


def _integer_mean(parts: list[np.ndarray]) -> np.ndarray:
    """Rounds toward zero. Quotients and remainders are summed apart, so nothing overflows."""
    wide = np.uint64 if parts[0].dtype == np.uint64 else np.int64
    count = wide(len(parts))
    quotient = remainder = np.zeros(len(parts[0]), wide)
    for part in parts:
        whole, left = np.divmod(part.astype(wide), count)
        quotient, remainder = quotient + whole, remainder + left
    floor = quotient + remainder // count
    return floor + ((floor < 0) & (remainder % count != 0))


class NarrowFloatReducer(Reducer):
    """Floats of 16 bits or fewer. The running total is a float32, and is rounded once."""

    def fold(self, into: memoryview, parts: Sequence[memoryview]) -> None:
        function = getattr(torch, _FUNCTIONS[self.op])
        # One operation on 16-bit floats is already done in float32, so a pair needs no copies.
        is_pair = len(parts) == 2 and self.itemsize == 2 and self.op != "AVG"
        with torch.inference_mode():
            columns = (
                torch.frombuffer(each, dtype=self.dtype).split(_SERIAL_ELEMENTS)
                for each in (into, *parts)
            )
            for out, first, *rest in zip(*columns, strict=True):
                if is_pair:
                    function(first, rest[0], out=out)
                    continue
                total = first.float()
                for part in rest:
                    function(total, part.float(), out=total)
                out.copy_(total.div_(len(parts)) if self.op == "AVG" else total)
