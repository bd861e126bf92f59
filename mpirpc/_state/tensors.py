"""Every kind of tensor as the same thing: a dtype, a shape, and the boxes that this rank holds."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mpirpc._memory import views
from mpirpc._public import exported_by
from mpirpc._state.remote import Place
from mpirpc._state.values import Path, quoted
from mpirpc.errors import CheckpointError
from mpirpc.sharding import ShardedTensor
from mpirpc.sharding.internal import (
    Box,
    Layout,
    Part,
    Shape,
    box_of,
    boxes_between,
    chunked,
    cuts_of,
    in_job,
    is_dtensor,
    is_torch_sharded,
    layout_of,
    local_parts,
    mesh_ranks,
    sharded_layout,
)

ARRAY_DTYPES = {  # those that torch and NumPy share
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
}


class LocalView(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    parts: list[Part]


@dataclass
class Chunks:
    """What one owner holds of a remote table, or of an optimizer's state for one."""

    rows: list[slice]
    tensors: list[torch.Tensor]
    places: Sequence[Place]  # of every chunk, with participants as their owners

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    @property
    def shape(self) -> Shape:
        return (self.places[-1].stop, *self.tensors[0].shape[1:])

    def box(self, start: int, stop: int) -> Box:
        return Box.whole(self.shape).along(0, start, stop - start)

    def new_empty(self, shape: Shape, dtype: torch.dtype) -> Chunks:
        """Return the same ranges of rows of a new tensor, which has as many rows as the table."""
        made = [tensor.new_empty((len(tensor), *shape[1:]), dtype=dtype) for tensor in self.tensors]
        return Chunks(self.rows, made, self.places)


@exported_by("mpirpc.weights")
@dataclass(frozen=True, eq=False)
class Region:
    """In a state to be filled, memory that is one box of a larger tensor.

    Args:
        tensor: The memory.
        offsets: Where the box starts in the larger tensor.
        size: The shape of the larger tensor.

    Raises:
        TypeError: `tensor` is not a plain tensor.
        ValueError: The box does not lie inside the larger tensor.
    """

    tensor: torch.Tensor
    offsets: Sequence[int]
    size: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, torch.Tensor) or is_sharded(self.tensor):
            raise TypeError(f"a Region is of a plain tensor, not of {type(self.tensor).__name__}")
        for name in ("offsets", "size"):
            object.__setattr__(self, name, tuple(map(operator.index, getattr(self, name))))
        box = Box(tuple(self.offsets), tuple(self.tensor.shape))
        if (
            len(box.offsets) != len(box.sizes)
            or min(box.offsets, default=0) < 0
            or not box.fits(self.size)
        ):
            raise ValueError(
                f"a tensor of shape {list(box.sizes)} at {list(box.offsets)} does not lie inside "
                f"one of shape {list(self.size)}"
            )


def is_tensor(value: Any) -> bool:
    if type(value) in (np.ndarray, np.memmap):
        return value.dtype.name in ARRAY_DTYPES
    return isinstance(value, torch.Tensor | ShardedTensor | Chunks | Region)


def is_sharded(value: object) -> bool:
    if type(value) is torch.Tensor:
        return False
    return isinstance(value, ShardedTensor | Chunks) or is_torch_sharded(value) or is_dtensor(value)


def shares_memory_with_torch(array: np.ndarray) -> bool:
    strides_fit = all(stride >= 0 and not stride % array.itemsize for stride in array.strides)
    return array.dtype.isnative and array.flags.aligned and strides_fit


