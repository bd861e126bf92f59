"""Runs CUDA's operators on the CPU, since the stand-in's kernels do nothing.

Allocation, views, plain copies, streams, events and `record_stream` stay torch's own CUDA code.
An operator computes its values at once, however busy its stream is.
"""

import ctypes
import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_map

_FAR = 1 << 61  # as in runtime.cpp
_CYCLES_PER_SECOND = 2e9
_LEFT_TO_TORCH = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "as_strided", "view"),
    *("_reshape_alias", "unfold", "view_as_real", "view_as_complex", "_local_scalar_dense"),
    *("is_set_to", "is_pinned", "_pin_memory", "_resize_output_", "_efficientzerotensor"),
}
_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_runtime = ctypes.CDLL("libcuda.so.1")
_library = torch.library.Library("aten", "IMPL")


def _on_host(tensor):
    """Return a CPU tensor on the same memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    address, size = storage.data_ptr() & ~_FAR, storage.nbytes()
    memory = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _with_numbers_as_tensors(operator, args):
    """torch gives a kernel some tensors as Python numbers, and few operators take those back."""
    if torch._C._should_allow_numbers_as_tensors(operator._opname):
        return args
    kinds = [str(argument.type) for argument in operator._schema.arguments]
    return [
        torch.from_numpy(np.array(value)) if kind == "Tensor" and np.isscalar(value) else value
        for value, kind in zip(args, kinds, strict=False)
    ]


def _kernel_for(operator):
    def kernel(*args, **kwargs):
        args, given, devices = _with_numbers_as_tensors(operator, args), {}, []

        def to_host(value):
            if isinstance(value, torch.device) and value.type == "cuda":
                devices.append(value)
                return _CPU
            if isinstance(value, torch.Generator):
                return None
            if not (isinstance(value, torch.Tensor) and value.is_cuda):
                return value
            devices.append(value.device)
            if value.numel():
                alias = _on_host(value)
            else:  # the operator may resize it
                alias = torch.empty(value.shape, dtype=value.dtype, device=_CPU)
            given[id(alias)] = value, alias
            return alias

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in given:
                original = given[id(value)][0]
                if original.numel() or not value.numel():
                    return original
                made = original.resize_(value.shape)
            else:
                made = torch.empty_like(value, device=devices[0])
            if value.numel():
                _on_host(made).copy_(value)
            return made

        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            result = operator(*tree_map(to_host, args), **tree_map(to_host, kwargs))
            return tree_map(to_device, result)

    return kernel


def _copy(into, source, non_blocking=False):
    """Leave a copy to torch if it needs no kernel."""
    has_same_bits = into.is_conj() == source.is_conj() and into.is_neg() == source.is_neg()
    if (
        (into.dtype, into.shape) == (source.dtype, source.shape)
        and (has_same_bits or into.is_cpu or source.is_cpu)
        and into.is_contiguous()
        and source.is_contiguous()
    ):
        return torch.ops.aten.copy_.default.redispatch(_CPU_KEYS, into, source, non_blocking)
    if into.numel():
        with torch._C._AutoDispatchBelowADInplaceOrView():
            _on_host(into).copy_(_on_host(source))
    return into


def _sleep(cycles):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _runtime.stand_in_sleep(stream, ctypes.c_double(cycles / _CYCLES_PER_SECOND))


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            space, _, full_name = name.partition("::")
            base, _, overload = full_name.partition(".")
            if space == "aten" and base not in _LEFT_TO_TORCH:
                operator = getattr(getattr(torch.ops.aten, base), overload or "default")
                _library.impl(operator, _kernel_for(operator), "CUDA", allow_override=True)
        _library.impl("copy_", _copy, "CUDA")
    torch.cuda._sleep = _sleep
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
