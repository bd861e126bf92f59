"""These fail when torch changes a private name that mpirpc/_memory/gpu/_torch_private.py uses.

tests/gpu shows what the names do, since that takes an accelerator.
"""

import inspect
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mpirpc._memory.gpu import _torch_private


@pytest.mark.parametrize("module", [torch.cuda, torch.xpu])
def test_the_flag_that_says_whether_an_accelerator_has_started(module):
    assert _torch_private.starts_on_demand(module)
    assert "_initialized" in module.is_initialized.__code__.co_names
    assert _torch_private.test_of_start(module)() == module.is_initialized()


def test_the_calls_behind_torch_accelerator():
    assert "_accelerator_getStream(" in inspect.getsource(torch.accelerator.current_stream)
    assert "_accelerator_maybeExchangeDevice(" in inspect.getsource(torch.accelerator.device_index)


def test_a_storage_on_memory_of_our_own():
    tensor = torch.arange(4, dtype=torch.uint8)
    assert _torch_private.storage_at(tensor.data_ptr(), 4, tensor.device).tolist() == [0, 1, 2, 3]


def test_the_question_whether_a_device_has_a_context():
    assert hasattr(torch._C, "_cuda_hasPrimaryContext") or not torch.backends.cuda.is_built()
    names = Path(torch.__file__).parent / "_dynamo" / "trace_rules.py"  # also of other builds
    assert "torch._C._cuda_hasPrimaryContext" in names.read_text(encoding="utf-8")


@pytest.mark.parametrize("module", [torch.cuda, torch.xpu])
def test_a_function_waits_for_the_accelerators_start(module, monkeypatch):
    calls, queued = [], []
    monkeypatch.setattr(module, "_initialized", False)
    monkeypatch.setattr(module, "_queued_calls", queued)
    _torch_private.on_start(module, lambda: calls.append(1))
    assert not calls
    queued[0][0]()
    assert calls == [1]


class _Inside(TorchDispatchMode):
    """Calls a function on each operator's result, where torch has turned its upper layers off."""

    def __init__(self, function):
        super().__init__()
        self.function, self.results = function, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.results.append(self.function(result))
        return result


@pytest.mark.parametrize("where", ["plain", "inference", "dispatch"])
def test_a_counter_shares_a_tensors_count_of_writes_and_nothing_else(where):
    ones = torch.ones(3)  # a factory's result gets a new count once the mode has returned
    with _Inside(_torch_private.counter_of) as mode:
        tensor = ones * 1
    with torch.inference_mode(where == "inference"):
        counter = mode.results[-1] if where == "dispatch" else _torch_private.counter_of(tensor)
    tensor[1:].add_(1)
    assert counter._version == tensor._version == 1
    storage = weakref.ref(tensor.untyped_storage())
    assert storage() is tensor.untyped_storage()
    torch.utils.swap_tensors(tensor, torch.ones(1))
    assert storage() is None


def test_an_inference_tensor_has_no_counter():
    with torch.inference_mode():
        assert _torch_private.counter_of(torch.ones(1)) is None


def test_the_parts_of_a_sparse_tensor_share_its_count():
    sparse = torch.eye(2).to_sparse()
    indices, values = _torch_private.dense_parts(sparse)
    assert indices.tolist() == [[0, 1], [0, 1]] and values.tolist() == [1, 1]
    counter = _torch_private.counter_of(values)
    before = counter._version
    sparse.mul_(2)
    assert counter._version > before
