"""Trains a character-level transformer whose layers live on different ranks.

    mpiexec -n 4 python examples/transformer.py [--steps N] [--text FILE] [--checkpoint DIR]
                                                [--device cuda]

Rank 0 drives. It cuts each batch into micro-batches and starts them all, and each rank fetches its
input from the rank before it. The layers, their first weights and the batches depend on seeds
alone, so a checkpoint resumes on any number of ranks with the losses of an unbroken run.
"""

import argparse
import itertools
import sys
import time
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from bs4 import UnicodeDammit
from torch import nn
from tqdm import tqdm

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer

BLOCKS, WIDTH, HEADS, WINDOW = 6, 64, 2, 64
# Two gradients add up the same in either order, so a run repeats to the last bit. More
# micro-batches would keep more ranks busy at once.
MICRO_BATCHES, MICRO_BATCH_SIZE = 2, 16
# After any byte order mark, the first that fits. The second is Latin-1 as Windows extends it.
ENCODINGS = ["utf-8", "windows-1252"]


class Embedding(nn.Module):
    def __init__(self, letters):
        super().__init__()
        self.letter = nn.Embedding(letters, WIDTH)
        self.position = nn.Embedding(WINDOW, WIDTH)

    def forward(self, tokens):
        return self.letter(tokens) + self.position.weight[: tokens.shape[1]]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Head(nn.Module):
    def __init__(self, letters):
        super().__init__()
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, letters))

    def forward(self, activations, targets=None):
        """The loss, or without targets the logits of the next letter."""
        logits = self.predict(activations.to_here())
        if targets is None:
            return logits[:, -1]
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_layer(number, letters):
    """Layer `number` of the model, with the same weights on whichever rank builds it."""
    layer = Embedding(letters) if number == 0 else Block() if number <= BLOCKS else Head(letters)
    random = torch.Generator().manual_seed(number)
    for module in layer.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.05, generator=random)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    return layer


def run_stage(layers, source):
    """Runs on the owner of `layers`, and fetches its input straight from the stage before."""
    x = source if isinstance(source, torch.Tensor) else source.to_here()
    x = x.to(next(layers[0].local_value().parameters()).device)
    for layer in layers:
        x = layer.local_value()(x)
    return x


def device_of(rank, device):
    """With no index given, the ranks take their hosts' GPUs in turn."""
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, rank % torch.accelerator.device_count())


def rpc_options(device):
    """Maps from this rank's GPU to every worker's, so that activations stay on GPUs."""
    if device.type == "cpu":
        return None
    from mpi4py import MPI

    here, ranks = device_of(MPI.COMM_WORLD.rank, device), range(MPI.COMM_WORLD.size)
    return mpirpc.Options(device_maps={f"worker{r}": {here: device_of(r, device)} for r in ranks})


