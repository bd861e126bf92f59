"""Plain Python values as JSON and back, and the names of places in a state."""

from __future__ import annotations

import base64
import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc.errors import CheckpointError

Path = tuple[Hashable, ...]  # the keys that lead from the root of a state to one of its values

MAX_DEPTH = 64
SPARSE_MARK = "mpirpc.sparse_coo"  # the key that makes a stored dict a sparse tensor

_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUMm][0-9]{1,9}(\[[0-9a-zA-Z]+\])?")
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def quoted(path: Path) -> str:
    return repr(dotted(path)) if path else "the state"


def to_json(document: Any) -> str:
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise CheckpointError(
            f"{quoted(path[:4])} is nested more than {MAX_DEPTH} levels deep, or contains itself"
        )


def encode(value: Any, path: Path) -> Any:
    """Return a value in a form that JSON can hold. Refuse one that would not come back equal."""
    check_depth(path)
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if abs(value) <= 2**53 else {"int": format(value, "x")}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is str:
        # JSON would join two lone surrogates into one character.
        lone = not value.isascii() and _SURROGATE.search(value)
        return {"str": _base64(value.encode(errors="surrogatepass"))} if lone else value
    if kind in (bytes, bytearray):
        return {kind.__name__: _base64(value)}
    if kind is complex:
        return {"complex": [encode(value.real, path), encode(value.imag, path)]}
    if kind is torch.Size:
        return {"size": list(value)}
    if kind is torch.dtype and dtype_name(value) in DTYPES:
        return {"dtype": dtype_name(value)}
    if kind is torch.device:
        return {"device": str(value)}
    numpy = kind is np.ndarray or isinstance(value, np.generic)
    if numpy and _NUMPY_DTYPE.fullmatch(np.asarray(value).dtype.str):
        array = np.asarray(value)
        shape = list(array.shape) if kind is np.ndarray else None
        return {"numpy": [array.dtype.str, shape, _base64(array.tobytes())]}
    if isinstance(value, Mapping):
        pairs = [[encode_key(k, path), encode(v, (*path, k))] for k, v in value.items()]
        return {"counter" if kind is Counter else "dict": pairs}
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            items = [encode(item, (*path, at)) for at, item in enumerate(value)]
            return {tag: sorted(items, key=to_json) if "set" in tag else items}
    what = f"NumPy array of {value.dtype}" if kind is np.ndarray else kind.__qualname__
    raise CheckpointError(
        f"cannot store {quoted(path)}, of type {what}: checkpoints hold no pickles. Convert it to "
        "tensors and plain values, or give it state_dict and load_state_dict."
    )


def encode_key(key: Hashable, path: Path) -> Any:
    with contextlib.suppress(CheckpointError):
        encoded = encode(key, path)
        if decode(encoded) == key:
            return encoded
    raise CheckpointError(
        f"cannot store the key {key!r:.80} of {quoted(path)}: use strings, numbers or tuples"
    )


def decode(node: Any, depth: int = 0) -> Any:
    """Undo `encode`. Bad input raises one of the errors that `parsing` expects."""
    if node is None or type(node) in (bool, int, float, str):
        return node
    ((tag, body),) = node.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(item, depth + 1) for item in nested(body, depth))
    if tag in ("dict", "counter"):
        pairs = {decode(k, depth): decode(v, depth + 1) for k, v in nested(body, depth)}
        return Counter(pairs) if tag == "counter" else pairs
    return _SCALARS[tag](body)


def nested(body: Any, depth: int) -> list[Any]:
    """Return the children of a node that is `depth` levels deep, or raise if that is too deep."""
    if type(body) is not list:
        raise TypeError("expected a list")
    if depth >= MAX_DEPTH and body:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
    return body


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _numpy(body: list[Any]) -> Any:
    dtype, shape, data = body
    if not _NUMPY_DTYPE.fullmatch(dtype):
        raise ValueError(f"unknown NumPy dtype {dtype!r}")
    array = np.frombuffer(bytearray(_bytes(data)), np.dtype(dtype))
    return array.reshape(())[()] if shape is None else array.reshape(shape)


def _device(text: str) -> torch.device:
    try:
        return torch.device(str(text))
    except RuntimeError as error:
        raise ValueError(str(error)) from None


_SCALARS: dict[str, Any] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "str": lambda text: _bytes(text).decode(errors="surrogatepass"),
    "bytes": _bytes,
    "bytearray": lambda text: bytearray(_bytes(text)),
    "complex": lambda parts: complex(*(float(decode(part)) for part in parts)),
    "size": torch.Size,
    "dtype": DTYPES.__getitem__,
    "device": _device,
    "numpy": _numpy,
}
