"""`to_empty` is noticed whichever of mpirpc and torch a program imports first."""

import sys

import pytest

from tests.support.launch import run, succeeded

PROGRAM = """
{imports}
import torch
import mpirpc

model = torch.nn.Linear(2, 2)
model.register_buffer("table", torch.ones(2), persistent=False)
torch.save(model.state_dict(), {path!r})
model.to("meta").to_empty(device="cpu")
try:
    mpirpc.checkpoint.load(model, {path!r}, collective=False)
except mpirpc.errors.CheckpointError as error:
    print(error)
"""


@pytest.mark.parametrize("first", ["torch", "mpirpc", "mpirpc._memory._torch_private"])
def test_a_load_names_the_buffers_that_to_empty_left(first, tmp_path):
    program = PROGRAM.format(imports=f"import {first}", path=str(tmp_path / "weights.pt"))
    assert "'table'" in succeeded(run([sys.executable, "-c", program]))