class Pipeline:
    def __init__(self, letters, workers, device):
        count = BLOCKS + 2
        owners = [workers[number * len(workers) // count] for number in range(count)]
        self.layers = [
            RemoteModule(
                f"{owner.name}/{device_of(owner.id, device)}", make_layer, (number, letters)
            )
            for number, owner in enumerate(owners)
        ]
        body = [layer.get_module_rref() for layer in self.layers[:-1]]
        self.stages = [list(run) for _, run in itertools.groupby(body, lambda r: r.owner_name())]

    def parameters(self):
        return [parameter for layer in self.layers for parameter in layer.remote_parameters()]

    def start(self, tokens, targets=None):
        """Sends a micro-batch down the pipeline, and returns a future for the head's answer."""
        x = tokens
        for stage in self.stages:
            x = mpirpc.remote(stage[0].owner(), run_stage, (stage, x))
        return self.layers[-1].forward_async(x, targets)

    def loss(self, batch):
        futures = [self.start(part[:, :-1], part[:, 1:]) for part in batch.chunk(MICRO_BATCHES)]
        return torch.stack(torch.futures.wait_all(futures)).mean()


def read_text(path):
    if path is None:
        return "\n".join(topics.values())
    decoded = UnicodeDammit(Path(path).read_bytes(), user_encodings=ENCODINGS)
    if not str(decoded.original_encoding).startswith(("utf-", *ENCODINGS)):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Latin-1; save it as UTF-8")
    text = unicodedata.normalize("NFC", "\n".join(decoded.unicode_markup.splitlines()))
    if "\0" in text:
        raise ValueError(f"{path} is binary, or UTF-16 with no byte order mark; save it as UTF-8")
    if len(text) <= WINDOW:
        raise ValueError(f"{path} has {len(text)} characters, and training needs {WINDOW + 1}")
    return text


def batch_of(tokens, step):
    random = torch.Generator().manual_seed(step)
    windows = tokens.unfold(0, WINDOW + 1, 1)
    size = MICRO_BATCHES * MICRO_BATCH_SIZE
    return windows[torch.randint(len(windows), (size,), generator=random)]


def sample(model, tokens, alphabet, length):
    random = torch.Generator().manual_seed(0)
    written = tokens[None, :WINDOW]
    for _ in range(length):
        logits = model.start(written[:, -WINDOW:]).wait().detach().cpu()
        letter = torch.multinomial((logits / 0.7).softmax(1), 1, generator=random)
        written = torch.cat([written, letter], 1)
    return "".join(alphabet[token] for token in written[0, WINDOW:])


def train(text, options, manager):
    alphabet = sorted(set(text))
    numbers = {letter: number for number, letter in enumerate(alphabet)}
    tokens = torch.tensor([numbers[letter] for letter in text])
    workers = mpirpc.workers()
    model = Pipeline(len(alphabet), workers, options.device)
    optimizer = DistributedOptimizer(torch.optim.AdamW, model.parameters(), lr=3e-3)
    state = {"layers": model.layers, "optimizer": optimizer}
    probe = batch_of(tokens, step=0)
    untrained = model.loss(probe).item()

    done = (manager and manager.restore(state)) or 0
    if done:
        print(f"resumed from step {done}")
    print(f"training {len(model.layers)} layers on {len(workers)} rank(s)", flush=True)
    steps = range(done + 1, options.steps + 1)
    began = time.perf_counter()
    with tqdm(steps, initial=done, total=options.steps, unit="step", mininterval=0.5) as progress:
        for step in progress:
            with dist_autograd.context() as context:
                loss = model.loss(batch_of(tokens, step))
                dist_autograd.backward(context, [loss])
                optimizer.step(context)
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if options.log_every and step % options.log_every == 0:
                progress.write(f"step {step} loss {loss.item():.6f}")
                sys.stdout.flush()
            if manager is None:
                continue
            if step < options.steps and manager.save_if_preempted(step, state):
                progress.write(f"stopped at step {step}; the same command resumes")
                return
            if step % options.checkpoint_every == 0 or step == options.steps:
                manager.save(step, state)
    print(f"trained {len(steps)} steps in {time.perf_counter() - began:.2f} s")
    print(f"\n{sample(model, tokens, alphabet, options.sample)}\n")
    print(f"loss {untrained:.2f} -> {model.loss(probe).item():.2f}")


def positive(word):
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number from 1 up")
    return int(word)


def usable_device(word):
    try:
        device = torch.device(word)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{word!r} is not a device, such as cuda") from None
    if device.type != "cpu":
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None or found.type != device.type:
            raise argparse.ArgumentTypeError(f"torch finds no {device.type} device here")
    return device


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--steps", type=positive, default=200, metavar="N", help="in all (default: %(default)s)")
    add("--text", type=Path, metavar="FILE", help="to train on (default: Python's help topics)")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--checkpoint-every", type=positive, default=50, metavar="N", help="default: %(default)s")
    add("--device", type=usable_device, default="cpu", help="cpu (default), cuda or cuda:N")
    add("--log-every", type=positive, metavar="N", help="print the loss of every Nth step")
    add("--sample", type=positive, default=200, metavar="N", help="characters to write at the end")
    return parser.parse_args()


def main():
    options = parse_options()
    torch.set_num_threads(1)  # the layers are small, and micro-batches already share the cores
    sys.stdout.reconfigure(errors="replace")
    manager = problem = None
    if options.checkpoint:
        # On every rank, so that each survives SIGUSR1 and SIGTERM until the driver has saved.
        manager = mpirpc.checkpoint.CheckpointManager(
            options.checkpoint, collective=False, signals=True
        )
    mpirpc.init_rpc(rpc_backend_options=rpc_options(options.device))
    if mpirpc.get_worker_info().id == 0:
        try:
            text = read_text(options.text)
        except (OSError, ValueError) as error:
            problem = f"error: {error}"
        else:
            train(text, options, manager)
    mpirpc.shutdown()  # the other ranks serve here until the driver arrives
    sys.exit(problem)


if __name__ == "__main__":
    main()
