"""Drives the real protocol objects for jobs larger than any machine at hand.

All ranks are objects in this one process, and a message is an entry in a queue. So the table shows
how messages and bookkeeping grow with the job, and says nothing about a network.

    python benchmarks/simulate_protocol.py [--ranks 10 100 1000 10000]
"""

import argparse
import gc
import marshal
import random
import time
from collections import Counter

from mpirpc._protocol.credit import Credit
from mpirpc._protocol.ownership import Ownership
from mpirpc._protocol.termination import Termination

LOST_RANKS = 8
CALLS_PER_RANK = 10
WINDOW = 4096


class Network:
    """Delivers in rounds: what is sent in one arrives in the next, in a random order."""

    def __init__(self):
        self.received = Counter()
        self.rounds = 0
        self._queue = []
        self._random = random.Random(0)

    def send(self, to, message):
        self._queue.append((to, message))

    def __iter__(self):
        while self._queue:
            arriving, self._queue = self._queue, []
            self._random.shuffle(arriving)
            self.rounds += 1
            for to, message in arriving:
                self.received[to] += 1
                yield to, message


def shut_down(size, network, lost=()):
    ranks = {rank: Termination(rank, size) for rank in range(size) if rank not in lost}

    def advance(waves, outgoing):
        while waves.due:
            outgoing += waves.report(0, 0)
        for to, message in outgoing:
            network.send(to, marshal.dumps(message))

    for waves in ranks.values():
        for rank in lost:
            waves.lose(rank)
        advance(waves, [])
    for to, message in network:
        advance(ranks[to], ranks[to].receive(marshal.loads(message)))
    assert all(waves.done for waves in ranks.values())


def shut_down_after_losses(size, network):
    shut_down(size, network, random.Random(0).sample(range(size), min(LOST_RANKS, size // 2)))


def share_an_rref(size, network, fan_out):
    """Rank 0 owns a value. Each rank passes its RRef to `fan_out` others, then drops it."""
    ranks = [Ownership(rank) for rank in range(size)]
    freed = []

    def release(rank):
        if ranks[rank].release(0):
            freed.append(rank)
        for to in ranks[rank].take_releases():
            network.send(to, None)

    def pass_on(rank):
        for to in range(fan_out * rank + 1, min(fan_out * (rank + 1) + 1, size)):
            ranks[rank].lend(0)
            network.send(to, rank)
        release(rank)

    ranks[0].create(0, 0)
    pass_on(0)
    for to, sender in network:
        if sender is None:
            release(to)
        else:
            ranks[to].receive(0, 0, sender)
            pass_on(to)
    assert freed == [0] and not any(counts.owned or counts.held for counts in ranks)


def call_every_rank(size, network):
    """Rank 0 has calls to all the others in flight at once, each with credit."""
    accounts = [Credit(WINDOW) for _ in range(size)]
    pending = dict(enumerate(rank for _ in range(CALLS_PER_RANK) for rank in range(1, size)))
    for call_id, rank in pending.items():
        accounts[rank].spend(call_id, 100)
        network.send(rank, call_id)
    for to, call_id in network:
        if to:
            network.send(0, call_id)
        else:
            del pending[call_id]
    assert not pending


SCENARIOS = {
    "shutdown": shut_down,
    f"shutdown with up to {LOST_RANKS} ranks lost": shut_down_after_losses,
    "an RRef sent by its owner to all, and freed": lambda n, net: share_an_rref(n, net, n),
    "an RRef passed down a tree, and freed": lambda n, net: share_an_rref(n, net, 8),
    f"{CALLS_PER_RANK} calls from one rank to each": call_every_rank,
}


def measure(scenario, size, repeats):
    """The network after a run, and the least CPU time of several."""
    seconds = []
    for _ in range(repeats):
        network = Network()
        gc.collect()
        began = time.process_time()
        scenario(size, network)
        seconds.append(time.process_time() - began)
    return network, min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[10, 100, 1000, 10_000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.ranks) < 2 or arguments.repeats < 1:
        parser.error("a job has at least 2 ranks, and is run at least once")
    gc.disable()  # its passes over every rank's objects are a cost of the simulation alone
    print("Simulated in one process, with no network. Time is CPU time for all ranks together.\n")
    print("| work (simulated) | ranks | messages | most to one rank | rounds | ms | µs a rank |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, scenario in SCENARIOS.items():
        for size in arguments.ranks:
            network, seconds = measure(scenario, size, arguments.repeats)
            counts = (size, network.received.total(), max(network.received.values(), default=0))
            cells = [name, *(f"{count:,}" for count in (*counts, network.rounds))]
            print("|", " | ".join(cells), f"| {seconds * 1e3:.1f} | {seconds * 1e6 / size:.1f} |")


if __name__ == "__main__":
    main()
