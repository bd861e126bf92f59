"""Pickles a value, and sets its dense tensors, large arrays and RRefs aside.

The pickle refers to those only by number. The receiver rebuilds them first, and then reads the
pickle.

The obvious way is to reduce each tensor to a call such as `_tensor(3)`, and that is the fallback
here. But a reducer is a Python call for every tensor, and the pickle names `_tensor` by module and
name, which the reader must import and look up. For a state dict, or a small message, that is much
of the time.

So the pickler's memo is filled beforehand, with our commonest functions and with the tensors of
long containers. For an object in its memo, a pickler writes only the index, and calls nothing. The
reader's memo must then match. To that end the pickle is prefixed with a few opcodes, each of which
takes the next item of `pickle.loads`'s `buffers` and memoizes it. That works because pickle does
not check that those items are buffers.

An `Encoder` is used by one thread at a time.
"""

from __future__ import annotations

import copyreg
import functools
import itertools
import pickle
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import cloudpickle
import torch

from mpirpc._memory.gpu import streams
from mpirpc._memory.kinds import are_dense, is_dense, is_dense_on_any_device
from mpirpc._protocol.wire import DeviceMap
from mpirpc.rpc._grad.call_graphs import Arrival
from mpirpc.rpc._grad.constants import Contextless
from mpirpc.rpc._grad.contexts import Context, Linking
from mpirpc.rpc._grad.nodes import linked
from mpirpc.rpc._serialization import captured, interactive_code, local_classes, reducers
from mpirpc.rpc._serialization.fingerprint import Fingerprinter, clear_memo
from mpirpc.rpc._serialization.returned import Returned
from mpirpc.rpc._torch_private import own_parameters

Reducer = Callable[[Any], Any]
GpuTensor = tuple[torch.Tensor, str | None]  # with its device on the receiver, if the map names one

_REMEMBERED_TYPES = 256
_LONG = 8  # a container with this many items is checked for tensors
_SEARCHED = 16  # the most containers of one value that are looked into
_CONTAINERS = frozenset((tuple, list, dict, OrderedDict))
# With these, a tensor that requires grad is linked on arrival, by `call_graphs.py`.
AS_ARRIVALS = (Contextless.ARGUMENTS, Contextless.RESULT)
_GENERATORS = (types.GeneratorType, types.AsyncGeneratorType)
# Opcodes that take the reader's next "buffer", and either put it in the memo or pass over it.
_REMEMBER, _SKIP = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP, pickle.NEXT_BUFFER + pickle.POP


class CarriedRRef(Protocol):
    """What the serialization needs of an RRef, whose class is in a higher layer."""

    _id: int
    _owner: int
    _is_constant: bool

    def _may_have_graph(self) -> bool: ...


class ThroughHost(dict[str, str]):
    """A device map under which a GPU's tensors go by blocking copies, as tensors of the CPU."""


class _PicklingState(threading.local):
    encoder: Encoder | None = None  # the one that is pickling a message on this thread
    rrefs: Sequence[object] = ()  # those of the message that this thread is unpickling


pickling = _PicklingState()


def _tensor(number: int) -> torch.Tensor:
    """Stands in a pickle for "the message's tensor of this number". It is never called.

    `load` puts a look-up in the message's own tensors at this function's index in the memo.
    """
    raise NotImplementedError


def _arrival(make: Callable[..., torch.Tensor], arguments: Any, is_leaf: bool) -> torch.Tensor:
    """Stands in a pickle for a tensor that is to be linked on arrival. See `_tensor`.

    In a context, a `LeafLink` takes the place of `is_leaf`.
    """
    raise NotImplementedError


def _note_arrival(arrivals: list[Arrival], make: Any, arguments: Any, is_leaf: bool) -> Any:
    arrivals.append((tensor := make(*arguments), is_leaf))
    return tensor


def _rref(number: int) -> object:
    """Return the RRef of this number in the message that is being unpickled.

    Unlike `_tensor` this must really work, because a program's own pickler may be at work inside
    ours. That one does not share our memo, and refers to this function by name.
    """
    return pickling.rrefs[number]


