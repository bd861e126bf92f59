"""Makes random nested calls, RRef hand-overs, timeouts and errors on all ranks, and checks each.

    mpiexec -n 8 python scripts/soak_rpc.py --seconds 600

A plan is a random tree of calls. Its outcome is worked out twice: by running it over RPC, and by
`expected`, which only reads the tree. The job fails on the first difference, or if anything leaks.
"""

import argparse
import collections
import gc
import logging
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from mpi4py import MPI

import mpirpc
import mpirpc.autograd
from mpirpc.errors import DeadlineError

PATIENCE = 120.0  # for calls that are not meant to time out, however crowded the machine
COUNTS = ("pending_calls", "deadlines", "owned_rrefs", "held_rrefs", "autograd_contexts")


class Plan(NamedTuple):
    rank: int
    way: str  # how its parent calls it
    number: int
    elements: int
    fails: bool
    children: tuple


class Planned(Exception):
    def __init__(self, *, number):
        super().__init__(f"planned failure {number}")
        self.number = number


def make_plan(chance, size, depth):
    children = [make_plan(chance, size, depth - 1) for _ in range(chance.randint(0, min(depth, 2)))]
    elements = chance.choices((0, 1, 500, 20_000, 400_000), (10, 10, 10, 3, 1))[0]
    return Plan(
        rank=chance.randrange(size),
        way=chance.choice(list(WAYS)),
        number=chance.randrange(1000),
        elements=elements,
        fails=chance.random() < 0.04,
        children=tuple(children),
    )


def expected(plan, inherited):
    mine = plan.number * plan.elements + inherited
    below = sum(expected(child, plan.number) for child in plan.children)
    if plan.fails:
        raise Planned(number=plan.number)
    return mine + below


def perform(plan, payload, inherited):
    """One node. `inherited` is an RRef to its parent's number, which any rank may own."""
    assert mpirpc.get_worker_info().id == plan.rank, "a call reached the wrong rank"
    mine = payload.sum().item() + inherited.to_here()
    if plan.number % 2:
        number = mpirpc.RRef(plan.number)
    else:
        number = mpirpc.remote(plan.number % MPI.COMM_WORLD.size, int, args=(plan.number,))
    waits = [start(child, number) for child in plan.children]
    below = sum(wait() for wait in waits)  # after a failure, the later ones are never awaited
    if plan.fails:
        raise Planned(number=plan.number)
    return mine + below


def start(plan, inherited):
    """Start a node, and return a function that waits for it."""
    payload = torch.full((plan.elements,), plan.number)
    return WAYS[plan.way](plan.rank, (plan, payload, inherited))


@mpirpc.functions.async_execution
def relay(rank, arguments):
    return mpirpc.rpc_async(rank, perform, args=arguments)


def create(rank, arguments):
    return mpirpc.remote(rank, perform, args=arguments)


def by_sync(rank, arguments):
    return lambda: mpirpc.rpc_sync(rank, perform, args=arguments)


def by_async(rank, arguments):
    return mpirpc.rpc_async(rank, perform, args=arguments).wait


def by_remote(rank, arguments):
    return create(rank, arguments).to_here


