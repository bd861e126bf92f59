"""Real RPC agents in one process, on the MPI in memory. The public calls use that of rank 0."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import mpirpc
from mpirpc._mpi.transfer.doorbell import Bells
from mpirpc._process import interrupts
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._calls.endpoint import Topology
from mpirpc.rpc._handles import rref
from mpirpc.rpc._workers import Directory
from tests.support import memory_mpi

INLINE_BYTES = 64


@contextlib.contextmanager
def running(size=2, frozen=(), **options):
    """Yields the job and its agents. Those in `frozen` do not poll until they are started."""
    options = mpirpc.Options(**{"rpc_timeout": 10, "inline_bytes": INLINE_BYTES, **options})
    names = [f"worker{rank}" for rank in range(size)]

    def make(team):
        workers = Directory(names, team.rank)
        bells = Bells([None] * size, team.rank)
        return Agent(
            Topology(team, workers, [*range(size)], 0, options.inline_bytes, bells), options
        )

    interrupts.install()
    before = Agent.last, rref.last_host
    with memory_mpi.Job(size, eager_bytes=256) as job, ThreadPoolExecutor(size) as threads:
        agents = list(threads.map(make, job.teams("rpc")))
        agents[0].make_current()
        for rank, agent in enumerate(agents):
            agent.status._next_at = float("inf")  # a timeout's report would need monitors
            if rank not in frozen:
                agent.start()
        try:
            yield job, agents
        finally:
            for agent in agents:
                agent.lifetime.is_over = True
            for agent in agents:
                agent.shutdown.close(is_quiet=False)
            Agent.last, rref.last_host = before


def shut_down(agents):
    """Gracefully, and with nothing left over."""
    with ThreadPoolExecutor(len(agents)) as threads:
        list(threads.map(lambda agent: agent.shutdown.run(True, 0), agents))
    assert [leftovers(agent) for agent in agents] == [{}] * len(agents)


def leftovers(agent):
    admission, endpoint = agent.scheduler.admission, agent.endpoint
    counts = {
        "calls": len(agent.pending.calls),
        "computing": admission.computing,
        "waiting": admission.waiting,
        "queued": admission.queued,
        "owned": endpoint.rrefs.counts.owned,
        "held": endpoint.rrefs.counts.held,
        "contexts": len(endpoint.contexts.live),
        "transfers": endpoint.channel.is_busy,
    }
    return {name: count for name, count in counts.items() if count}


def until(condition, seconds=10):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.0005)