def _constant_rref(number: int) -> object:
    """Like `_rref`, with the mark that `constants.py` describes."""
    rref: Any = pickling.rrefs[number]
    rref._is_constant = True
    return rref


_AS_THEY_ARE = (_rref, linked, OrderedDict)  # these are the same objects in the reader's memo
_KNOWN = (_tensor, _arrival, *_AS_THEY_ARE)
_MEMO = {id(known): (at, known) for at, known in enumerate(_KNOWN)}
_START = pickle.PROTO + b"\5" + _REMEMBER * len(_KNOWN)


def load(
    body: Any,
    tensors: list[torch.Tensor],
    gpu_tensors: Sequence[torch.Tensor],
    rrefs: Sequence[object],
    arrays: Iterable[object],
    arrivals: list[Arrival],
) -> object:
    """Unpickle what an `Encoder` wrote, given the objects that it set aside.

    The tensors that were in its `linked` are added to `arrivals`, in the same order.
    """
    # GPU tensors have negative numbers, so they are counted from the end.
    lookup = ([*tensors, *reversed(gpu_tensors)] if gpu_tensors else tensors).__getitem__
    buffers = itertools.chain(
        (lookup, functools.partial(_note_arrival, arrivals)), _AS_THEY_ARE, tensors, arrays
    )
    if not rrefs:
        return pickle.loads(body, buffers=buffers)
    outer = pickling.rrefs
    # Restore it on both paths. A signal's exception at the start of a `finally` would skip that.
    try:
        pickling.rrefs = rrefs
        value = pickle.loads(body, buffers=buffers)
        pickling.rrefs = outer
    except BaseException:
        pickling.rrefs = outer
        raise
    return value


class _PlainPickler(pickle.Pickler):
    """The C pickler, as a subclass so that an instance can be given a `reducer_override`."""


class CodePickler(cloudpickle.Pickler):
    """The slower pickler, for a value that holds code which pickle cannot send by name.

    It sends a function or a class by value only if the other rank could not find it by name.
    cloudpickle alone would do so for everything in `__main__`.
    """

    reduce_first: Reducer  # the encoder's reducer, for all that is not code

    def dump(self, value: object) -> None:
        # The list is pickled after the value, by when it has been filled.
        self._code: list[Any] = []
        super().dump(captured.ValueWithCode(value, self._code))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            return interactive_code.reduce_code(value)
        if type(value) is captured.ValueWithCode:
            return NotImplemented
        if not isinstance(value, interactive_code.KINDS):
            return self.reduce_first(value)
        if not interactive_code.goes_by_value(value):
            return NotImplemented
        if isinstance(value, interactive_code.CACHED):
            return interactive_code.reduce_cached(value)
        if (reduced := super().reducer_override(value)) is NotImplemented:
            return reduced
        self._code.append(value)
        if isinstance(value, type):
            return local_classes.reduce_class(value, reduced, _digest_of)
        if captured.is_programs(value):
            captured.check_assigns_no_global(value)
        return reduced


def _digest_of(cls: type) -> bytes:
    outer, fingerprinter = pickling.encoder, Fingerprinter()
    try:
        pickling.encoder = fingerprinter
        return fingerprinter.digest(cls)
    finally:
        pickling.encoder = outer