def by_relay(rank, arguments):
    return mpirpc.rpc_async(rank // 2, relay, args=(rank, arguments)).wait


def by_returned_rref(rank, arguments):
    future = mpirpc.rpc_async(rank // 2, create, args=(rank, arguments))
    return lambda: future.wait().to_here()


WAYS = {way.__name__: way for way in (by_sync, by_async, by_remote, by_relay, by_returned_rref)}


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Planned as error:
        return f"failure {error.number}"


def try_plan(chance, size):
    plan = make_plan(chance, size, chance.randint(0, 4))
    wanted, got = outcome(expected, plan, 1), outcome(start(plan, mpirpc.RRef(1)))
    assert got == wanted, f"got {got}, not {wanted}, from {plan}"
    return "errors" if isinstance(got, str) else "plans"


released = collections.defaultdict(threading.Event)


def answer_late(key, rref):
    assert released[key].wait(PATIENCE)
    del released[key]
    return rref, mpirpc.RRef(torch.ones(100))


def release(key):
    released[key].set()


def try_timeout(chance, size):
    """The reply comes only after the timeout, with RRefs that must be released."""
    rank, key = chance.randrange(size), chance.getrandbits(64)
    arguments = (key, mpirpc.remote(chance.randrange(size), int))
    try:
        mpirpc.rpc_sync(rank, answer_late, args=arguments, timeout=chance.uniform(0.001, 0.02))
    except DeadlineError:
        mpirpc.rpc_sync(rank, release, args=(key,))
        return "timeouts"
    raise AssertionError("a call that could not be answered did not time out")


def scale_along(ranks, x):
    x = x * (mpirpc.get_worker_info().id + 2)
    return mpirpc.rpc_sync(ranks[0], scale_along, args=(ranks[1:], x)) if ranks else x


def try_backward(chance, size):
    ranks = [chance.randrange(size) for _ in range(chance.randint(1, 3))]
    x = torch.ones((), dtype=torch.float64, requires_grad=True)
    with mpirpc.autograd.context() as context:
        y = scale_along(ranks, x)
        mpirpc.autograd.backward(context, [y])
        gradient = mpirpc.autograd.get_gradients(context)[x]
    wanted = torch.tensor([mpirpc.get_worker_info().id, *ranks]).add(2).prod()
    assert gradient == wanted, f"gradient {gradient}, not {wanted}, along {ranks}"
    return "backward passes"


def client(seed, size, end, stop):
    chance, done = random.Random(seed), collections.Counter()
    try:
        while (time.monotonic() < end or done.total() < 20) and not stop.is_set():
            trial = chance.choices((try_plan, try_timeout, try_backward), (16, 2, 2))[0]
            done[trial(chance, size)] += 1
    except BaseException:
        stop.set()
        raise
    return done


def wait_for(condition, describe):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"{describe()}\n{mpirpc.diagnose()}"
        time.sleep(0.05)


def is_unplanned(record):
    """Timeouts, and failures that nobody waits for, are logged. Here they are on purpose."""
    return not any(text in record.getMessage() for text in ("planned failure", "call timed out"))


def leftovers():
    gc.collect()
    return {name: count for name, count in mpirpc.stats().items() if name in COUNTS and count}


def main():
    parser = argparse.ArgumentParser(description="Soak RPC with random calls.")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--threads", type=int, default=3, help="callers on each rank")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    world = MPI.COMM_WORLD
    logging.getLogger("mpirpc").addFilter(is_unplanned)
    gc.freeze()  # so that collections skip torch's own objects
    mpirpc.init_rpc(rpc_backend_options=mpirpc.Options(rpc_timeout=PATIENCE))

    done, peaks, stop = collections.Counter(), [], threading.Event()
    with ThreadPoolExecutor(options.threads) as pool:
        for half in range(2):
            end = time.monotonic() + options.seconds / 2
            seeds = [f"{options.seed} {world.rank} {half} {i}" for i in range(options.threads)]
            for future in [pool.submit(client, seed, world.size, end, stop) for seed in seeds]:
                done += future.result()
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)

    # Shutdown would drop what has leaked, so everything must drain before it.
    wait_for(world.Ibarrier().Test, lambda: "some ranks have not finished")
    wait_for(lambda: not leftovers(), lambda: f"leaked: {leftovers()}")
    mpirpc.shutdown()
    assert not leftovers(), f"left after shutdown: {leftovers()}"
    assert threading.active_count() == 1, f"threads are left: {threading.enumerate()}"

    results = world.gather((done, peaks))
    if world.rank == 0:
        total = sum((counts for counts, _ in results), collections.Counter())
        halfway, last = (max(each[half] for _, each in results) for half in range(2))
        print(", ".join(f"{count} {name}" for name, count in sorted(total.items())))
        print(f"peak memory of a rank: {halfway} MiB halfway, {last} MiB at the end")
        print(f"soak passed on {world.size} ranks")


if __name__ == "__main__":
    main()
