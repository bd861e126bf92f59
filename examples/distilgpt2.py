"""Fine-tunes DistilGPT2 from Hugging Face, with its layers on different ranks.

    pip install '.[huggingface]'
    mpiexec -n 2 python examples/distilgpt2.py --steps 4 --checkpoint run
    mpiexec -n 3 python examples/distilgpt2.py --steps 8 --checkpoint run --check

The second command resumes the first on another number of ranks, and compares its losses with
those of the unsplit model in one process.
"""

import argparse
import functools
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from transformer import positive, read_text, run_stage

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.checkpoint import CheckpointManager
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer

MICRO_BATCHES, MICRO_BATCH_SIZE, WINDOW = 2, 2, 64
LEARNING_RATE, MAX_NORM = 5e-5, 1.0


@functools.cache
def pretrained(name):
    # In eval mode, since dropout would make the losses depend on the placement.
    return transformers.GPT2LMHeadModel.from_pretrained(name, attn_implementation="sdpa").eval()


def forget_pretrained():
    pretrained.cache_clear()


def make_block(name, number):
    return pretrained(name).transformer.h[number]


class Ends(torch.nn.Module):
    """The first and the last layer. They share the table of words, so one rank has both."""

    def __init__(self, name):
        super().__init__()
        model = pretrained(name)
        self.words, self.positions = model.transformer.wte, model.transformer.wpe
        self.norm, self.head = model.transformer.ln_f, model.lm_head

    def embed(self, tokens):
        return self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))

    def forward(self, activations, targets):
        return cross_entropy(self.head(self.norm(activations.to_here())), targets)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def split(name):
    """The ends cost as much as all the blocks, so they get a rank to themselves."""
    first, *others = mpirpc.workers()
    others = others or [first]
    depth = pretrained(name).config.n_layer
    ends = RemoteModule(first.name, Ends, (name,))
    blocks, stages = [], {}
    for number in range(depth):
        owner = others[number * len(others) // depth]
        blocks.append(RemoteModule(owner.name, make_block, (name, number)))
        stages.setdefault(owner, []).append(blocks[-1].get_module_rref())
    mpirpc.rpc_all(forget_pretrained)

    def loss_of(batch):
        losses = []
        for part in batch.chunk(MICRO_BATCHES):
            x = ends.get_module_rref().remote().embed(part[:, :-1])
            for owner, stage in stages.items():
                x = mpirpc.remote(owner, run_stage, (stage, x))
            losses.append(ends.forward_async(x, part[:, 1:]))
        return torch.stack(torch.futures.wait_all(losses)).mean()

    return [ends, *blocks], loss_of


def read_batches(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(read_text(options.text), verbose=False).input_ids)
    if len(tokens) <= WINDOW:
        raise ValueError(f"{options.text} has {len(tokens)} tokens; training needs {WINDOW + 1}")
    windows, random = tokens.unfold(0, WINDOW + 1, 1), torch.Generator().manual_seed(0)
    shape = (MICRO_BATCHES * MICRO_BATCH_SIZE,)
    return {
        step: windows[torch.randint(len(windows), shape, generator=random)]
        for step in range(1, options.steps + 1)
    }


def train(batches, options):
    layers, loss_of = split(options.model)
    parameters = [parameter for layer in layers for parameter in layer.remote_parameters()]
    optimizer = DistributedOptimizer(torch.optim.AdamW, parameters, LEARNING_RATE, fused=True)
    state = {"layers": layers, "optimizer": optimizer}
    manager = options.checkpoint and CheckpointManager(options.checkpoint, 1, collective=False)
    done = (manager and manager.restore(state)) or 0
    if done:
        print(f"resumed from step {done}")
    losses = {}
    for step in range(done + 1, options.steps + 1):
        began = time.perf_counter()
        with dist_autograd.context() as context:
            loss = loss_of(batches[step])
            dist_autograd.backward(context, [loss])
            optimizer.clip_grad_norm_(context, MAX_NORM)
            optimizer.step(context)
        losses[step] = loss.item()
        print(
            f"step {step} loss {loss.item():.5f} ({time.perf_counter() - began:.1f} s)", flush=True
        )
    if manager and losses:
        manager.save(options.steps, state)
    return losses


def check(batches, name, losses):
    model = pretrained(name)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    expected = {}
    for step, batch in batches.items():
        optimizer.zero_grad()
        loss = cross_entropy(model(batch[:, :-1]).logits, batch[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        expected[step] = loss.item()
    gap = max(abs(loss - expected[step]) for step, loss in losses.items())
    assert gap < 1e-4, f"one process gives {expected}"
    print(f"{len(losses)} losses match one process's, within {gap:.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or in a folder")
    add("--steps", type=positive, default=8, metavar="N", help="in all (default: %(default)s)")
    add("--text", type=Path, metavar="FILE", help="to train on (default: Python's help topics)")
    add("--checkpoint", type=Path, metavar="DIR", help="resume from here, and save here at the end")
    add("--check", action="store_true", help="compare the losses with those of one process")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    losses = problem = None
    # The default timeout of a minute may be too short for a download on another node.
    with mpirpc.init_rpc(rpc_backend_options=mpirpc.Options(rpc_timeout=600)) as me:
        if me.id == 0:
            try:
                batches = read_batches(options)
            except (OSError, ValueError) as error:
                problem = f"error: {error}"
            else:
                losses = train(batches, options)
    if options.check and losses:
        check(batches, options.model, losses)
    sys.exit(problem)


if __name__ == "__main__":
    main()
