"""The arithmetic of each ReduceOp on each dtype, and which of them MPI may do itself.

We use NumPy where it has the dtype, and torch only for the rest. NumPy starts no threads that would
compete with the rank's own compute, and autograd does not see it. A reducer has no state that
changes, so all groups and threads share it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch.distributed import ReduceOp

# By ReduceOp: the name of the function, which is the same in NumPy and in torch.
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
# By ReduceOp: MPI's name for it. MIN and MAX of floats are missing on purpose, since MPI's may drop
# a NaN, or keep it on only some ranks.
_FLOAT_NATIVE = {**_SUMS, "PRODUCT": "PROD"}
_INTEGER_NATIVE = {"PRODUCT": "PROD"} | {
    name: name for name in ("SUM", "MIN", "MAX", "BAND", "BOR", "BXOR")
}
# The dtypes that MPI may reduce, each with MPI's name for it and the operations above. The narrow
# integers are missing on purpose: Open MPI's vectorized sums of them saturate, where torch's wrap.
NATIVE = {
    torch.float32: ("FLOAT", _FLOAT_NATIVE),
    torch.float64: ("DOUBLE", _FLOAT_NATIVE),
    torch.int32: ("INT32_T", _INTEGER_NATIVE),
    torch.int64: ("INT64_T", _INTEGER_NATIVE),
}
_INTEGERS = {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_SERIAL_ELEMENTS = 32768  # up to this size, a torch operation uses only the calling thread


def reducer_for(op: ReduceOp, dtype: torch.dtype) -> Reducer:
    """Return the reducer, or raise ValueError if the operation has no meaning for the dtype."""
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
    if dtype.is_floating_point:
        return (NarrowFloatReducer if dtype.itemsize < 4 else Reducer)(op, dtype)
    return (IntegerMeanReducer if op == "AVG" else Reducer)(op, dtype)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Reducer:
    """Reduces in the dtype itself. See `ReducerProtocol` in `_mpi/transfer/rounds.py`."""

    # The bytes of a partial result, if not those of an element.
    _partial_itemsize: int | None = None

    def __init__(self, op: str, dtype: torch.dtype) -> None:
        self.op, self.dtype, self.itemsize = op, dtype, dtype.itemsize
        self.widening = (self._partial_itemsize or dtype.itemsize) // dtype.itemsize
        self._name = _name(dtype)
        datatype, operations = NATIVE.get(dtype, ("", {}))
        self.native = (datatype, operations[op]) if op in operations else None

    def fold(
        self,
        into: memoryview,
        parts: Sequence[memoryview],
        ranks: int,
        is_first: bool = True,
        is_last: bool = True,
    ) -> None:
        out, total, *rest = (np.frombuffer(each, self._name) for each in (into, *parts))
        if not rest:
            out[:] = total
        function = getattr(np, _FUNCTIONS[self.op])
        with np.errstate(all="ignore"):  # infinities are routine under loss scaling
            for part in rest:
                total = function(total, part, out=out)
        if is_last:
            self.finish_native(into, ranks)

    def finish_native(self, total: memoryview, ranks: int) -> None:
        if self.op == "AVG":
            values = np.frombuffer(total, self._name)
            with np.errstate(all="ignore"):
                values /= ranks


class IntegerMeanReducer(Reducer):
    """The AVG of integers, rounded toward zero.

    Summing and then dividing could overflow. So each value is divided first, and the quotients and
    the remainders are summed separately. The sum of the quotients may wrap below the lowest
    integer, but adding the remainders' share then wraps it back.
    """

    _partial_itemsize = 16  # a quotient and a remainder

    def fold(
        self,
        into: memoryview,
        parts: Sequence[memoryview],
        ranks: int,
        is_first: bool = True,
        is_last: bool = True,
    ) -> None:
        wide = np.uint64 if self.dtype == torch.uint64 else np.int64
        count = wide(ranks)
        quotient = remainder = np.zeros(1, wide)
        for part in parts:
            if is_first:
                whole, left = np.divmod(np.frombuffer(part, self._name).astype(wide), count)
            else:
                whole, left = np.frombuffer(part, wide).reshape(-1, 2).T
            quotient, remainder = quotient + whole, remainder + left
        if is_last:
            floor = quotient + remainder // count
            np.frombuffer(into, self._name)[:] = floor + ((floor < 0) & (remainder % count != 0))
        else:
            np.frombuffer(into, wide).reshape(-1, 2).T[:] = quotient, remainder


class NarrowFloatReducer(Reducer):
    """Floats of 16 bits or fewer. Partial results are float32, so the total is rounded only once.

    The work is done in chunks that are too small for torch to start its threads.
    """

    _partial_itemsize = 4

    def fold(
        self,
        into: memoryview,
        parts: Sequence[memoryview],
        ranks: int,
        is_first: bool = True,
        is_last: bool = True,
    ) -> None:
        function = getattr(torch, _FUNCTIONS[self.op])
        is_mean = is_last and self.op == "AVG"
        # One operation on 16-bit floats is already done in float32, so a pair needs no copies.
        is_pair = len(parts) == 2 and is_first and is_last and self.itemsize == 2 and not is_mean

        def chunks(buffer: memoryview, is_narrow: bool) -> Sequence[torch.Tensor]:
            whole = torch.frombuffer(buffer, dtype=self.dtype if is_narrow else torch.float32)
            return whole.split(_SERIAL_ELEMENTS) if whole.numel() > _SERIAL_ELEMENTS else [whole]

        with torch.inference_mode():
            columns = chunks(into, is_last), *(chunks(part, is_first) for part in parts)
            room = wide = torch.empty(0, dtype=torch.float32, device="cpu")
            for out, first, *rest in zip(*columns, strict=True):
                if is_pair:
                    function(first, rest[0], out=out)
                    continue
                if room.numel() != (count := out.numel()):
                    room, wide = room.new_empty(count), room.new_empty(count)
                total = room if is_last else out
                if is_first or not rest:
                    first = total.copy_(first)
                for part in rest:
                    first = function(first, wide.copy_(part) if is_first else part, out=total)
                if is_last:
                    out.copy_(total.div_(ranks) if is_mean else total)
