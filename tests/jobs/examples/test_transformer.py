"""The main example, against the same layers and batches in one process."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

from mpirpc._process import launcher
from tests.support.launch import ROOT, run, succeeded

pytestmark = pytest.mark.any_mpi

SCRIPT = ROOT / "examples" / "transformer.py"
TEXT = "Un garçon naïf rêvait de crème brûlée.\nDer Bär grüßt die Möwe.\n\n¿Por qué no, niño?"
TELL_PID = (
    "import os, runpy, sys; print(f'pid {os.getpid()}\\n', end='', flush=True); del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)

spec = importlib.util.spec_from_file_location("transformer", SCRIPT)
example = importlib.util.module_from_spec(spec)
spec.loader.exec_module(example)


def losses_in_one_process(steps):
    alphabet = sorted(set(TEXT))
    tokens = torch.tensor([alphabet.index(letter) for letter in TEXT])
    *body, head = (example.make_layer(n, len(alphabet)) for n in range(example.BLOCKS + 2))
    model = torch.nn.Sequential(*body, head.predict)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, steps + 1):
        parts = example.batch_of(tokens, step).chunk(example.MICRO_BATCHES)
        pairs = [(model(part[:, :-1]).flatten(0, 1), part[:, 1:].flatten()) for part in parts]
        loss = sum(F.cross_entropy(*pair) for pair in pairs) / len(parts)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield step, loss.item()


def losses_in(output):
    return {int(n): float(loss) for n, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def number_after(phrase, output):
    return int(re.search(rf"{phrase} (\d+)", output)[1])


def interrupted(ranks, options, number, after_steps):
    """Start a run that would not end, and signal one of its ranks. Gives status and output."""
    command = [*launcher.command(ranks), "-c", TELL_PID, SCRIPT, "--steps", 10**6, *options]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    env, output = {"OMP_NUM_THREADS": "1", **launcher.environment()}, ""
    with subprocess.Popen(list(map(str, command)), env=env, text=True, **pipes) as job:
        watchdog = threading.Timer(120, job.terminate)
        watchdog.start()
        try:
            while len(losses_in(output)) < after_steps and (line := job.stdout.readline()):
                output += line
            assert len(losses_in(output)) == after_steps, output
            os.kill(int(re.findall(r"pid (\d+)", output)[-1]), number)
            output += job.stdout.read()
            return job.wait(), output
        finally:
            watchdog.cancel()
            job.terminate()


def test_stopped_killed_and_resumed_on_other_ranks_it_follows_one_process(tmp_path):
    text = tmp_path / "my $(text).txt"
    text.write_text(TEXT, encoding="utf-16", newline="\r\n")
    options = ["--text", text, "--checkpoint", tmp_path / "run", "--log-every", 1, "--sample", 9]

    status, first = interrupted(2, options, signal.SIGUSR1, after_steps=2)
    assert status == 0, first
    stopped = number_after("stopped at step", first)
    assert max(losses_in(first)) == stopped

    status, second = interrupted(3, [*options, "--checkpoint-every", 2], signal.SIGKILL, 3)
    assert status != 0
    assert number_after("resumed from step", second) == stopped

    steps = max(losses_in(second)) + 3
    env = {"PYTHON": sys.executable, "MPIEXEC": launcher.find_mpiexec()}
    command = [ROOT / "scripts" / "run_example.sh", "-n", 1, "--steps", steps, *options]
    job = run(command, env=env, cwd=tmp_path)
    last = succeeded(job)
    assert number_after("resumed from step", last) > stopped
    assert f"{steps}/{steps}" in job.stderr
    before, after = re.fullmatch(r"loss (\S+) -> (\S+)", last.splitlines()[-1]).groups()
    assert float(after) < float(before)

    losses = losses_in(first) | losses_in(second) | losses_in(last)
    assert losses == pytest.approx(dict(losses_in_one_process(steps)), abs=1e-5)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert example.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has 0 characters"),
        (b"too short", "has 9 characters, and training needs 65"),
        (bytes(range(256)) * 4, "save it as UTF-8"),
        (b"plain words " * 9 + b"\0", "save it as UTF-8"),
    ],
    ids=["empty", "short", "binary", "nul"],
)
def test_text_that_cannot_train_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        example.read_text(tmp_path / "text")


def test_a_missing_file_is_one_line_and_no_traceback(tmp_path):
    job = run([sys.executable, SCRIPT, "--text", tmp_path / "absent.txt"])
    assert job.returncode == 1
    assert re.search(r"error: .*No such file.*absent.txt", job.stderr)
    assert "Traceback" not in job.stderr


@pytest.mark.parametrize("words", [["-n"], ["-n", "0"], ["-n", "two"]])
def test_the_script_refuses_a_bad_number_of_ranks(words):
    job = run([ROOT / "scripts" / "run_example.sh", *words])
    assert job.returncode == 2 and "-n takes a number of ranks" in job.stderr


def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path):
    for word in ("槛汾磷赤", "Ã©", "ꙮ ꙮ", "naïve"):
        text = f"{word} The miller walked to the river at dawn, and counted the sacks by the door."
        (tmp_path / "text").write_text(text, encoding="utf-8")
        assert example.read_text(tmp_path / "text") == text
