"""A module whose weights are all equal unless something has mixed them, and threads to use it."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from tests.support import peers

COUNT, SIZE = 4, 20_000  # too large to be copied into a message


class Levels(nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in filled(0).items():
            self.register_parameter(name, nn.Parameter(value))

    def forward(self, pause=None):
        """The first weight, copied before a pause, and then the others as they lie."""
        first, *others = self.parameters()
        first = first.clone()
        if pause is None:
            time.sleep(0.001)
        else:
            peers.signal(f"{pause} reached")
            peers.hold(pause)
        return [first, *(each[:] for each in others)]


def filled(value, prefix=""):
    return {f"{prefix}level{n}": torch.full((SIZE,), float(value)) for n in range(COUNT)}


def is_level(tensors, value=None):
    joined = torch.cat(tensors)
    return bool(joined.eq(joined[0] if value is None else value).all())


def in_background(function, *args):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args)
    pool.shutdown(wait=False)
    return future


@contextlib.contextmanager
def in_threads(*functions):
    """Run each function over and over until the block ends, and raise what they raise."""
    over = threading.Event()

    def repeat(function):
        function()
        while not over.is_set():
            function()

    with ThreadPoolExecutor(len(functions)) as pool:
        futures = [pool.submit(repeat, function) for function in functions]
        try:
            yield
        finally:
            over.set()
    for future in futures:
        future.result()
