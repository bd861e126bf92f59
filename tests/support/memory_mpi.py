"""A stand-in for mpi4py in memory, on which several ranks run as threads of one process.

    with memory_mpi.Job(2) as job:
        teams = job.teams()

Messages match in MPI's order. A send of over `eager_bytes` is read only when it is received, and
a collective only when all have entered it, so memory that is freed too early gives wrong values.
One lock guards the whole job.
"""

import contextlib
import functools
import itertools
import pickle
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from mpirpc._memory.views import memory_at
from mpirpc._mpi import library
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer import p2p
from mpirpc.errors import DeadlineError

ANY = -1
IN_PLACE = object()
HIGHEST_TAG = 32767
ERR_TRUNCATE, ERR_IN_STATUS, ERR_OTHER = 1, 2, 3

_team_ids = itertools.count()


class MpiError(RuntimeError):
    def Get_error_class(self):
        return self.args[0]


class Status:
    source = tag = ANY
    count = 0
    cancelled = False

    def Get_source(self):
        return self.source

    def Get_tag(self):
        return self.tag

    def Get_count(self):
        return self.count

    def Is_cancelled(self):
        return self.cancelled


class Request:
    """`source` and `tag` are those of its message, or those that it waits for."""

    def __init__(self, comm, buffers, source=ANY, tag=ANY):
        self.comm, self.buffers, self.source, self.tag = comm, buffers, source, tag
        self.count, self.done, self.cancelled, self.error = 0, False, False, None
        self.copy = None  # of an eager send
        self.was_reported = False

    def __bool__(self):
        return not self.was_reported

    def Get_status(self):
        return self.done

    def Test(self, status=None):
        if not self.done:
            self.comm.job.check_time()
            return False
        if self.was_reported:  # MPI has made it the null request, whose status is empty
            _fill(status, Status)
            return True
        self.was_reported = True
        _fill(status, self)
        if self.error is not None:
            raise MpiError(self.error, "message truncated")
        return True

    @staticmethod
    def Testall(requests):
        if not all(request.done for request in requests):
            requests[0].comm.job.check_time()
            return False
        try:
            return all(request.Test() for request in requests)
        except MpiError as error:
            raise MpiError(ERR_IN_STATUS, "see the statuses") from error

    def Cancel(self):
        with self.comm.job.lock:
            if self.was_reported:
                raise MpiError(ERR_OTHER, "the null request cannot be cancelled")
            if self in (posted := self.comm.context.posted[self.comm.rank]):
                posted.remove(self)
                self.cancelled = self.done = True


class Message:
    """A send that `Improbe` has matched."""

    def __init__(self, comm, send):
        self._comm, self._send = comm, send

    def Irecv(self, buffer):
        receive = Request(self._comm, [_bytes(buffer)])
        with self._comm.job.lock:
            self._comm.context.probed[self._comm.rank].remove(self._send)
            _deliver(self._send, receive)
        return receive

    def Recv(self, buffer):
        self.Irecv(buffer).Test()


class _Context:
    """What the ranks of one communicator share."""

    def __init__(self, job):
        self.unmatched, self.posted, self.probed = (defaultdict(list) for _ in range(3))
        self.collectives = defaultdict(dict)  # by number and rank: a call, arguments and a request
        self.copies = defaultdict(lambda: _Context(job))
        job.contexts.append(self)


