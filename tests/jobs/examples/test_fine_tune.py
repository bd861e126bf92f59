"""The Hugging Face example, on a tiny GPT-2 with random weights."""

import json
import string

import pytest
import torch
import transformers

from tests.support.launch import ROOT, mpiexec, succeeded

pytestmark = pytest.mark.any_mpi


def save_tiny_model(folder):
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
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 30)
    script = ROOT / "examples" / "fine_tune.py"
    options = [script, "--model", "model", "--text", "text", "--prompt", "the", "--output", "run"]
    place = {"cwd": tmp_path, "env": {"HF_HUB_OFFLINE": "1"}}
    succeeded(mpiexec(1, *options, "--steps", 2, **place))
    output = succeeded(mpiexec(3, *options, "--steps", 4, **place))
    assert "before: 'the" in output and "after: 'the" in output

    load = transformers.AutoModelForCausalLM.from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    tokens = tokenizer((tmp_path / "text").read_text(), return_tensors="pt").input_ids[0]
    samples = [{"input_ids": it, "labels": it} for it in tokens.unfold(0, 64, 64)]
    settings = {"per_device_train_batch_size": 4, "lr_scheduler_type": "constant", "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path / "alone", max_steps=4, **settings)
    transformers.Trainer(
        local := load(tmp_path / "model"), arguments, train_dataset=samples
    ).train()
    torch.testing.assert_close(load(tmp_path / "run").state_dict(), local.state_dict())
