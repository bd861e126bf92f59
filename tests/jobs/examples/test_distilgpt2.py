"""The Hugging Face example, on a tiny GPT-2 with random weights."""

import json
import string

import pytest
import torch

from tests.support.launch import ROOT, mpiexec, succeeded

pytestmark = pytest.mark.any_mpi


def save_tiny_model(folder):
    transformers = pytest.importorskip("transformers")
    vocabulary = ["<|endoftext|>", "Ġ", *string.ascii_lowercase]  # Ġ is GPT-2's space
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 64}
    # Large weights make each layer, and each step, show in the loss.
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({word: n for n, word in enumerate(vocabulary)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")


def test_resumed_on_more_ranks_it_matches_one_process(tmp_path):
    save_tiny_model(tmp_path / "model")
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 5)
    script = ROOT / "examples" / "distilgpt2.py"
    options = ["--model", "model", "--text", "text", "--checkpoint", "run"]
    place = {"cwd": tmp_path, "env": {"HF_HUB_OFFLINE": "1"}}
    succeeded(mpiexec(1, script, *options, "--steps", 2, **place))
    output = succeeded(mpiexec(2, script, *options, "--steps", 5, "--check", **place))
    assert "resumed from step 2" in output and "3 losses match one process's" in output