def local_view(value: Any, path: Path) -> LocalView:
    """Return views of the value's memory. A NumPy array that torch cannot view is copied."""
    if isinstance(value, np.ndarray):
        value = _from_numpy(value)
    try:
        if type(value) is Region:
            _check_dense(tensor := value.tensor)
            box = Box(tuple(value.offsets), tuple(tensor.shape))
            return LocalView(tensor.dtype, tuple(value.size), [(box, tensor.detach())])
        if not is_sharded(value):
            _check_dense(value)
            shape = tuple(value.shape)
            return LocalView(value.dtype, shape, [(Box.whole(shape), value.detach())])
        if isinstance(value, Chunks):
            boxes = [value.box(rows.start, rows.stop) for rows in value.rows]
            parts = list(zip(boxes, value.tensors, strict=True))
        elif is_dtensor(value):
            parts = local_parts(value, cuts_of(value))
        else:
            parts = [(box_of(shard.metadata), shard.tensor) for shard in value.local_shards()]
        for box, tensor in parts:
            _check_dense(tensor)
            if box.volume and (tuple(tensor.shape), tensor.dtype) != (box.sizes, value.dtype):
                raise ValueError(f"its shard {box} holds {list(tensor.shape)} of {tensor.dtype}")
    except ValueError as error:
        raise CheckpointError(f"cannot save or load {quoted(path)}: {error}") from None
    shape = value.shape if isinstance(value, Chunks) else tuple(value.size())
    return LocalView(value.dtype, shape, [(box, part.detach()) for box, part in parts])


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    if not shares_memory_with_torch(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():  # torch warns against writes, and a load makes none here
        warnings.simplefilter("ignore", UserWarning)
        return torch.from_numpy(array)


def _check_dense(tensor: torch.Tensor) -> None:
    if type(tensor) is not torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("it belongs to a lazy module that has not run yet")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ValueError(f"{type(tensor).__qualname__} is not a kind of tensor that is stored")
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no data")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError("quantized, nested and compressed sparse tensors are not stored")
    if views.is_freed(tensor):
        raise ValueError("its storage has been freed")


def identity(local: LocalView) -> Hashable:
    """Return a key that is equal for tied tensors, also on a rank whose shard of them is empty."""
    memory = tuple(
        (box, t.data_ptr() or t.untyped_storage(), t.stride(), t.device, t.is_conj(), t.is_neg())
        for box, t in local.parts
    )
    return local.dtype, local.shape, memory


class Layouts:
    """Finds the layouts of sharded tensors.

    Where a DTensor is replicated, its layout names only one replica: the one that has been given
    the fewest elements so far.
    """

    def __init__(self, job_size: int) -> None:
        self._job_size = job_size
        self._replicas = functools.cache(lambda mesh, cuts: cuts.replicas(mesh_ranks(mesh)))
        self._firsts = functools.cache(  # each replica's first rank
            lambda mesh, cuts: [int(ranks.flat[0]) for ranks in self._replicas(mesh, cuts)]
        )
        self._chunked = functools.cache(
            lambda mesh, cuts, replica, shape: chunked(
                Box.whole(shape), self._replicas(mesh, cuts)[replica], cuts.dims
            )
        )
        self._given: Counter[int] = Counter()  # elements so far, by a replica's first rank

    def of(self, value: Any) -> Layout:
        if isinstance(value, ShardedTensor):
            return sharded_layout(value)
        if isinstance(value, Chunks):
            cells = [(value.box(start, stop), holder) for holder, start, stop in value.places]
            return layout_of(cells, self._job_size)
        if is_torch_sharded(value):
            places = value.metadata().shards_metadata
            ranks = in_job([place.placement.rank() for place in places])
            return layout_of(zip(map(box_of, places), ranks, strict=True), self._job_size)
        cuts = cuts_of(value)
        firsts = self._firsts(value.device_mesh, cuts)
        chosen = min(firsts, key=self._given.__getitem__)
        self._given[chosen] += value.numel()
        return self._chunked(value.device_mesh, cuts, firsts.index(chosen), value.shape)


def pieces_of(tensor: torch.Tensor, piece_bytes: int) -> Iterator[memoryview]:
    """Yield a tensor's bytes in row-major order. A piece is valid until the next is asked for."""
    if views.is_plain_memory(tensor):
        yield from views.pieces(views.bytes_of(tensor), piece_bytes)
        return
    shape, count = tuple(tensor.shape), piece_bytes // tensor.itemsize
    whole = Box.whole(shape)
    scratch = torch.empty(min(count, whole.volume), dtype=tensor.dtype, device="cpu")
    for start in range(0, whole.volume, count):
        filled = 0
        for box in boxes_between(shape, start, min(start + count, whole.volume)):
            scratch[filled : filled + box.volume].view(box.sizes).copy_(box.view(tensor, whole))
            filled += box.volume
        yield views.bytes_of(scratch[:filled])


def convert(into: torch.Tensor, source: torch.Tensor) -> bool:
    """Copy values. Return False if some of them overflow the dtype of `into`."""
    into.copy_(source)
    return fits(source, into.dtype)


def fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast to this dtype would at most round the values, and not overflow."""
    if dtype == tensor.dtype or torch.bool in (dtype, tensor.dtype) or not tensor.numel():
        return True
    (low, high), (least, most) = _range_of(dtype), _range_of(tensor.dtype)
    if low <= least and most <= high:
        return True
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if not values.is_floating_point():
        array = values.cpu().numpy()  # torch has no `max` for most unsigned types
        return low <= int(array.min()) and int(array.max()) <= high
    values = values.float() if values.itemsize < 2 else values
    least, most = map(float, values.aminmax())
    if not low <= least <= most <= high:  # an infinity or a NaN may be all that is out of range
        has_infinity = torch.tensor(math.inf, device="cpu").to(dtype).to(torch.cfloat).isinf()
        infinity = 0 if has_infinity else None  # None puts the largest number in its place
        least, most = map(float, values.nan_to_num(0, infinity, infinity).aminmax())
    return low <= least and most <= high


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    """Return the range of numbers that the dtype holds, or rounds to one that it holds."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    info = torch.finfo(dtype)
    margin = 1 + info.eps / 4
    return min(info.min, 0) * margin, info.max * margin