class Encoder:
    """One pickler, and the objects that it has set aside from the current value."""

    def __init__(
        self, table: Mapping[type, Reducer], inline_bytes: int, kind: Any = _PlainPickler
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.rrefs: list[CarriedRRef] = []
        self.arrays: list[memoryview] = []
        self.gpu_tensors: list[GpuTensor] = []  # dense tensors that are on a GPU at either end
        self.linked: list[torch.Tensor] = []  # those that require grad, with no context
        self._of_modules: set[int] = set()  # the ids of the parameters of a result's modules
        self._context: Linking = None
        self._returned: Returned | None = None
        self._devices: DeviceMap | None = None
        self._moved: dict[Any, torch.Tensor] = {}  # see `_reduce_device`
        self._on_host: set[int] = set()  # the ids of the CPU copies that it has made
        self._table = table
        self._containers = _CONTAINERS - table.keys()
        self._plain_tensor = None if torch.Tensor in table else torch.Tensor
        self._inline_bytes = inline_bytes
        self._reducers: dict[type, Reducer | None] = {}  # a cache of `_reducer_for`
        self._chunks: list[bytes] = []
        file = types.SimpleNamespace(write=self._chunks.append)
        self._pickler = kind(file, 5, buffer_callback=self._is_in_band)
        hook = "reducer_override" if kind is _PlainPickler else "reduce_first"
        setattr(self._pickler, hook, self._reduce)

    def encode(
        self, value: object, context: Linking, devices: DeviceMap | None, returned: Returned | None
    ) -> bytes:
        """Return the pickle of a value. After an exception, this encoder cannot be used again."""
        self._context, self._devices, self._returned = context, devices, returned
        outer, memo, known = pickling.encoder, _MEMO, 0
        if type(value) in self._containers and not devices and (found := self._search(value)):
            self.tensors, known = [*found.values()], len(found)
            if returned is not None:
                returned.meet(self.tensors)
            memo = _MEMO | dict(zip(found, enumerate(self.tensors, len(_MEMO)), strict=True))
        self._pickler.memo = memo
        try:  # with no `finally`, for the reason given in `load`
            pickling.encoder = self
            self._pickler.dump(value)
            pickling.encoder = outer
        except BaseException:
            pickling.encoder = outer
            self.discard()
            raise
        start = _START + _REMEMBER * known + _SKIP * (len(self.tensors) - known)
        data = b"".join((start, *self._chunks))
        self._context = self._returned = None
        clear_memo(self._pickler)
        self._chunks.clear()
        self._of_modules.clear()
        if self._moved:
            self._moved, self._on_host = {}, set()
        return data

    def discard(self) -> None:
        """Let go of everything now.

        The encoder and its pickler form a cycle, which would keep the value's tensors and RRefs
        alive until the next garbage collection.
        """
        if vars(self):
            clear_memo(self._pickler)
            vars(self).clear()

    def _search(self, value: Any) -> dict[int, torch.Tensor]:
        """Return, by id, the dense tensors in the long containers near the top of a value."""
        found: dict[int, torch.Tensor] = {}
        queue, kind = [value], self._plain_tensor
        for container in queue:
            items = container.values() if isinstance(container, dict) else container
            if len(items) < _LONG:
                for item in items:
                    if type(item) in self._containers and len(queue) < _SEARCHED:
                        queue.append(item)
            elif type(next(iter(items))) is kind:
                tensors = [item for item in items if type(item) is kind]
                if are_dense(tensors):
                    found.update(zip(map(id, tensors), tensors, strict=True))
        return found

    def carry(self, rref: CarriedRRef) -> Any:
        """Set an RRef aside, and return its reduction. `RRef.__reduce__` calls this."""
        self.rrefs.append(rref)
        is_constant = rref._is_constant or self._context is Contextless.CONSTANT
        make = _constant_rref if is_constant and rref._may_have_graph() else _rref
        return make, (len(self.rrefs) - 1,)

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """Return True to have a buffer copied into the pickle. A large one is set aside instead."""
        view = buffer.raw()
        if len(view) <= self._inline_bytes:
            return True
        self.arrays.append(view)
        return False

    def _reduce(self, value: Any) -> Any:
        """The pickler's hook for each object. NotImplemented leaves the object to pickle."""
        if self._returned is not None and isinstance(value, torch.Tensor):
            self._returned.meet((value,))
        if type(value) is self._plain_tensor and not self._devices and is_dense(value):
            self.tensors.append(value)
            return _tensor, (len(self.tensors) - 1,)
        try:
            reducer = self._reducers[type(value)]
        except KeyError:
            if len(self._reducers) > _REMEMBERED_TYPES:
                self._reducers.clear()
            reducer = self._reducers[type(value)] = self._reducer_for(type(value))
        if reducer is not None:
            return reducer(value)
        is_mains = isinstance(value, interactive_code.KINDS) and value.__module__ == "__main__"
        if is_mains and interactive_code.is_interactive(value):
            raise pickle.PicklingError("only a CodePickler can send this")
        return NotImplemented

    def _reducer_for(self, cls: type) -> Reducer | None:
        """Return the reducer for a class, or None. The user's goes first, and may defer to ours."""
        ours: Reducer | None = None
        if cls is torch.Tensor:
            ours = self._reduce_tensor
        elif issubclass(cls, torch.Tensor):
            ours = self._reduce_subclass
        elif issubclass(cls, torch.jit.ScriptModule):
            ours = reducers.reduce_script_module
        elif issubclass(cls, torch.nn.Module):
            ours = self._note_module
        elif cls in _GENERATORS and cls not in copyreg.dispatch_table:
            ours = reducers.refuse_generator
        theirs = self._table.get(cls)
        if theirs is None or ours is None:
            return theirs or ours
        return lambda value: ours(value) if (it := theirs(value)) is NotImplemented else it

    def _note_module(self, module: torch.nn.Module) -> Any:
        """A module in a result is a copy to keep, so no gradient goes back to its original."""
        if self._context is Contextless.RESULT:
            self._of_modules.update(map(id, own_parameters(module)))
        return NotImplemented

    def _link(self, tensor: torch.Tensor) -> Any:
        self.linked.append(tensor)
        return _arrival, (*reducers.reduce_unlinked(tensor), tensor.is_leaf)

    def _reduce_subclass(self, tensor: torch.Tensor) -> Any:
        if hasattr(type(tensor), "__remote_parameter__"):  # a stand-in pickles itself
            return NotImplemented
        if (
            tensor.requires_grad
            and self._context in AS_ARRIVALS
            and id(tensor) not in self._of_modules
        ):
            return self._link(tensor)
        reduced, context = reducers.reduce_subclass(tensor), self._context
        if reduced is NotImplemented and type(context) is Context and self._follows(tensor):
            return _arrival, (*reducers.reduce_parameter(tensor), context.record_leaf(tensor))
        return reduced

    def _follows(self, tensor: torch.Tensor) -> bool:
        """Whether a context must bring this tensor's gradient back, although it arrives as a leaf.

        A result is pickled in its handler's grad mode, which says nothing of its caller's.
        """
        return (
            isinstance(tensor, torch.nn.Parameter)
            and not torch.nn.parameter.is_lazy(tensor)
            and tensor.requires_grad
            and (self._returned is not None or torch.is_grad_enabled())
        )

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """Peel one property off a tensor, or set the tensor aside once it is dense.

        Each reduction holds simpler tensors, which the pickler brings here in turn.
        """
        if tensor.requires_grad:
            if self._context in AS_ARRIVALS:
                return self._link(tensor)
            return reducers.reduce_gradient(tensor, self._context)
        if tensor.__dict__:
            return reducers.reduce_attributes(tensor)
        target = (self._devices or {}).get(str(tensor.device))
        ends = {tensor.device.type, (target or "cpu").partition(":")[0]}
        is_for_gpu = ends - {"cpu"} == {streams.KIND} and id(tensor) not in self._on_host
        is_for_gpu &= type(self._devices) is not ThroughHost
        if is_for_gpu and not (tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn):
            if not is_dense_on_any_device(tensor):
                return reducers.reduce_layout(tensor)
            self.gpu_tensors.append((tensor, target))
            return _tensor, (-len(self.gpu_tensors),)
        is_staged = id(tensor) in self._on_host or (tensor.is_cpu and not is_dense(tensor))
        if not (is_staged or tensor.is_meta) and (target or not tensor.is_cpu):
            return self._reduce_device(tensor, target or "cpu")
        if is_dense(tensor):
            self.tensors.append(tensor)
            return _tensor, (len(self.tensors) - 1,)
        return reducers.reduce_layout(tensor)

    def _reduce_device(self, tensor: torch.Tensor, target: str) -> Any:
        """Send a tensor through a blocking copy to the CPU, where no faster way applies.

        Tensors that are the same view of the same memory are copied once, and arrive tied.
        """
        view: Any = id(tensor)
        if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_conj()):
            view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        first = self._moved.setdefault(view, tensor)
        if first is not tensor:
            return torch.Tensor.detach, (first,)
        on_host = tensor.detach().cpu()
        self._on_host.add(id(on_host))
        return reducers.on_device, (on_host, target)
