"""RemoteEmbedding and RemoteEmbeddingBag: a table whose rows are spread over workers.

A lookup fetches each distinct row once, and then runs torch's own function on those rows here. So
modes, weights and offsets are torch's, and one gradient for each row goes back to its owner.
"""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Parameter, functional

import mpirpc
from mpirpc import RRef, WorkerInfo
from mpirpc._public import exported_by
from mpirpc._stand_ins.tensor import stand_in_for
from mpirpc._state.remote import Chunk, Place
from mpirpc.autograd.internal import current_context
from mpirpc.nn import _chunks
from mpirpc.nn._distinct import Distinct, distinct, expand
from mpirpc.nn._proxy import LoadResult, RemoteChild, State, parse_place
from mpirpc.nn._torch_private import TENSOR_TABLES
from mpirpc.rpc.internal import call_each
from mpirpc.sharding.internal import Box, chunk

Workers = Iterable[str | int | WorkerInfo]
Device = torch.device | str | int | None
_T = TypeVar("_T", bound="_RemoteTable")


class _Fetched(NamedTuple):
    """A lookup's distinct rows, as a small table that stands for the whole one."""

    weight: torch.Tensor
    found: Distinct
    padding_idx: int | None

    def in_place_of(self, input: torch.Tensor) -> torch.Tensor:
        """Return the ids in the small table that stand for the lookup's own."""
        inverse = torch.from_numpy(self.found.inverse)
        return inverse.to(input.device, input.dtype).view(input.shape)


