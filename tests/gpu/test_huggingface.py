"""A model from transformers with its blocks on a GPU."""

import pytest
import torch

from tests.support.gpus import GPU, leads

pytest.importorskip("accelerate")

from tests.support.tiny_models import BATCH, TOKENS, both

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


@pytest.mark.parametrize("home", ["cpu", GPU], ids=str)
@leads
def test_it_generates_and_trains_as_one_process_does(home, tmp_path):
    local, spread = both("llama", tmp_path, devices=[f"rank:1/{GPU}"])
    results = []
    for model, device in ((local, "cpu"), (spread.to(home), home)):
        batch = {name: each.to(device) for name, each in BATCH.items()}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        (loss := model.train()(**batch, labels=TOKENS.to(device)).loss).backward()
        optimizer.step()
        tokens = model.eval().generate(**batch, max_new_tokens=4, num_beams=2)
        results.append([loss, tokens, model.state_dict()])
    torch.testing.assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)
