"""Teaches a small language model to sort digits, by GRPO: FSDP2 trainers and generator actors.

    mpiexec -n 4 python examples/grpo.py [--steps N] [--checkpoint DIR] [--model NAME]

The first half of the ranks train, and publish the weights after every step. Each of the others is
a generator: it takes the newest weights between two batches, and streams rollouts back. Nobody
waits for a version, so rollouts are a little stale, and the loss corrects for that. For a task of
your own, change `prompts_for` and `reward_of`.
"""

import argparse
import contextlib
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm

import mpirpc
import mpirpc.distributed
from mpirpc.checkpoint import CheckpointManager
from mpirpc.weights import Publisher, Subscriber

SYMBOLS, LENGTH = "0123456789=", 4  # a prompt is so many digits and "=", and an answer as many
DIGITS = EQUALS = 10
PROMPTS, GROUP = 16, 8  # in a batch; answers to each prompt
BATCHES = 2  # in a step
CLIP, ENTROPY = 0.2, 0.01
WIDTH = 64


class SmallModel(nn.Module):
    """Like `Pretrained`, it maps symbols to the log-probabilities of the next digit."""

    def __init__(self):
        super().__init__()
        self.symbol, self.place = nn.Embedding(len(SYMBOLS), WIDTH), nn.Embedding(2 * LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, DIGITS))

    def forward(self, symbols):
        x = self.symbol(symbols) + self.place(torch.arange(symbols.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(symbols.shape[1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x).log_softmax(2)


class Pretrained(nn.Module):
    def __init__(self, name):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(name).convert_tokens_to_ids(list(SYMBOLS))
        if None in tokens or len(set(tokens)) < len(SYMBOLS):
            raise ValueError(f"the tokenizer of {name} lacks a token for one of {SYMBOLS}")
        self.tokens = torch.tensor(tokens)
        lists = (each for each in self.model.modules() if isinstance(each, nn.ModuleList))
        self.blocks = list(next(lists))

    def forward(self, symbols):
        logits = self.model(self.tokens[symbols], use_cache=False).logits
        return logits[..., self.tokens[:DIGITS]].log_softmax(2)


def make_model(name):
    torch.manual_seed(0)
    return SmallModel() if name is None else Pretrained(name).eval()  # with no dropout


def prompts_for(random):
    digits = torch.randint(DIGITS, (PROMPTS, LENGTH), generator=random)
    return torch.cat([digits, torch.full((PROMPTS, 1), EQUALS)], 1)


def reward_of(prompts, answers):
    """The share of the digits that stand where they should."""
    return answers.eq(prompts[:, :LENGTH].sort().values).float().mean(1)


class Rollouts(NamedTuple):
    symbols: torch.Tensor  # prompts, each with an answer
    log_probs: torch.Tensor  # of each digit of the answer, under the weights that drew it
    rewards: torch.Tensor
    version: int  # of those weights


class Generator:
    """An actor. Its one thread both applies weights and samples, so it needs no lock."""

    def __init__(self, name):
        self.model = make_model(name)
        self.subscriber = Subscriber("worker0", comm=[mpirpc.get_worker_info().id])

    def rollouts(self, first_version):
        random = torch.Generator().manual_seed(hash((first_version, mpirpc.get_worker_info().id)))
        while True:
            version = self.subscriber.pull(self.model, at_least=first_version)
            yield Rollouts(*self.sample(random), version)

    @torch.no_grad()
    def sample(self, random):
        symbols = prompts = prompts_for(random).repeat_interleave(GROUP, 0)
        log_probs = []
        for _ in range(LENGTH):
            choices = self.model(symbols)[:, -1]
            drawn = torch.multinomial(choices.exp(), 1, generator=random)
            symbols = torch.cat([symbols, drawn], 1)
            log_probs.append(choices.gather(1, drawn))
        return symbols, torch.cat(log_probs, 1), reward_of(prompts, symbols[:, -LENGTH:])


def loss_of(model, batches):
    """This trainer's part. An answer's advantage is its reward, against the rest of its group."""
    symbols, before, rewards = (torch.cat(each) for each in list(zip(*batches, strict=True))[:3])
    groups = rewards.view(-1, GROUP)
    advantages = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    symbols, before, advantages = symbols[mine], before[mine], advantages.view(-1, 1)[mine]
    choices = model(symbols[:, :-1])[:, -LENGTH:]
    ratios = (choices.gather(2, symbols[:, -LENGTH:, None])[..., 0] - before).exp()
    gains = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -gains.mean() + ENTROPY * (choices.exp() * choices).sum(2).mean()


@contextlib.contextmanager
def rollouts_from(workers, name, first_version):
    """Yields batches from all generators in turn. Each works one batch ahead."""
    actors = mpirpc.ActorGroup(workers, Generator, (name,), timeout=600)
    with contextlib.ExitStack() as stack:
        streams = [actor.rpc_stream(ahead=1).rollouts(first_version) for actor in actors]
        for stream in streams:
            stack.callback(stream.close)
        yield map(next, itertools.cycle(streams))


def train(options, trainers, generators):
    model, mesh = make_model(options.model), init_device_mesh("cpu", (len(trainers),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    rate = options.lr or (5e-5 if options.model else 2e-3)
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99))
    state = {"model": model, "optimizer": optimizer}
    manager = options.checkpoint and CheckpointManager(options.checkpoint, comm=trainers)
    done = (manager and manager.restore(state)) or 0
    publisher = Publisher(comm=trainers)
    publisher.publish(done, model)

    is_first, rewards = dist.get_rank() == 0, []
    if is_first and done:
        print(f"resumed from step {done}", flush=True)
    source = (
        rollouts_from(generators, options.model, done) if is_first else contextlib.nullcontext()
    )
    steps = range(done + 1, options.steps + 1)
    progress = tqdm(steps, initial=done, total=options.steps, mininterval=1, disable=not is_first)
    with source as rollouts, progress:
        for step in progress:
            batches = [next(rollouts) if is_first else None for _ in range(BATCHES)]
            dist.broadcast_object_list(batches, 0)
            optimizer.zero_grad()
            loss_of(model, batches).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            publisher.publish(step, model)
            if manager and (step % 50 == 0 or step == options.steps):
                manager.save(step, state)

            rewards.append(torch.cat([batch.rewards for batch in batches]).mean().item())
            stale = step - 1 - min(batch.version for batch in batches)
            progress.set_postfix(reward=f"{rewards[-1]:.2f}", stale=stale, refresh=False)
            if is_first and options.log:
                progress.write(f"step {step} reward {rewards[-1]:.4f} stale {stale}")
    if is_first and rewards:
        first, last = (sum(some) / len(some) for some in (rewards[:10], rewards[-10:]))
        print(f"reward {first:.2f} -> {last:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=int, default=200, metavar="N", help="in all (default: %(default)s)")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--model", metavar="NAME", help="of Hugging Face, such as distilbert/distilgpt2")
    add("--lr", type=float, help="the learning rate (default: one that suits the model)")
    add("--log", action="store_true", help="print the reward of every step")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with mpirpc.init_rpc() as me:
        size = len(mpirpc.workers())
        if size < 2:
            sys.exit("error: this needs a trainer and a generator; start it with mpiexec -n 4")
        trainers = list(range(size // 2))
        if me.id in trainers:
            dist.init_process_group("mpi", f"mpi://?ranks={','.join(map(str, trainers))}")
            train(options, trainers, range(size // 2, size))
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
