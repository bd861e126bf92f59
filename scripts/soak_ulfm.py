"""Kill ranks at random moments under each part of mpirpc, and check what the survivors get.

    python scripts/soak_ulfm.py --jobs 20
    python scripts/soak_ulfm.py --seed 7 --parts backend sharding

It needs Open MPI 5, and starts its own jobs with `--with-ft ulfm`. A job goes through one round for
each kill. In a round, the living ranks start one part, use it and end it, again and again, until
one of them is killed. So the kill may come while a group, RPC or a checkpoint starts or ends. The
next round starts anew on the ranks that are left.

A round is sound if every result is right and the only error is WorkerLostError. A job is sound if
its rounds are, and it exits with 0 in time. The seed gives the parts, the victims and the delays.
"""

import argparse
import contextlib
import faulthandler
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import mpirpc
import mpirpc.distributed
from mpirpc import WorkerLostError, autograd, checkpoint, sharding
from mpirpc._mpi import library
from mpirpc._process import launcher
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from mpirpc.weights import Publisher, Subscriber

LARGE = 300_000  # elements; such a tensor travels in pieces of its own
TURNS = 4  # uses of a part between its start and its end
SECONDS_FOR_A_ROUND = 30  # below every timeout in use, so that no wait may end by one


class Round(NamedTuple):
    part: str
    ranks: list[int]  # the living ranks of the job
    victim: int
    delay: float


def echo(value):
    return value


def relay(to, value):
    return mpirpc.rpc_sync(to, echo, (value,))


def fetch(rref):
    return rref.to_here()


def count(stop):
    for number in range(stop):
        yield torch.full((LARGE if number % 5 == 4 else 1,), number)


class Tally:
    def __init__(self):
        self.total = 0

    def add(self, amount):
        self.total += amount
        return self.total

    def count(self, stop):
        yield from count(stop)


def over_rpc(use: Callable[..., None]) -> Callable[[list[int], Path], None]:
    """Make a part that runs `use(this worker's id, the others' ids, the job's ranks)` in RPC."""

    def part(ranks, _):
        mpirpc.init_rpc(comm=ranks)
        me = mpirpc.get_worker_info().id
        try:
            use(me, [other % len(ranks) for other in range(me + 1, me + len(ranks))], ranks)
        finally:
            mpirpc.shutdown()

    return part


@over_rpc
def rpc(me, others, _ranks):
    for turn in range(TURNS):
        value = torch.full((LARGE if turn % 2 else 3,), me)
        futures = [mpirpc.rpc_async(to, relay, (others[-1], value)) for to in others]
        results = [*mpirpc.rpc_all(echo, (value,)), *(future.wait() for future in futures)]
        assert all(each.equal(value) for each in results)


@over_rpc
def rrefs(me, others, _ranks):
    for turn in range(TURNS):
        value = torch.full((LARGE if turn % 2 else 3,), me)
        made = [mpirpc.RRef(value), *(mpirpc.remote(to, echo, (value,)) for to in others)]
        for rref, to in zip(made, itertools.cycle(reversed(others))):
            assert mpirpc.remote(to, fetch, (rref,)).to_here().equal(value)


@over_rpc
def training(_me, others, _ranks):
    layers = [RemoteModule(f"worker{to}", torch.nn.Linear, (8, 8)) for to in others]
    parameters = [each for layer in layers for each in layer.remote_parameters()]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.1)
    for _ in range(TURNS):
        weights = [layer.state_dict()["weight"] for layer in layers]
        output = given = torch.ones(8, requires_grad=True)
        with autograd.context() as context:
            for layer in layers:
                output = layer(output)
            autograd.backward(context, [output.sum()])
            expected = torch.linalg.multi_dot([torch.ones(8), *reversed(weights)])
            torch.testing.assert_close(autograd.get_gradients(context)[given], expected)
            optimizer.step(context)


@over_rpc
def actors(_me, others, _ranks):
    group, last = mpirpc.ActorGroup(others, Tally), mpirpc.Actor(others[-1], Tally)
    for turn in range(1, TURNS + 1):
        future, rref = last.rpc_async().add(1), last.remote().add(1)
        assert group.rpc_sync().add(2) == [2 * turn] * len(others)
        assert (future.wait(), rref.to_here()) == (2 * turn - 1, 2 * turn)
    group.close()


