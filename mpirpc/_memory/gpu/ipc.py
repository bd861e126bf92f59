"""GPU memory that two processes of a host share, through CUDA's driver.

Sharing the user's tensor itself would save a copy. But memory from torch's allocator may have no
IPC handle, and a handle would keep the allocator's whole segment alive. So data is copied through
an area of our own, which is made once, opened once by its peer, and never freed.

There is no lock here. The flows of `_mpi/transfer/staged.py` take turns on an area.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

from mpirpc._memory.gpu import _torch_private
from mpirpc._memory.gpu.buffers import bytes_on

SLOT_BYTES = 16 << 20
SLOTS = 4

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    """Call a function of the driver, and raise OSError if it fails."""
    if status := getattr(driver(), name)(*arguments):
        text = ctypes.c_char_p()
        driver().cuGetErrorName(status, ctypes.byref(text))
        raise OSError(f"{name} gave {text.value.decode() if text.value else status}")


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """Return the device's primary context, which is the one that torch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextlib.contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(device.index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


class Area:
    """A few slots of GPU memory: new ones, or, given a `handle`, those of another process.

    Raises OSError if the driver is missing or refuses.
    """

    def __init__(self, device: torch.device, handle: bytes | None = None) -> None:
        self.device, size = device, SLOTS * SLOT_BYTES
        self._address = address = ctypes.c_uint64()
        raw = _Handle.from_buffer_copy(handle) if handle else _Handle()
        with _in_context(device):
            if handle:
                _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), raw, _LAZY_ENABLE_PEER_ACCESS)
            else:
                _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
                _call("cuIpcGetMemHandle", ctypes.byref(raw), address)
        self.handle = bytes(raw)
        storage = _torch_private.storage_at(address.value, size, device)
        with torch.inference_mode(False):
            self.slots = [bytes_on(storage, at, SLOT_BYTES) for at in range(0, size, SLOT_BYTES)]

    def close(self) -> None:
        """Close another process's area. No copy may still be reading it."""
        self.slots = []
        with _in_context(self.device):
            _call("cuIpcCloseMemHandle", self._address)