class Comm:
    def __init__(self, job, context, rank):
        self.job, self.context, self.rank, self.size = job, context, rank, job.size
        self.is_freed = False
        self._numbers, self._copies = itertools.count(), itertools.count()

    def Free(self):
        self._check()
        self.is_freed = True

    def Isend(self, buffer, dest, tag=0):
        return self._send(_bytes(buffer), dest, tag, may_buffer=True)

    def Issend(self, buffer, dest, tag=0):
        return self._send(_bytes(buffer), dest, tag, may_buffer=False)

    def Irecv(self, buffer, source=ANY, tag=ANY):
        receive = Request(self, [_bytes(buffer)], source, tag)
        with self.job.lock:
            if (send := self._find(source, tag, None)) is not None:
                self.context.unmatched[self.rank].remove(send)
                _deliver(send, receive)
            else:
                self.context.posted[self.rank].append(receive)
        return receive

    def Iprobe(self, source=ANY, tag=ANY, status=None):
        with self.job.lock:
            return self._find(source, tag, status) is not None

    def Improbe(self, source=ANY, tag=ANY, status=None):
        with self.job.lock:
            if (send := self._find(source, tag, status)) is None:
                return None
            self.context.unmatched[self.rank].remove(send)
            self.context.probed[self.rank].append(send)
        return Message(self, send)

    iprobe = Iprobe

    def isend(self, value, dest, tag=0):
        return self.Isend(pickle.dumps(value), dest, tag)

    def recv(self, source=ANY, tag=ANY):
        """Only for a message that a probe has found."""
        status = Status()
        message = self.Improbe(source, tag, status)
        message.Recv(data := bytearray(status.count))
        return pickle.loads(data)

    def Idup(self):
        with self.job.lock:
            copy = Comm(self.job, self.context.copies[next(self._copies)], self.rank)
        return copy, self._collective("Idup", None, None, lambda _: None, ())

    def Ibarrier(self):
        return self._collective("Ibarrier", None, None, lambda _: None, ())

    def Ibcast(self, buffer, root=0):
        call = ("Ibcast", len(_bytes(buffer)), root)
        return self._collective(call, buffer, buffer, lambda parts: parts[root], range(self.size))

    def Iallgather(self, mine, joined):
        if mine is IN_PLACE:
            length = len(_bytes(joined)) // self.size
            mine = _bytes(joined)[self.rank * length :][:length]
        call = ("Iallgather", len(_bytes(mine)))
        return self._collective(call, mine, joined, b"".join, range(self.size))

    def Iallgatherv(self, mine, joined):
        return self._collective("Iallgatherv", mine, joined, b"".join, range(self.size))

    def Igather(self, mine, joined, root=0):
        return self._collective(("Igather", root), mine, joined, b"".join, [root])

    Igatherv = Igather

    def Ialltoallv(self, mine, joined):
        """As messages, under the tag of the backend's own collectives."""
        requests = []
        for start, (buffer, counts) in ((self.Irecv, joined), (self.Isend, mine)):
            for peer, end in enumerate(itertools.accumulate(counts)):
                if counts[peer]:
                    requests.append(start(buffer[end - counts[peer] : end], peer, HIGHEST_TAG))
        return SimpleNamespace(Test=functools.partial(Request.Testall, requests))

    def Iallreduce(self, mine, total, op=np.add):
        return self._reduce(total if mine is IN_PLACE else mine, total, op, range(self.size))

    def Ireduce(self, mine, total, op=np.add, root=0):
        return self._reduce(mine, total, op, [root])

    def _reduce(self, mine, total, op, receivers):
        dtype = mine[1] if isinstance(mine, tuple) else mine.dtype

        def fold(parts):
            return functools.reduce(op, (np.frombuffer(part, dtype) for part in parts)).tobytes()

        call = ("reduce", len(_bytes(mine)), dtype, op, list(receivers))
        return self._collective(call, mine, total, fold, receivers)

    def _collective(self, call, mine, into, combine, receivers):
        request = Request(self, [_bytes(mine), _bytes(into)])
        with self.job.lock:
            self._check()
            number = next(self._numbers)
            entered = self.context.collectives[number]
            entered[self.rank] = (call, request)
            if any(other != call for other, _ in entered.values()):
                self.job.faults.append(f"collectives do not pair up: {entered}")
            elif len(entered) == self.size:
                requests = [entered[rank][1] for rank in range(self.size)]
                result = combine([bytes(each.buffers[0]) for each in requests])
                for rank in receivers if result else ():
                    requests[rank].buffers[1][:] = result
                for each in requests:
                    each.buffers, each.done = [], True
                del self.context.collectives[number]
        return request

    def _send(self, data, dest, tag, may_buffer):
        if not (0 <= tag <= HIGHEST_TAG and 0 <= dest < self.size):
            raise MpiError(ERR_OTHER, f"invalid rank {dest} or tag {tag}")
        send = Request(self, [data], self.rank, tag)
        send.count = len(data)
        if may_buffer and len(data) <= self.job.eager_bytes:
            send.copy, send.buffers, send.done = bytes(data), [], True
        with self.job.lock:
            self._check()
            posted = self.context.posted[dest]
            receive = next((each for each in posted if _fits(send, each.source, each.tag)), None)
            if receive is None:
                self.context.unmatched[dest].append(send)
            else:
                posted.remove(receive)
                _deliver(send, receive)
        return send

    def _find(self, source, tag, status):
        self._check()
        for send in self.context.unmatched[self.rank]:
            if _fits(send, source, tag):
                _fill(status, send)
                return send
        return None

    def _check(self):
        if self.is_freed:
            self.job.faults.append(f"rank {self.rank} used a freed communicator")
            raise MpiError(ERR_OTHER, "invalid communicator")


