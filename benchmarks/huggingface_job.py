"""A model with its blocks on two workers, beside the same model in one process.

mpiexec -n 3 python benchmarks/huggingface_job.py
"""

import gc
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, LlamaForCausalLM

import mpirpc
from mpirpc.huggingface import from_pretrained

PLACES = ["worker1/cpu", "worker2/cpu"]
LARGE = LlamaConfig(
    vocab_size=4096, hidden_size=2048, intermediate_size=5504, num_hidden_layers=10, head_dim=64
)


def memory(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def reset_peak() -> int:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def medians(works: list[Callable[[], object]], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in works]
    for _ in range(1 + rounds):
        for work, own in zip(works, times, strict=True):
            began = time.perf_counter()
            result = work()
            own.append(time.perf_counter() - began)
            del result
            gc.collect()
            time.sleep(0.5)  # for the owners to free their memory
    return [statistics.median(own[1:]) for own in times]


def row(work: str, own: float, peer: str, other: float, unit: str = "s") -> None:
    print(f"| {work} | {own:,.2f} {unit} | {peer} | {other:,.2f} {unit} | {own / other:.2f} |")


def size_of(module: torch.nn.Module) -> int:
    return sum(each.nbytes for each in module.parameters())


def read_locally(folder: str) -> Any:
    """from_pretrained only maps the files, so each weight is then copied into memory."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def loading(folder: str) -> None:
    with torch.device("meta"):
        model = LlamaForCausalLM(LARGE)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(1)
    model.save_pretrained(folder)
    block, blocks, whole = (
        size_of(model.model.layers[0]),
        size_of(model.model.layers),
        size_of(model),
    )
    del model, parameter
    before = [mpirpc.rpc_sync(rank, reset_peak) for rank in range(3)]
    model = from_pretrained(AutoModelForCausalLM, folder, PLACES)
    for rank, share in enumerate([whole - blocks, blocks / 2, blocks / 2]):
        peak = mpirpc.rpc_sync(rank, memory, ("VmHWM",)) - before[rank]
        work = f"rank {rank}'s peak memory while it loads"
        row(work, peak / 1e9, "its share and one block", (share + block) / 1e9, "GB")
    del model
    works = [
        lambda: from_pretrained(AutoModelForCausalLM, folder, PLACES),
        lambda: read_locally(folder),
    ]
    own, other = medians(works, 3)
    row(f"loading a Llama of {whole / 1e9:.1f} GB", own, "one process", other)


def generating(folder: str) -> None:
    AutoModelForCausalLM.from_config(GPT2Config()).save_pretrained(folder)  # the shape of gpt2
    models = from_pretrained(AutoModelForCausalLM, folder, PLACES), read_locally(folder)
    options = {"inputs": torch.arange(8)[None], "max_new_tokens": 128, "min_new_tokens": 128}
    own, other = medians([lambda it=it: it.generate(**options) for it in models], 3)
    row("generating 128 tokens with gpt2", own, "one process", other)
    sent = []

    def count(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sent.append(mpirpc.stats()["bytes_sent"] + mpirpc.stats()["bytes_received"])
        return scores

    models[0].generate(**options, logits_processor=[count])
    late, early = (sent[-1] - sent[-11]) / 1e4, (sent[12] - sent[2]) / 1e4
    row("bytes moved for each of the last ten of those tokens", late, "early ones", early, "kB")


torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
with mpirpc.init_rpc() as me:
    if me.id == 0:
        print("| with the blocks on two workers | | beside | | ratio |\n|---|---|---|---|---|")
        for measure in (loading, generating):
            with tempfile.TemporaryDirectory() as scratch:
                measure(scratch)