@over_rpc
def streams(_me, others, _ranks):
    sources = [mpirpc.rpc_stream(to, count, (10,)) for to in others]
    sources += [mpirpc.Actor(to, Tally).rpc_stream().count(10) for to in others]
    rows = [[int(item[-1]) for item in row] for row in zip(*sources, strict=True)]
    assert rows == [[number] * len(sources) for number in range(10)]


@over_rpc
def executor(_me, others, _ranks):
    if len(others) > 1:  # or none would be left, and that is a BrokenExecutor
        with mpirpc.Executor(initializer=int) as pool:
            assert list(pool.map(abs, range(-30, 0))) == list(range(30, 0, -1))
    mpirpc.rpc_all(int)  # an executor hides the loss, which has to end the round


@over_rpc
def weights(me, others, ranks):
    state = {"small": torch.zeros(3), "large": torch.zeros(LARGE)}
    trainers, readers = ranks[: len(ranks) // 2], ranks[len(ranks) // 2 :]
    if ranks[me] in trainers:
        publisher = Publisher(comm=trainers)
        for version in range(1, TURNS + 1):
            publisher.publish(version, {key: each + version for key, each in state.items()})
    else:
        # A version never comes if the first trainer lives and has lost another, so do not wait.
        subscriber = Subscriber("worker0", comm=readers)
        for _ in range(2 * TURNS):
            version = subscriber.pull(state) or 0
            assert all(each.eq(version).all() for each in state.values())
    mpirpc.rpc_all(int, workers=others)


def backend(ranks, _):
    try:
        dist.init_process_group("mpi", f"mpi://?ranks={','.join(map(str, ranks))}")
        rank, size, group = dist.get_rank(), len(ranks), dist.new_group()
        for length in (1, 1000, LARGE):
            total, gathered = torch.ones(length), [torch.zeros(length) for _ in ranks]
            work = dist.all_reduce(total, group=group, async_op=True)
            dist.all_gather(gathered, torch.full((length,), float(rank)))
            assert [int(each[-1]) for each in gathered] == list(range(size))
            dist.broadcast(gathered[rank], size - 1)
            dist.all_reduce(gathered[rank])
            assert gathered[rank].eq(size * (size - 1)).all()
            assert work.wait() and total.eq(size).all()
            received = torch.zeros(length)
            works = [dist.irecv(received, (rank - 1) % size), dist.isend(total, (rank + 1) % size)]
            dist.barrier()  # so that no rank waits for a survivor that has left without sending
            assert all(each.wait() for each in works) and received.equal(total)
        dist.distributed_c10d._get_default_store().add("visits", 1)
        dist.barrier()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def sharded(ranks, _):
    whole, places = torch.arange(LARGE).view(300, -1), [f"rank:{rank}/cpu" for rank in ranks]
    by_rows, by_columns = (sharding.ChunkShardingSpec(dim, places) for dim in (0, 1))
    table = sharding.shard_tensor(whole, by_rows, ranks[0], comm=ranks)
    assert table.reshard(by_columns, comm=ranks).full_tensor(comm=ranks).equal(whole)


def checkpoints(ranks, folder):
    spec = sharding.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in ranks])
    state = {"table": sharding.zeros(spec, 600, 100), "step": torch.tensor(0)}
    with checkpoint.CheckpointManager(folder, keep=2, comm=ranks) as manager:
        step = manager.restore(state) or 0
        assert state["step"] == step and state["table"].local_tensor().eq(step).all()
        for save in (manager.save, manager.async_save):
            state["table"].local_tensor().add_(1)
            state["step"] += 1
            if future := save(int(state["step"]), state):
                future.wait()


PARTS = {
    "rpc": rpc,
    "rrefs": rrefs,
    "autograd": training,
    "actors": actors,
    "streams": streams,
    "executor": executor,
    "backend": backend,
    "sharding": sharded,
    "checkpoints": checkpoints,
    "weights": weights,
}


