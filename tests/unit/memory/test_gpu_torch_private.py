"""These fail when torch changes a private name that mpirpc/_memory/gpu/_torch_private.py uses.

tests/gpu shows what the names do, since that takes an accelerator.
"""

import inspect
from pathlib import Path

import pytest
import torch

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