class _RemoteTable(RemoteChild):
    def _build(
        self,
        workers: Workers,
        local: torch.nn.Embedding | torch.nn.EmbeddingBag,
        weight: torch.Tensor | None,
        device: Device,
    ) -> None:
        """`local` is torch's module on the meta device, which has checked the arguments."""
        torch.nn.Module.__init__(self)
        if local.sparse and local.scale_grad_by_freq:
            raise ValueError(
                "torch has no sparse gradient with scale_grad_by_freq: drop one of them"
            )
        self.num_embeddings, self.embedding_dim = local.num_embeddings, local.embedding_dim
        self.padding_idx, self.max_norm = local.padding_idx, local.max_norm
        self.norm_type, self.scale_grad_by_freq = local.norm_type, local.scale_grad_by_freq
        self.sparse, self._trains = local.sparse, local.weight.requires_grad
        places, devices = _cut(workers, self.num_embeddings, device)
        table, dtype = uuid.uuid4().hex, local.weight.dtype
        calls = []
        for number, (owner, start, stop) in enumerate(places):
            shape = (stop - start, self.embedding_dim)
            arguments = (Chunk(table, places, number), shape, dtype, devices[number], self._trains)
            calls.append((owner, arguments))
        self._places = places
        self._stand_ins: torch.nn.Module | None = None
        self._rrefs: list[RRef[Parameter]] = call_each(_chunks.build, calls)
        if weight is None:
            self.reset_parameters()
        else:
            self._write(weight, takes_dtype=False)

    def _on_chunks(
        self, function: Callable[..., Any], arguments: Callable[[Place], tuple[Any, ...]]
    ) -> list[Any]:
        pairs = zip(self._places, self._rrefs, strict=True)
        return call_each(function, [(at.owner, (rref, *arguments(at))) for at, rref in pairs])

    def _padding_row(self, place: Place) -> int | None:
        row = self.padding_idx
        return row - place.start if row is not None and place.start <= row < place.stop else None

    def reset_parameters(self) -> None:
        """Draw the table anew from N(0, 1), with a seed that this process's generator gives."""
        seed = int(torch.randint(1 << 32, (), device="cpu"))
        self._on_chunks(_chunks.randomize, lambda place: (seed, self._padding_row(place)))

    def remote_parameters(self, recurse: bool = True) -> list[RRef[Parameter]]:
        """Refer to the table's rows, for a DistributedOptimizer.

        Args:
            recurse: Ignored, since a table has no children.

        Returns:
            An RRef to each owner's rows, in order.
        """
        return list(self._rrefs)

    def __remote_parts__(self) -> list[RRef[Parameter]]:
        """Return what the owners must save for a checkpoint. See `_state/remote.py`."""
        return list(self._rrefs)

    def _fetch(self, input: torch.Tensor) -> _Fetched:
        if torch.compiler.is_compiling():  # which would put its own imitation in place of NumPy
            return torch.compiler.disable(self._fetch)(input)
        self._check(input)
        batch = input.cpu().numpy().ravel()
        if len(batch) and not 0 <= batch.min() <= batch.max() < self.num_embeddings:
            raise IndexError(
                f"index out of range: {type(self).__name__} has {self.num_embeddings:,} rows, and "
                f"was asked for row {batch.min() if batch.min() < 0 else batch.max()}"
            )
        ids = (found := distinct(batch, self.num_embeddings)).ids
        ends = [0, *ids.searchsorted([place.stop for place in self._places]).tolist()]
        has_gradient = self._requires_grad() and torch.is_grad_enabled()
        settings = (self.max_norm, self.norm_type, self.sparse, has_gradient)
        if has_gradient and current_context() is None and self._stand_ins is None:
            self._shadow()  # the calls' nodes need edges to the stand-ins
        calls: list[tuple[int, tuple[Any, ...]]] = []
        for place, rref, span in zip(
            self._places, self._rrefs, itertools.pairwise(ends), strict=True
        ):
            # An owner with no row to give still needs a gradient of zeros, since in one process the
            # optimizer would count the step for its rows, and apply momentum and decay to them.
            if span[0] < span[1] or has_gradient or not (len(ids) or calls):
                rows = torch.from_numpy(ids[slice(*span)] - place.start)
                calls.append((place.owner, (rref, rows, self._padding_row(place), *settings)))
        parts = [part.to(input.device) for part in call_each(_chunks.look_up, calls)]
        padding = None
        if self.padding_idx is not None:
            at = int(ids.searchsorted(self.padding_idx))
            padding = at if at < len(ids) and ids[at] == self.padding_idx else None
        return _Fetched(_joined(parts), found, padding)

    def _check(self, input: torch.Tensor) -> None:
        kind = type(self).__name__
        if not isinstance(input, torch.Tensor):
            raise TypeError(f"{kind} takes a tensor of ids, not {type(input).__name__}")
        if input.is_nested or input.layout is not torch.strided:
            raise ValueError(f"{kind} takes no nested or sparse input: pass its values")
        if input.dtype not in (torch.int32, torch.int64):
            raise RuntimeError(f"{kind} takes ids of torch.int32 or torch.int64, not {input.dtype}")

    def _write(self, weight: torch.Tensor, takes_dtype: bool) -> None:
        rows = weight.detach()
        self._on_chunks(_chunks.write, lambda at: (rows[at.start : at.stop], takes_dtype))

    def _fetch_state(self) -> State:
        return {"weight": _joined(self._on_chunks(_chunks.read, lambda _: ()))}, {}

    def _send_state(self, state: State, assign: bool) -> LoadResult:
        values, shape = state[0], (self.num_embeddings, self.embedding_dim)
        result = LoadResult([], [key for key in values if key != "weight"], [])
        if "weight" not in values:
            result.missing.append("weight")
        elif not isinstance(weight := values["weight"], torch.Tensor):
            result.errors.append(f"expected a torch.Tensor for weight, not {type(weight)}")
        elif weight.shape != shape:
            result.errors.append(
                f"size mismatch for weight: copying a param with shape {weight.shape} from "
                f"checkpoint, the shape in current model is {torch.Size(shape)}."
            )
        else:
            self._write(weight, assign)
            if assign:
                self._refresh_stand_ins()
        return result

    def _location(self) -> str:
        return ", ".join(rref.owner_name() for rref in self._rrefs)

    def extra_repr(self) -> str:
        """Return the table's shape and its owners, for `repr`."""
        return f"{self.num_embeddings}, {self.embedding_dim}, on {self._location()}"

    def _shadow(self) -> torch.nn.Module:
        if self._stand_ins is None:
            members = self._on_chunks(_chunks.describe, lambda _: ())
            names = ["weight"] if len(members) == 1 else [f"weight{n}" for n in range(len(members))]
            shadow = torch.nn.Module()
            vars(shadow)[TENSOR_TABLES[0]].update(
                zip(names, map(stand_in_for, members), strict=True)
            )
            vars(self)["_stand_ins"] = shadow  # as no child, which the state dict would include
        return vars(self)["_stand_ins"]

    def _requires_grad(self) -> bool:
        if self._stand_ins is None:
            return self._trains
        return any(each.requires_grad for each in vars(self._stand_ins)[TENSOR_TABLES[0]].values())

    def _convert(self, dtypes: dict[torch.dtype, torch.dtype]) -> None:
        self._on_chunks(_chunks.convert, lambda _: (dtypes,))
        self._refresh_stand_ins()

    def _refresh_stand_ins(self) -> None:
        if (old := self._stand_ins) is not None:  # which keeps them alive meanwhile
            self._stand_ins = None
            self._shadow()
            del old

    def _find(self, name: str) -> Any:
        if name == "weight" and len(vars(self).get("_places", ())) > 1:
            raise AttributeError(
                f"the weight of a {type(self).__name__} is on {self._location()}: use parameters() "
                "or remote_parameters() for its chunks, or state_dict() for a copy"
            )
        return super()._find(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and len(self._places) > 1:
            raise ValueError(
                f"cannot replace the weight of a {type(self).__name__}, which is on "
                f"{self._location()}. To give it new values, use load_state_dict."
            )
        super().__setattr__(name, value)

    def _note_own_attributes(self) -> None:
        self._own_attributes = {*vars(self), "_own_attributes"}

    def __reduce__(self) -> Any:
        self._check_sendable()
        names = self._own_attributes - {*vars(torch.nn.Module()), "_own_attributes"}
        attributes = {name: vars(self)[name] for name in (*names, "training")}
        return _attached, (
            type(self),
            attributes | {"_stand_ins": None, "_trains": self._requires_grad()},
        )


def _attached(cls: type[_T], attributes: dict[str, Any]) -> _T:
    table = cls.__new__(cls)
    torch.nn.Module.__init__(table)
    vars(table).update(attributes)
    table._note_own_attributes()
    return table


@exported_by("mpirpc.nn")
class RemoteEmbedding(_RemoteTable):
    """`torch.nn.Embedding`, with its rows cut over workers as `torch.chunk` would cut them.

    Args:
        workers: A list of names, ranks, `WorkerInfo`s, or places such as "ps0/cuda:0".
        num_embeddings: The number of rows.
        embedding_dim: The length of a row.
        padding_idx: A row that starts as zeros and gets no gradient.
        max_norm: A row that is looked up is first scaled down to this norm, on its owner.
        norm_type: The order of that norm.
        scale_grad_by_freq: Divide a row's gradient by its count in the batch.
        sparse: Give the owners sparse gradients.
        _weight: Values to start from, which are copied to the owners.
        _freeze: Give the table no gradient.
        device: Where the owners keep their rows, unless `workers` says.
        dtype: That of the rows.

    Raises:
        TypeError: `workers` is one worker, not a list.
        ValueError: `workers` is empty, a device is named twice or is "meta", or the options do not
            go together.
    """

    def __init__(
        self,
        workers: Workers,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = (num_embeddings, embedding_dim)
        settings = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        meta = _on_meta(_weight, shape, dtype)
        local = torch.nn.Embedding(num_embeddings, embedding_dim, *settings, meta, _freeze)
        self._build(workers, local, _weight, device)
        self._note_own_attributes()

    @classmethod
    def from_pretrained(
        cls, workers: Workers, embeddings: torch.Tensor, freeze: bool = True, **kwargs: Any
    ) -> RemoteEmbedding:
        """Make a table that starts as a copy of `embeddings`.

        Args:
            workers: As for the constructor.
            embeddings: The rows.
            freeze: Give the table no gradient.
            **kwargs: For the constructor.

        Returns:
            The table.

        Raises:
            ValueError: `embeddings` does not have two dimensions.
        """
        rows, width = _shape_of(embeddings)
        return cls(workers, rows, width, _weight=embeddings, _freeze=freeze, **kwargs)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Look rows up, on all their owners at once.

        Args:
            input: Ids of any shape, as int32 or int64.

        Returns:
            A row for each id, on the device of `input`.

        Raises:
            IndexError: An id is out of range. Nothing has been sent.
            TypeError: `input` is no tensor.
            ValueError: It is nested or sparse.
            RuntimeError: It has another dtype.
        """
        fetched = self._fetch(input)  # the padding row's owner drops its gradient
        if self.scale_grad_by_freq:
            ids = fetched.in_place_of(input)
            return functional.embedding(ids, fetched.weight, scale_grad_by_freq=True)
        return expand(fetched.weight, fetched.found).view(*input.shape, self.embedding_dim)


@exported_by("mpirpc.nn")
class RemoteEmbeddingBag(_RemoteTable):
    """`torch.nn.EmbeddingBag`, with its rows cut over workers as `torch.chunk` would cut them.

    Args:
        workers: A list of names, ranks, `WorkerInfo`s, or places such as "ps0/cuda:0".
        num_embeddings: The number of rows.
        embedding_dim: The length of a row.
        max_norm: A row that is looked up is first scaled down to this norm, on its owner.
        norm_type: The order of that norm.
        scale_grad_by_freq: Divide a row's gradient by its count in the batch.
        mode: How a bag is reduced: "sum", "mean" or "max".
        sparse: Give the owners sparse gradients.
        _weight: Values to start from, which are copied to the owners.
        include_last_offset: The offsets end with the length of the input.
        padding_idx: A row that starts as zeros and gets no gradient, and that bags leave out.
        device: Where the owners keep their rows, unless `workers` says.
        dtype: That of the rows.
        _freeze: Give the table no gradient.

    Raises:
        TypeError: `workers` is one worker, not a list.
        ValueError: `workers` is empty, a device is named twice or is "meta", or the options do not
            go together.
    """

    def __init__(
        self,
        workers: Workers,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        _freeze: bool = False,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode has to be one of sum, mean or max, not {mode!r}")
        if mode == "max" and (sparse or scale_grad_by_freq):
            raise ValueError("mode='max' supports neither sparse nor scale_grad_by_freq")
        shape = (num_embeddings, embedding_dim)
        settings = (max_norm, norm_type, scale_grad_by_freq, mode, sparse)
        meta = _on_meta(_weight, shape, dtype)
        local = torch.nn.EmbeddingBag(
            num_embeddings, embedding_dim, *settings, meta, padding_idx=padding_idx
        )
        self._build(workers, local.requires_grad_(not _freeze), _weight, device)
        self.mode, self.include_last_offset = mode, include_last_offset
        self._note_own_attributes()

    @classmethod
    def from_pretrained(
        cls, workers: Workers, embeddings: torch.Tensor, freeze: bool = True, **kwargs: Any
    ) -> RemoteEmbeddingBag:
        """Make a table that starts as a copy of `embeddings`.

        Args:
            workers: As for the constructor.
            embeddings: The rows.
            freeze: Give the table no gradient.
            **kwargs: For the constructor.

        Returns:
            The table.

        Raises:
            ValueError: `embeddings` does not have two dimensions.
        """
        rows, width = _shape_of(embeddings)
        return cls(workers, rows, width, _weight=embeddings, _freeze=freeze, **kwargs)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Look rows up, on all their owners at once, and reduce each bag here.

        Args:
            input: Ids as int32 or int64: a bag in each row, or all bags in one dimension.
            offsets: Where each bag starts, if `input` has one dimension.
            per_sample_weights: A factor for each id, if the mode is "sum".

        Returns:
            A row for each bag, on the device of `input`.

        Raises:
            IndexError: An id is out of range. Nothing has been sent.
            TypeError: `input` is no tensor.
            ValueError: It is nested or sparse.
            RuntimeError: It has another dtype.
        """
        fetched = self._fetch(input)
        return functional.embedding_bag(
            fetched.in_place_of(input),
            fetched.weight,
            offsets,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=fetched.padding_idx,
        )


def _on_meta(
    weight: torch.Tensor | None, shape: tuple[int, int], dtype: torch.dtype | None
) -> torch.Tensor:
    if weight is not None:  # whose dtype counts, as in torch
        return torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return torch.empty(shape, dtype=dtype, device="meta")


def _shape_of(embeddings: torch.Tensor) -> tuple[int, int]:
    if embeddings.dim() != 2:
        raise ValueError(f"embeddings must have 2 dimensions, not {embeddings.dim()}")
    return embeddings.shape[0], embeddings.shape[1]


def _cut(workers: Workers, rows: int, device: Device) -> tuple[tuple[Place, ...], list[str]]:
    """Return the chunks that have rows, and their devices. An empty table keeps its first chunk."""
    if isinstance(workers, str | int | WorkerInfo):
        raise TypeError(f"workers must be a list of workers, such as [{workers!r}]")
    if not (workers := list(workers)):
        raise ValueError("workers is empty: a table needs at least one worker")
    places, devices = [], []
    for number, worker in enumerate(workers):
        on, own_device = parse_place(worker) if isinstance(worker, str) else (worker, None)
        if own_device is not None and device is not None:
            raise ValueError(f"{worker!r} names a device, and so does device={device!r}: drop one")
        chosen = own_device or str(torch.device("cpu" if device is None else device))
        if chosen == "meta":
            raise ValueError("device='meta' is not needed: only the owners allocate the table")
        owner = mpirpc.get_worker_info(on).id
        (start,), (size,) = chunk(Box.whole((rows,)), 0, len(workers), number)
        if size or not number:
            places.append(Place(owner, start, start + size))
            devices.append(chosen)
    return tuple(places), devices


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    if not torch.is_autocast_enabled(kind := parts[0].device.type):
        return torch.cat(parts)
    with torch.autocast(kind, enabled=False):  # under which `cat` refuses the other 16-bit dtype
        return torch.cat(parts)
