"""Runs four programs that know nothing of mpirpc, each of which saves its numbers in a folder.

python -m tests.jobs.compat.programs FOLDER [--fork]
"""

import importlib
import os
import socket
import sys
from pathlib import Path

import torch.multiprocessing as mp

if __name__ == "__main__":
    if "--fork" in sys.argv:  # spares stock torch fourteen imports of itself
        importlib.import_module("torch._dynamo")
        mp.spawn = lambda *args, **kwargs: mp.start_processes(*args, **kwargs, start_method="fork")
    for name in ("batching_server", "embedding_server", "pipeline", "observers"):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
        importlib.import_module(f"{__package__}.{name}").main(Path(sys.argv[1]) / name)