def plan(seed: int, size: int, parts: list[str]) -> Iterator[Round]:
    """Yield a job's rounds. Successive seeds go through all the parts in turn."""
    draw, ranks, kills = random.Random(seed), list(range(size)), size - 2
    for number in range(seed * kills, (seed + 1) * kills):
        victim = draw.choice(ranks)
        yield Round(parts[number % len(parts)], ranks, victim, 10 ** draw.uniform(-2.5, 0.2))
        ranks = [rank for rank in ranks if rank != victim]


def be_a_rank(seed: int, parts: list[str], folder: Path) -> None:
    world = library.start().COMM_WORLD
    torch.optim.SGD([torch.zeros(1)]).step()  # its first use takes seconds of imports
    checkpoints([*range(world.size)], folder / "run")
    for number, (part, ranks, victim, delay) in enumerate(plan(seed, world.size, parts)):
        faulthandler.dump_traceback_later(SECONDS_FOR_A_ROUND)
        meet_in_files(folder / f"round{number}", world.rank, ranks)
        if world.rank == victim:  # with no handler, this signal kills at any instruction
            signal.setitimer(signal.ITIMER_REAL, delay)
        try:
            while True:
                PARTS[part](ranks, folder / "run")
        except WorkerLostError:
            pass
        except Exception:
            (folder / f"fault{number}.{world.rank}").write_text(traceback.format_exc())
        if world.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
    faulthandler.dump_traceback_later(SECONDS_FOR_A_ROUND)


def meet_in_files(prefix: Path, rank: int, ranks: list[int]) -> None:
    """A barrier that shares nothing with what is under test."""
    Path(f"{prefix}.{rank}").touch()
    while not all(Path(f"{prefix}.{each}").exists() for each in ranks):
        time.sleep(0.005)


def run_job(seed: int, size: int, parts: list[str]) -> Iterator[tuple[Round, str]]:
    """Yield each round that began, with its faults as text. The last also answers for the exit."""
    rounds = list(plan(seed, size, parts))
    with tempfile.TemporaryDirectory() as name, open(f"{name}/log", "w+") as log:
        folder, (mpiexec, *rest) = Path(name), launcher.command(size)
        command = [mpiexec, "--with-ft", "ulfm", *rest, __file__, "--seed", str(seed)]
        command += ["--parts", *parts, "--rank-in", name]
        environment = {"OMP_NUM_THREADS": "1", "PRTE_MCA_prte_tmpdir_base": name}
        job = subprocess.Popen(
            command,
            env=environment | launcher.environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            status = wait_for(job, folder)
        finally:
            job.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(10)
            job.kill()
        begun = [
            each
            for number, each in enumerate(rounds)
            if not number or all((folder / f"round{number}.{r}").exists() for r in each.ranks)
        ]
        log.seek(0)
        output = log.read()
        for number, each in enumerate(begun):
            faults = [path.read_text() for path in sorted(folder.glob(f"fault{number}.*"))]
            if each is begun[-1] and (status != 0 or "Exception in thread" in output):
                faults.append(f"{'hang' if status is None else f'status {status}'}\n{output}")
            yield each, "\n".join(faults)


def wait_for(job: subprocess.Popen, folder: Path) -> int | None:
    """Return the job's status, or None once its ranks have had time to show where they hang."""
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return job.wait(1)
        news = [path.stat().st_mtime for path in folder.glob("round*")]
        patience = SECONDS_FOR_A_ROUND + (3 if news else 120)
        if time.time() > max(news, default=folder.stat().st_ctime) + patience:
            return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--ranks", type=int, default=7, help="all but two are killed in turn")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_in:
        be_a_rank(options.seed, options.parts, options.rank_in)
        return 0
    kills, failures = Counter(), Counter()
    for seed in range(options.seed, options.seed + options.jobs):
        for each, faults in run_job(seed, options.ranks, options.parts):
            kills[each.part] += 1
            failures[each.part] += bool(faults)
            if faults:
                print(f"FAULT with seed {seed} in {each}\n{faults}", flush=True)
    for part, total in kills.items():
        print(f"{part}: {total - failures[part]} of {total} kills were sound")
    return int(any(failures.values()))


if __name__ == "__main__":
    sys.exit(main())
