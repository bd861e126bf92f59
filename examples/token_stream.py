"""A language model in two halves, on two ranks, streams tokens to several asyncio callers at once.

    mpiexec -n 3 python examples/token_stream.py

The model learns one sentence as it starts. The front half runs a generator for each prompt, and
awaits the back half for each token, so the prompts take turns on both.
"""

import asyncio
import contextlib

import torch
from torch import nn

import mpirpc

TEXT = "a stream sends each token as it is made, and stops when nobody reads it."
LETTERS = sorted(set(TEXT))
PROMPTS = ("a stream sends", "each token as ", "and stops when")
WINDOW = 6  # the letters that it sees


def encode(text):
    return torch.tensor([LETTERS.index(letter) for letter in text])


def train():
    torch.manual_seed(0)
    front = nn.Sequential(nn.Embedding(len(LETTERS), 16), nn.Flatten(), nn.Linear(16 * WINDOW, 64))
    back = nn.Sequential(nn.Tanh(), nn.Linear(64, len(LETTERS)))
    model, windows = nn.Sequential(front, back), encode(TEXT).unfold(0, WINDOW + 1, 1)
    for _ in range(200):
        model.zero_grad()
        nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1]).backward()
        for parameter in model.parameters():
            parameter.data -= 0.5 * parameter.grad
    return front.requires_grad_(False), back.requires_grad_(False)


class Back:
    def __init__(self, layers):
        self.layers = layers

    def next_letter(self, hidden):
        return LETTERS[self.layers(hidden).argmax()]


class Front:
    def __init__(self, layers, back):
        self.layers, self.back = layers, back

    async def generate(self, text):
        while True:  # until the caller has read enough
            hidden = self.layers(encode(text[-WINDOW:])[None])
            text += await self.back.rpc_async().next_letter(hidden)
            yield text[-1]


async def complete(model, text):
    async with contextlib.aclosing(model.rpc_stream().generate(text)) as letters:
        async for letter in letters:
            text += letter
            if letter == "." or len(text) > len(TEXT):
                break
    print(text)
    assert TEXT.endswith(text), "the model has not learnt its sentence"


async def serve(model):
    await asyncio.gather(*(complete(model, prompt) for prompt in PROMPTS))


def main():
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            front, back = train()
            workers = mpirpc.workers()
            second = mpirpc.Actor(workers[-1], Back, args=(back,))
            first = mpirpc.Actor(workers[1 % len(workers)], Front, args=(front, second))
            asyncio.run(serve(first))


if __name__ == "__main__":
    main()
