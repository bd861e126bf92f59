"""Digests of what code that goes by value has captured, to tell whether that has changed."""

from __future__ import annotations

import functools
import gc
import pickle
import sys
import types
from typing import Any

import cloudpickle
import torch
import xxhash

from mpirpc._memory.kinds import is_dense
from mpirpc._memory.views import bytes_of, is_freed
from mpirpc.rpc._serialization import interactive_code
from mpirpc.rpc._torch_private import MODULE_TABLES


def clear_memo(pickler: pickle.Pickler) -> None:
    """Like the pickler's own method, which can crash the interpreter.

    That method frees the memo's objects one by one, and only then empties the table. If a garbage
    collection runs meanwhile, it follows the table to freed objects. Freeing a tensor releases the
    GIL, so any other thread can start one.
    """
    _kept = gc.get_referents(pickler)  # all that a collection would follow
    pickler.clear_memo()


def _tagged(*facts: object) -> tuple[Any, ...]:
    """Return a reduction that only stands for these facts. No such pickle is ever loaded."""
    return tuple, (facts,)


def content_of(tensor: torch.Tensor) -> object:
    """Return a digest of the values, since autograd counts no write through `.data`."""
    if type(tensor) is torch.Tensor and is_dense(tensor) and tensor.is_contiguous():
        return _digest_of_bytes(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.layout is not torch.strided and not tensor.is_mkldnn:
        tensor = tensor.detach().to_sparse_coo().coalesce()
        return content_of(tensor.indices()), content_of(tensor.values())
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_plain or tensor.is_meta or tensor.is_nested or tensor.is_mkldnn or is_freed(tensor):
        return id(tensor)
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.detach()
    return _digest_of_bytes(tensor.cpu().resolve_conj().resolve_neg().contiguous())


def _digest_of_bytes(tensor: torch.Tensor) -> object:
    return str(tensor.dtype), (*tensor.shape,), xxhash.xxh3_128_digest(bytes_of(tensor))


class Fingerprinter(cloudpickle.Pickler):
    """Digests all that sending a value would send."""

    def __init__(self) -> None:
        self._hash = digest = xxhash.xxh3_128()
        file = types.SimpleNamespace(write=digest.update)
        super().__init__(file, 5, buffer_callback=lambda buffer: digest.update(buffer.raw()))

    def digest(self, value: object) -> bytes:
        self.dump(value)
        clear_memo(self)
        return self._hash.digest()

    def carry(self, rref: object) -> Any:
        """`RRef.__reduce__` calls this in place of the encoder's method."""
        return _tagged(hash(rref))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _tagged(content_of(value), value.requires_grad, str(value.device))
        if value is tuple or not isinstance(value, interactive_code.KINDS):
            return NotImplemented
        if not interactive_code.goes_by_value(value):
            return _tagged(value.__module__, value.__qualname__)
        if isinstance(value, interactive_code.CACHED):
            return _tagged(value.__wrapped__)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            reduced[2][0].pop("__slotnames__", None)  # pickling an instance adds it
        return reduced


class ReadTolerantFingerprinter(Fingerprinter):
    """Leaves out what an object may change when it is only read, such as its caches.

    Unless it `is_exact`, it also leaves out a module's mode and its gradients.
    """

    def __init__(self, is_exact: bool) -> None:
        super().__init__()
        self._is_exact = is_exact

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return _tagged(content_of(value), self._is_exact and self._training_state(value))
        kind = type(value)
        # Code is checked by itself, and a change to one of our handles reaches its owner.
        if isinstance(value, interactive_code.KINDS) or kind.__module__.startswith("mpirpc"):
            return _tagged(id(value))
        if kind in self.dispatch_table or kind is pickle.PickleBuffer:
            return NotImplemented
        try:
            reduced = value.__reduce_ex__(5)
        except Exception:  # a rule of the user's has sent it, or the call has put it there
            return _tagged(id(value))
        if isinstance(reduced, str):
            return _tagged(reduced)
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict:
            state = {name: it for name, it in state.items() if self._counts(value, name)}
        return tuple, (arguments,), state or None, items, pairs

    @staticmethod
    def _training_state(tensor: torch.Tensor) -> object:
        return tensor.requires_grad, str(tensor.device), tensor.grad if tensor.is_leaf else None

    def _counts(self, owner: object, name: object) -> bool:
        """Whether a change to this attribute is an update."""
        if not isinstance(name, str):
            return True
        if isinstance(owner, torch.nn.Module) and name in (*MODULE_TABLES, "training"):
            return self._is_exact or name != "training"
        is_cached = isinstance(getattr(type(owner), name, None), functools.cached_property)
        if is_cached or "cache" in name.lower() or name.lower().strip("_") in ("memo", "memos"):
            return False
        return not (name.startswith("_") and is_of_library(type(owner).__module__))


@functools.cache
def is_of_library(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "site-packages" in path or "dist-packages" in path
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    return module != "__main__" and (is_installed or is_standard)