class Job(contextlib.AbstractContextManager):
    """Inside the block, mpirpc takes this for MPI. Leaving it fails if MPI was misused."""

    def __init__(self, size, eager_bytes=1024):
        self.size, self.eager_bytes = size, eager_bytes
        self.lock = threading.RLock()
        self.is_past_deadlines = False  # if set, every wait for a request ends at once
        self.contexts, self.faults, self._teams = [], [], []
        self.mpi = SimpleNamespace(
            __file__=None,
            COMM_WORLD=SimpleNamespace(rank=0, size=size, Get_attr=lambda _: HIGHEST_TAG),
            Exception=MpiError,
            Request=Request,
            Status=Status,
            Is_finalized=lambda: False,
            Get_address=_address,
            buffer=SimpleNamespace(fromaddress=memory_at),
            ANY_SOURCE=ANY,
            ANY_TAG=ANY,
            IN_PLACE=IN_PLACE,
            TAG_UB=None,
            ERR_TRUNCATE=ERR_TRUNCATE,
            ERR_IN_STATUS=ERR_IN_STATUS,
            FLOAT="f4",
            DOUBLE="f8",
            INT32_T="i4",
            INT64_T="i8",
            SUM=np.add,
            PROD=np.multiply,
            MIN=np.minimum,
            MAX=np.maximum,
            BAND=np.bitwise_and,
            BOR=np.bitwise_or,
            BXOR=np.bitwise_xor,
        )

    def __enter__(self):
        self._start, library.start = library.start, lambda: self.mpi
        p2p.highest_tag.cache_clear()
        return self

    def __exit__(self, kind, *_):
        for team in self._teams:
            team.close(clean=False)
        library.start = self._start
        p2p.highest_tag.cache_clear()
        assert kind is not None or not self.faults, self.faults

    def teams(self, purpose="a test", timeout=10.0):
        """A new team of all ranks, with no monitor: the `Team` of each rank."""
        with self.lock:
            context = _Context(self)
        for rank in range(self.size):
            self.mpi.COMM_WORLD.rank = rank
            team = Team(tuple(range(self.size)), purpose, timeout, (-1, next(_team_ids)))
            team.comm = Comm(self, context, rank)
            team.join()
            self._teams.append(team)
        self.mpi.COMM_WORLD.rank = 0
        return self._teams[-self.size :]

    def check_time(self):
        if self.is_past_deadlines:
            raise DeadlineError("the test has moved the clock past this wait's deadline")

    def guard(self, tensor):
        """Fail the job if this tensor's storage is freed while MPI may still use it."""
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()

        def check():
            if any(start <= address < start + size for address in self.lent()):
                self.faults.append(f"{size} bytes were freed under MPI")

        weakref.finalize(storage, check).atexit = False
        return tensor

    def unmatched(self, rank):
        """How many sends to this rank, on any communicator, it has yet to match."""
        with self.lock:
            return sum(len(context.unmatched[rank]) for context in self.contexts)

    def posted(self, rank):
        """How many receives of this rank wait for a message."""
        with self.lock:
            return sum(len(context.posted[rank]) for context in self.contexts)

    def lent(self):
        """The addresses of the buffers that MPI may still read or write."""
        requests = []
        with self.lock:
            for context in self.contexts:
                for queues in (context.unmatched, context.posted, context.probed):
                    requests += itertools.chain(*queues.values())
                for entered in context.collectives.values():
                    requests += [request for _, request in entered.values()]
            return {_address(each) for request in requests for each in request.buffers if len(each)}


def _address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


def _bytes(buffer):
    if isinstance(buffer, tuple | list):
        buffer = buffer[0]
    view = memoryview(b"" if buffer is None else buffer)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _fits(send, source, tag):
    return source in (ANY, send.source) and tag in (ANY, send.tag)


def _fill(status, of):
    if status is not None:
        status.source, status.tag = of.source, of.tag
        status.count, status.cancelled = of.count, of.cancelled


def _deliver(send, receive):
    data, into = send.buffers[0] if send.copy is None else send.copy, receive.buffers[0]
    receive.source, receive.tag, receive.count = send.source, send.tag, min(len(data), len(into))
    into[: receive.count] = data[: receive.count]
    receive.error = ERR_TRUNCATE if len(data) > len(into) else None
    send.buffers = receive.buffers = []
    send.done = receive.done = True
