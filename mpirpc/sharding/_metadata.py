"""The records that describe shards, and the checks that they make up a tensor."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from mpirpc._public import exported_by
from mpirpc.sharding._boxes import Box, find_gap, find_overlap, tile_exactly


class Placement(str):
    """Where a shard lives, such as "rank:0/cpu". The rank is one of the whole job."""

    _rank: int
    _device: torch.device

    def __new__(cls, text: object) -> Placement:
        if isinstance(text, cls):
            return text
        wrong = f"a placement looks like 'rank:0/cpu' or 'rank:1/cuda:0', not {text!r}"
        parts = re.fullmatch(r"rank:([0-9]+)(?:/(.+))?", str(text))
        if parts is None:
            raise ValueError(wrong)
        try:
            device = torch.device(parts[2] or "cpu")
        except RuntimeError:
            raise ValueError(wrong) from None
        self = super().__new__(cls, f"rank:{int(parts[1])}/{device}")
        self._rank, self._device = int(parts[1]), device
        return self

    def rank(self) -> int:
        return self._rank

    def device(self) -> torch.device:
        return self._device

    def holds(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor is on this device. A device with no index matches any index."""
        wanted, found = self._device, tensor.device
        return wanted.type == found.type and (
            None in (wanted.index, found.index) or wanted.index == found.index
        )


def whole_numbers(values: Iterable[int], what: str) -> list[int]:
    numbers = [operator.index(value) for value in values]
    if any(number < 0 for number in numbers):
        raise ValueError(f"{what} must be >= 0, not {numbers}")
    return numbers


@exported_by("mpirpc.sharding")
@dataclass(init=False)
class ShardMetadata:
    """A box of a tensor, and where it lives.

    Args:
        shard_offsets: Where the box starts in each dimension.
        shard_sizes: Its length in each.
        placement: A rank of the job and a device, such as "rank:1/cpu". It is kept as a string that
            has `rank()` and `device()`.

    Raises:
        ValueError: A number is negative, the lists differ in length, or the placement is malformed.
    """

    shard_offsets: list[int]
    shard_sizes: list[int]
    placement: Placement

    def __init__(
        self, shard_offsets: Iterable[int], shard_sizes: Iterable[int], placement: str
    ) -> None:
        self.shard_offsets = whole_numbers(shard_offsets, "shard_offsets")
        self.shard_sizes = whole_numbers(shard_sizes, "shard_sizes")
        self.placement = Placement(placement)
        if len(self.shard_offsets) != len(self.shard_sizes):
            raise ValueError(
                "shard_offsets and shard_sizes should have the same number of elements, "
                f"not {self.shard_offsets} and {self.shard_sizes}"
            )

    def __hash__(self) -> int:
        return hash((box_of(self), self.placement))


def box_of(shard: ShardMetadata) -> Box:
    return Box(tuple(shard.shard_offsets), tuple(shard.shard_sizes))


def named(shard: ShardMetadata) -> str:
    """Return the shard's name for the message of an error."""
    return f"shard {box_of(shard)} on {shard.placement}"


@exported_by("mpirpc.sharding")
@dataclass
class Shard:
    """A local tensor, and its place in the whole.

    Args:
        tensor: The values.
        metadata: The place.

    Raises:
        ValueError: The tensor's size or device is not the place's.
    """

    tensor: torch.Tensor
    metadata: ShardMetadata

    def __post_init__(self) -> None:
        if list(self.tensor.shape) != self.metadata.shard_sizes:
            raise ValueError(
                f"Shard tensor size does not match: {named(self.metadata)} was given a tensor of "
                f"size {list(self.tensor.shape)}"
            )
        if not self.metadata.placement.holds(self.tensor):
            raise ValueError(
                f"Local shard tensor device does not match: {named(self.metadata)} was given a "
                f"tensor on {self.tensor.device}"
            )

    @classmethod
    def from_tensor_and_offsets(
        cls, tensor: torch.Tensor, shard_offsets: Sequence[int], rank: int
    ) -> Shard:
        """Return a shard whose size and device are its tensor's.

        Args:
            tensor: The values, which are not copied.
            shard_offsets: Where they start in the whole.
            rank: The rank of the job that holds them.

        Raises:
            ValueError: As for `ShardMetadata`.
        """
        return cls(
            tensor, ShardMetadata(shard_offsets, tensor.shape, f"rank:{rank}/{tensor.device}")
        )


@exported_by("mpirpc.sharding")
@dataclass
class TensorProperties:
    """What all shards of a tensor have in common.

    Args:
        dtype: By default torch's default.
        layout: Shards can be made only with `torch.strided`.
        requires_grad, memory_format, pin_memory: As in `torch.empty`.
    """

    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    layout: torch.layout = torch.strided
    requires_grad: bool = False
    memory_format: torch.memory_format = torch.contiguous_format
    pin_memory: bool = False

    @staticmethod
    def create_from_tensor(tensor: torch.Tensor) -> TensorProperties:
        """Return a tensor's properties, with `torch.contiguous_format` whatever its strides.

        Args:
            tensor: Any tensor.
        """
        return TensorProperties(
            tensor.dtype, tensor.layout, tensor.requires_grad, pin_memory=tensor.is_pinned()
        )


@exported_by("mpirpc.sharding")
@dataclass
class ShardedTensorMetadata:
    """The description of a whole sharded tensor.

    Args:
        shards_metadata: Every shard, on all ranks.
        size: The shape of the whole.
        tensor_properties: What the shards have in common.
    """

    shards_metadata: list[ShardMetadata] = field(default_factory=list)
    size: torch.Size = field(default_factory=torch.Size)
    tensor_properties: TensorProperties = field(default_factory=TensorProperties)


def check_disjoint(shards: Sequence[ShardMetadata]) -> None:
    for shard in shards:
        if len(shard.shard_sizes) != len(shards[0].shard_sizes):
            raise ValueError(f"{named(shards[0])} and {named(shard)} have different dimensions")
    if pair := find_overlap([box_of(shard) for shard in shards]):
        raise ValueError(f"{named(shards[pair[0]])} and {named(shards[pair[1]])} overlap")


def check_cover(shards: Sequence[ShardMetadata], size: Sequence[int]) -> None:
    """Raise a ValueError that names the shards, unless they make up a tensor of this size."""
    boxes = [box_of(shard) for shard in shards]
    for shard, box in zip(shards, boxes, strict=True):
        if not box.fits(size):
            raise ValueError(f"{named(shard)} does not fit in a tensor of size {list(size)}")
    if tile_exactly(boxes, size):
        return
    check_disjoint(shards)
    gap = find_gap(boxes, size)
    around = Box(tuple(at - 1 for at in gap.offsets), tuple(length + 2 for length in gap.sizes))
    beside = [named(shard) for shard in shards if box_of(shard).overlap(around)]
    raise ValueError(
        f"no shard covers {gap} of a tensor of size {list(size)}"
        + (f"; beside the gap: {', '.join(beside[:8])}" if beside else "")
    )
