"""ShardedTensor: this rank's shards of a tensor, and the spec that tells where the others are.

The collective methods agree on their arguments through `_meeting.py`, and move data through
`_moving.py`. There is no lock: like a tensor, the object is not safe to change from two threads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._process.interrupts import uninterruptible
from mpirpc._public import exported_by
from mpirpc.sharding import _dtensor, _gradients, _moving, _world
from mpirpc.sharding._boxes import Box
from mpirpc.sharding._layout import Cell, Layout, cells_in, chunked
from mpirpc.sharding._meeting import meet
from mpirpc.sharding._metadata import (
    Shard,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
    box_of,
    named,
)
from mpirpc.sharding._moving import Part
from mpirpc.sharding._specs import EnumerableShardingSpec, ShardingSpec

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from mpirpc._mpi.teams.members import Members


@exported_by("mpirpc.sharding")
class ShardedTensor:
    """A tensor whose parts lie on different ranks. It has no arithmetic: work on `local_shards()`.

    Make one with the functions of `mpirpc.sharding`, not with the constructor. Methods that take
    `comm` are collective: every rank of it calls them. The others do not communicate.
    """

    _history: Sequence[_gradients.Copies] = ()  # the leaves whose place its shards have taken

    def __init__(
        self,
        spec: ShardingSpec,
        size: Sequence[int],
        properties: TensorProperties,
        shards: list[Shard],
        world: _world.World,
    ) -> None:
        self._spec = spec
        self._size = torch.Size(size)
        self._properties = properties
        self._local_shards = shards
        self._world = world
        self._known_layout: Layout | None = None

    @classmethod
    def _filled(
        cls,
        spec: ShardingSpec,
        size: Sequence[int],
        properties: TensorProperties,
        fill: Callable[[torch.Tensor], object] = lambda tensor: None,
    ) -> ShardedTensor:
        """Allocate this rank's shards under a spec, and call `fill` on each."""
        if not isinstance(spec, ShardingSpec):
            raise TypeError(f"expected a spec from mpirpc.sharding, not {type(spec)}")
        if properties.layout != torch.strided:
            raise ValueError(f"shards must have the layout torch.strided, not {properties.layout}")
        world, shards = _world.current(), []
        for place in spec._local(size, world):
            device = place.placement.device()
            tensor = torch.empty(
                place.shard_sizes,
                dtype=properties.dtype,
                device=device,
                pin_memory=properties.pin_memory and device.type == "cpu",
                memory_format=properties.memory_format,
            )
            fill(tensor)
            shards.append(Shard(tensor.requires_grad_(properties.requires_grad), place))
        return cls(spec, size, properties, shards, world)

    @classmethod
    def _init_from_local_shards_and_global_metadata(
        cls, local_shards: Iterable[Shard], sharded_tensor_metadata: ShardedTensorMetadata
    ) -> ShardedTensor:
        """Wrap this rank's shards, given the list of all shards. It does not communicate."""
        shards, world = list(local_shards), _world.current()
        size, properties = sharded_tensor_metadata.size, sharded_tensor_metadata.tensor_properties
        spec = EnumerableShardingSpec(sharded_tensor_metadata.shards_metadata)
        listed, given = Counter(spec._local(size, world)), Counter(s.metadata for s in shards)
        if listed != given:
            faults = [f"{named(place)} is not among the local shards" for place in listed - given]
            faults += [f"the metadata does not give it {named(place)}" for place in given - listed]
            raise ValueError(f"rank {world.rank}: {'; '.join(faults)}")
        for shard in shards:
            for name in ("dtype", "layout", "requires_grad"):
                if getattr(shard.tensor, name) != getattr(properties, name):
                    raise ValueError(
                        f"{named(shard.metadata)} has {name} {getattr(shard.tensor, name)}, but "
                        f"the tensor's properties say {getattr(properties, name)}"
                    )
        return cls(spec, size, properties, shards, world)

    def local_shards(self) -> list[Shard]:
        """Return this rank's shards, of which there may be none. They are not copies."""
        return self._local_shards

    def local_tensor(self) -> torch.Tensor:
        """Return the tensor of this rank's only shard. It is not a copy.

        Raises:
            ValueError: This rank has no shard, or several.
        """
        if len(self._local_shards) != 1:
            raise ValueError(
                f"rank {self._world.rank} has {len(self._local_shards)} shards; use local_shards()"
            )
        return self._local_shards[0].tensor

    def metadata(self) -> ShardedTensorMetadata:
        """Return the size and properties of the whole tensor, and the place of every shard."""
        return self._spec.build_metadata(self._size, self._properties)

    def sharding_spec(self) -> ShardingSpec:
        """Return the tensor's spec: an `EnumerableShardingSpec` if it was joined from shards."""
        return self._spec

    def size(self, dim: int | None = None) -> Any:
        """Return the `torch.Size` of the whole tensor, or its length in one dimension.

        Args:
            dim: That dimension, if any.
        """
        return self._size if dim is None else self._size[dim]

    @property
    def shape(self) -> torch.Size:
        """The size of the whole tensor."""
        return self._size

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._size)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of every shard."""
        return self._properties.dtype

    @property
    def requires_grad(self) -> bool:
        """Whether the shards were made to require a gradient."""
        return self._properties.requires_grad

    def __repr__(self) -> str:
        here = ", ".join(str(box) for box, _ in self._parts()) or "nothing"
        return f"ShardedTensor({list(self._size)}, {self.dtype}, {here} on rank {self._world.rank})"

    @uninterruptible
    def gather(
        self,
        dst: int = 0,
        out: torch.Tensor | None = None,
        *,
        comm: Members | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> torch.Tensor | None:
        """Bring the whole tensor to one rank.

        Args:
            dst: A rank of the job.
            out: On `dst`, a tensor of the same size and dtype to fill.
            comm: An mpi4py communicator, a process group or a list of ranks. By default the whole
                job.
            timeout: Seconds for each wait for other ranks; None for no limit.

        Returns:
            The tensor on `dst`, and None elsewhere. A backward pass that reaches it raises.

        Raises:
            ValueError: On all ranks: one gave a bad argument, or they made different calls.
            DeadlineError, WorkerLostError: A rank did not take part in time, or has gone.
            MpirpcError: A rank is out of memory, or broke off.
        """
        whole = self._collect("gather", dst, out, comm, timeout)
        if whole is None or whole.is_inference() or (whole.is_leaf and whole.requires_grad):
            return whole  # an `out` that is a parameter has only been given new values
        if self._needs_gradient():
            _gradients.refuse_backward("gather", [whole], self._tensors())
        return whole

    @uninterruptible
    def full_tensor(
        self, *, comm: Members | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> torch.Tensor:
        """Bring the whole tensor to every rank.

        Args:
            comm, timeout: As in `gather`.

        Returns:
            A new tensor. A backward pass gives each local shard its slice of this rank's gradient,
            as for a DTensor. So every rank must compute the same loss from it.

        Raises:
            ValueError, MpirpcError: As in `gather`.
        """
        whole = self._collect("full_tensor", None, None, comm, timeout)
        assert whole is not None
        if self._needs_gradient():
            _gradients.slice_back(whole, self._parts())
        return whole

    def _needs_gradient(self) -> bool:
        if not self._local_shards:
            return self.requires_grad
        return any(tensor.requires_grad for tensor in self._tensors())

    def _collect(
        self,
        operation: str,
        dst: int | None,
        out: torch.Tensor | None,
        comm: Members | None,
        timeout: float | None,
    ) -> torch.Tensor | None:
        """Bring the whole tensor to `dst`, or to every rank if that is None."""
        rank, whole = self._world.rank, Box.whole(self._size)
        wanted: list[Part] = []

        def prepare() -> object:
            if dst is not None and not 0 <= dst < self._world.size:
                raise ValueError(f"dst is {dst}, but the ranks are 0 to {self._world.size - 1}")
            if dst in (None, rank):
                device = next((tensor.device for _, tensor in self._parts()), "cpu")
                into = out
                if into is None:
                    into = torch.empty(self._size, dtype=self.dtype, device=device)
                if (into.shape, into.dtype) != (self._size, self.dtype):
                    raise ValueError(
                        f"out is {list(into.shape)} of {into.dtype}, but the tensor is "
                        f"{list(self._size)} of {self.dtype}"
                    )
                wanted.append((whole, into))
            _moving.check_memory(tensor for _, tensor in (*self._parts(), *wanted))
            return dst, self.dtype, sources

        with meet(operation, comm, timeout) as meeting:
            sources = self._cells()
            members = meeting.agree(prepare)
            targets = [(whole, member) for member in (members if dst is None else [dst])]
            _moving.move(meeting, members, sources, targets, self._parts(), wanted)
        return wanted[0][1] if wanted else None

    @uninterruptible
    def reshard(
        self,
        resharding_spec: ShardingSpec,
        *,
        comm: Members | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> ShardedTensor:
        """Replace the shards by those of another spec. No rank holds the whole meanwhile.

        Args:
            resharding_spec: The new way to cut the tensor.
            comm, timeout: As in `gather`.

        Returns:
            This object, with new local tensors. An optimizer that has the old ones then raises, and
            so does a backward pass if the old ones were computed.

        Raises:
            ValueError, MpirpcError: As in `gather`.
        """
        made = []

        def prepare() -> object:
            _moving.check_memory(tensor for _, tensor in self._parts())
            made.append(self._filled(resharding_spec, self._size, self._properties))
            return self.dtype, sources, made[0]._cells()

        with meet("reshard", comm, timeout) as meeting:
            sources = self._cells()
            members = meeting.agree(prepare)
            targets, wanted = made[0]._cells(), made[0]._parts()
            _moving.move(meeting, members, sources, targets, self._parts(), wanted)
        old, new = self._tensors(), made[0]._tensors()
        if any(tensor.grad_fn is not None for tensor in old):
            _gradients.refuse_backward("reshard", new, old)
        history = _gradients.follow([*self._history, _gradients.Copies("reshard", old)], new)
        vars(self).update(vars(made[0]), _history=history)
        return self

    @classmethod
    def from_dtensor(cls, tensor: torch.Tensor) -> ShardedTensor:
        """View a DTensor as a sharded tensor.

        Args:
            tensor: The DTensor. Of several replicas, the first holds the shards.

        Returns:
            A tensor on the same memory. A backward pass that reaches its shards raises.

        Raises:
            ValueError: A placement is `Partial`, or the local tensors are not boxes of the whole.
        """
        cuts, whole = _dtensor.cuts_of(tensor), Box.whole(tensor.shape)
        mesh = tensor.device_mesh  # type: ignore[attr-defined]
        ranks = cuts.replicas(_dtensor.mesh_ranks(mesh))[0]
        cells = list(cells_in(chunked(whole, ranks, cuts.dims), whole))
        places = [
            ShardMetadata(*box, f"rank:{rank}/{mesh.device_type}")
            for box, rank in cells or [(whole, np.ravel(ranks)[0])]
        ]
        local = [part.detach() for _, part in _dtensor.local_parts(tensor, cuts)]
        shards = [
            Shard(local[0].reshape(place.shard_sizes).detach(), place)
            for place in places
            if place.placement.rank() == _world.current().rank
        ]
        metadata = ShardedTensorMetadata(places, tensor.shape, TensorProperties(tensor.dtype))
        result = cls._init_from_local_shards_and_global_metadata(shards, metadata)
        if tensor.requires_grad:
            _gradients.refuse_backward("from_dtensor", result._tensors(), [tensor])
        return result

    def to_dtensor(self, device_mesh: DeviceMesh) -> torch.Tensor:
        """View this tensor as a DTensor.

        Args:
            device_mesh: The DTensor's mesh.

        Returns:
            A DTensor on the same memory, with `Shard` placements.

        Raises:
            ValueError: No such placements give exactly these shards. Reshard first.
        """
        from torch.distributed.tensor import DTensor

        placements = _dtensor.placements_for(self._cells(), self._size, device_mesh)
        local = next((tensor for box, tensor in self._parts() if box.volume), None)
        if local is None:
            cuts = _dtensor.Cuts(tuple(range(device_mesh.ndim)), tuple(p.dim for p in placements))
            box = cuts.box(self._size, device_mesh)
            sizes = (0,) if box is None else box.sizes
            local = torch.empty(sizes, dtype=self.dtype, device=device_mesh.device_type)
            local.requires_grad_(self.requires_grad)
        stride = torch.empty(self._size, device="meta").stride()
        return DTensor.from_local(local, device_mesh, placements, shape=self._size, stride=stride)

    def _tensors(self) -> list[torch.Tensor]:
        return [shard.tensor for shard in self._local_shards]

    def _parts(self) -> list[Part]:
        return [(box_of(shard.metadata), shard.tensor) for shard in self._local_shards]

    def _cells(self) -> list[Cell]:
        return [(box_of(place), place.placement.rank()) for place in self._spec._shards(self._size)]

    def _layout(self) -> Layout:
        if self._known_layout is None:
            self._known_layout = self._spec._layout(self._size, self._world.size)
        return self._known_layout
