"""A simulated GPU, "sim", whose streams run late: a missing wait is a wrong value on any machine.

`install` makes it torch's accelerator for the rest of the process, so call it before mpirpc is
used. The first call compiles backend.cpp, which needs a C++ compiler.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

NAME = "sim"

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent


class Controls(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("contexts", "is_stalled", "is_frozen", "is_reachable", "largest_on_device"),
            *("largest_pinned", "refuses_ipc", "copies_to_host", "copies_to_device"),
        )
    ]


def build():
    names = ("backend.cpp", "streams.h", "__init__.py")
    sources = b"".join((_HERE / name).read_bytes() for name in names)
    digest = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:16]
    built = _HERE / "__pycache__" / f"backend-{digest}.so"
    built.parent.mkdir(exist_ok=True)
    with open(_HERE / "backend.cpp") as source:
        fcntl.flock(source, fcntl.LOCK_EX)  # every rank comes here at once
        if not built.exists():
            partial = built.with_suffix(".partial")
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", source.name]
            command += ["-DNDEBUG"]  # as torch was built, whose inline code this shares
            command += [f"-I{_TORCH}/include", f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", partial], check=True)
            partial.rename(built)
    return built


@functools.cache
def install():
    """Returns the library, whose `controls` are those of streams.h."""
    library = ctypes.CDLL(build())
    library.simulated_start.restype = ctypes.POINTER(Controls)
    torch.utils.rename_privateuse1_backend(NAME)
    library.controls = library.simulated_start().contents
    torch._register_device_module(NAME, _device_module())
    has_context = lambda index: bool(library.controls.contexts >> index & 1)  # noqa: E731
    setattr(torch._C, f"_{NAME}_hasPrimaryContext", has_context)
    _add_convolutions()
    return library


def _add_convolutions():
    """torch leaves these two to each backend. They make the host wait for the stream."""

    def forward(given, weight, bias, *terms):
        bias = None if bias is None else bias.cpu()
        return torch.convolution(given.cpu(), weight.cpu(), bias, *terms).to(given.device)

    def backward(gradient, given, weight, *terms):
        tensors = gradient.cpu(), given.cpu(), weight.cpu()
        found = torch.ops.aten.convolution_backward(*tensors, [gradient.shape[1]], *terms)
        return tuple(None if each is None else each.to(given.device) for each in found)

    torch.library.impl("aten::convolution_overrideable", "PrivateUse1", forward)
    torch.library.impl("aten::convolution_backward_overrideable", "PrivateUse1", backward)


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        _initialized=False,
        _lazy_init=lambda: setattr(module, "_initialized", True),
        _lazy_call=lambda function: function(),
        _is_in_bad_fork=lambda: False,
        is_initialized=lambda: module._initialized,
        is_available=lambda: True,
        device_count=lambda: 2,
        manual_seed_all=lambda seed: None,  # it draws from the CPU's generator
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        stream=lambda stream: stream,
        Stream=torch.Stream,
        Event=torch.Event,
    )
    return module
