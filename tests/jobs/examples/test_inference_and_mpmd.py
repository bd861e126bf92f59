import json
import random
import string
import sys

import pytest
import torch

from tests.jobs.examples.test_fine_tune import save_tiny_model
from tests.support.launch import ROOT, mpiexec, succeeded

EXAMPLES = ROOT / "examples"


def test_the_learner_of_another_program_finds_the_solvers_stencil():
    solver, learner = EXAMPLES / "mpmd" / "solver.py", EXAMPLES / "mpmd" / "learner.py"
    job = mpiexec(2, solver, ":", "-n", 1, sys.executable, learner)
    assert "stencil is [0.2 0.6 0.2]" in succeeded(job)


@pytest.mark.any_mpi
def test_inference_resumes_from_a_cut_output_and_matches_one_process(tmp_path):
    save_tiny_model(folder := tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"pad_token": "<|endoftext|>"}')
    letters = random.Random(0)
    lines = ["".join(letters.choices(string.ascii_lowercase, k=3 + at % 9)) for at in range(60)]
    topics = lines[:5]
    (tmp_path / "input").write_text("\r\n".join(lines) + "\r\n\r\n")
    (tmp_path / "topics").write_text("\n".join(topics))
    earlier = json.dumps({"line": 9, "text": lines[8], "topic": "from the first run"})
    (tmp_path / "output").write_text(earlier + '\n{"line": 10, "te')

    options = [f"--{name}={tmp_path / name}" for name in ("model", "input", "topics", "output")]
    script, env = EXAMPLES / "batch_inference.py", {"HF_HUB_OFFLINE": "1"}
    job = mpiexec(3, script, *options, "--batch=7", env=env)
    assert "1 of 60 lines are done" in succeeded(job) and "60/60" in job.stderr

    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    hidden = [model(**tokenizer(it, return_tensors="pt")).last_hidden_state[0] for it in lines]
    means = torch.stack([it.mean(0) for it in hidden])
    nearest = torch.cosine_similarity(means[:, None], means[None, :5], dim=2).argmax(1)
    expected = [(at + 1, lines[at], topics[topic]) for at, topic in enumerate(nearest)]
    expected[8] = (9, lines[8], "from the first run")
    records = map(json.loads, (tmp_path / "output").read_text().splitlines())
    assert sorted((*record.values(),) for record in records) == expected
