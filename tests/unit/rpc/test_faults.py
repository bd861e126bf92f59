"""Rank 0 is stopped at each line of a call, while other calls are under way in both directions."""

import contextlib
import itertools
import threading

import pytest
import torch

import mpirpc
from mpirpc import autograd
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc._threads import scheduler
from mpirpc.rpc.internal import recording
from tests.support import agents, injection
from tests.support.faults import ERRORS, forget

pytestmark = pytest.mark.slow

SMALL, LARGE = 2, 40  # elements; the second makes a flow of two pieces
_serials = itertools.count()
_gate = threading.Event()
_seen = []  # for each call that reached its handler, whether its arguments were right


def given(serial, length):
    return torch.arange(length, dtype=torch.float32) + 100 * serial


def negate(serial, *tensors):
    _seen.append(all(torch.equal(each, given(serial, len(each))) for each in tensors))
    return [-each for each in tensors]


def negate_later(*args):
    _gate.wait()
    return negate(*args)


def second(_, value):
    return value


class Echo:
    """A call whose arguments and result are those of no other."""

    def __init__(self, job, *lengths):
        serial = next(_serials)
        self.args = (serial, *(job.guard(given(serial, length)) for length in lengths))
        self._expected = [(-each).tolist() for each in self.args[1:]]

    def check(self, result):
        assert [each.tolist() for each in result] == self._expected


def through_rref(echo):
    rref = mpirpc.remote(1, negate, echo.args)
    return mpirpc.rpc_sync(1, second, (mpirpc.RRef(0), rref)).to_here()


def after_timeout(echo):
    _gate.clear()
    try:
        with contextlib.suppress(DeadlineError):
            mpirpc.rpc_sync(1, negate_later, echo.args, timeout=0.002)
    finally:
        _gate.set()
    return mpirpc.rpc_sync(1, negate, echo.args)


def with_callback(echo):
    future = mpirpc.rpc_async(1, negate, echo.args, copy=False)
    future.add_done_callback(lambda _: None)
    return future.wait()


def in_context(echo):
    with autograd.context():
        return mpirpc.rpc_sync(1, negate, echo.args)


ACTIONS = {
    "rpc_sync": lambda echo: mpirpc.rpc_sync(1, negate, echo.args),
    "to itself": lambda echo: mpirpc.rpc_sync(0, negate, echo.args),
    "rpc_async": lambda echo: mpirpc.rpc_async(1, negate, echo.args).wait(),
    "rpc_all": lambda echo: mpirpc.rpc_all(negate, echo.args)[1],
    "rref": through_rref,
    "timeout": after_timeout,
    "callback": with_callback,
    "context": in_context,
}


class Pair:
    """Two agents, which are made anew only once an exception has ended RPC."""

    def __init__(self, stack):
        self._stack = stack
        self.renew()

    def renew(self):
        self._stack.close()
        running = agents.running(piece_bytes=128, max_calls_in_flight=4)
        self.job, self.agents = self._stack.enter_context(running)

    def start_beside(self):
        """Calls in both directions, of which the injection must spoil none."""
        echoes = [Echo(self.job, SMALL, LARGE), Echo(self.job, LARGE)]
        futures = [
            agent.caller.call_async(to, negate, echo.args, None, 10)
            for agent, to, echo in zip(self.agents, (1, 0), echoes, strict=True)
        ]
        return list(zip(echoes, futures, strict=True))


@pytest.fixture
def pair():
    with contextlib.ExitStack() as stack:
        yield Pair(stack)


_done = {mode: set() for mode in injection.MODES}


@pytest.mark.parametrize("mode", injection.MODES)
@pytest.mark.parametrize(
    ("name", "lengths", "polls"),
    [
        ("rpc_sync", [SMALL], True),
        ("rpc_sync", [SMALL], False),
        *((name, [LARGE, SMALL, LARGE], True) for name in ACTIONS),
        ("rpc_async", [LARGE], False),
    ],
)
def test_an_exception_anywhere_gives_no_wrong_value_and_no_hang(
    pair, monkeypatch, name, lengths, polls, mode
):
    monkeypatch.setattr(scheduler, "SPIN", 0.02 if polls else 0)  # else another thread polls

    def scenario(run):
        beside, echo = pair.start_beside(), Echo(pair.job, *lengths)
        outcome = run(lambda: ACTIONS[name](echo))
        _gate.set()
        if mode == injection.BARE:  # it may have come in place of the call to `__exit__`
            recording.context = None
        has_failed = pair.agents[0].lifetime.failure is not None
        if outcome.injected is None:
            assert outcome.error is None
        if mode == injection.SIGNAL:
            assert outcome.error is outcome.injected and not has_failed
        if outcome.error is None:
            echo.check(outcome.result)
        forget(outcome.error)
        echo.args = outcome.result = None
        if has_failed:
            check_failed(pair, beside)
            pair.renew()
        else:
            check_working(pair, beside, is_exact=mode == injection.SIGNAL)
        assert all(_seen) and not pair.job.faults
        _seen.clear()

    injection.everywhere(scenario, mode, error=ERRORS[mode], visits=1, done=_done[mode])
    assert len(_done[mode]) > 100
    agents.shut_down(pair.agents)


def check_working(pair, beside, is_exact):
    for echo, future in beside:
        echo.check(future.wait())
    later = Echo(pair.job, LARGE, SMALL)
    later.check(mpirpc.rpc_sync(1, negate, later.args))
    if is_exact:
        agents.until(lambda: not any(map(agents.leftovers, pair.agents)))


def check_failed(pair, beside):
    with pytest.raises(MpirpcError, match=r"has failed, since Injected\('injected'\)"):
        mpirpc.rpc_sync(1, int)
    for echo, future in beside:
        try:
            echo.check(future.wait())
        except MpirpcError as error:
            assert "injected" in str(error)
    agents.until(lambda: pair.agents[1].pending.lost)  # a poll under way may still serve a call
    with pytest.raises(mpirpc.WorkerLostError, match="injected"):
        pair.agents[1].caller.call(0, int, (), None, 10)


def test_a_signal_anywhere_in_shutdown_leaves_it_done_or_ready_to_be_called_again(pair):
    def scenario(run):
        beside = pair.start_beside()
        peer = threading.Thread(target=pair.agents[1].shutdown.run, args=(True, 0))
        peer.start()
        outcome = run(mpirpc.shutdown)
        assert outcome.error is outcome.injected
        if outcome.error and not (
            outcome.place.code is mpirpc.shutdown.__code__ and pair.agents[0].shutdown.is_closed
        ):
            mpirpc.shutdown()
        peer.join()
        for echo, future in beside:
            echo.check(future.wait())
        assert not any(map(agents.leftovers, pair.agents))
        pair.renew()

    assert injection.everywhere(scenario, injection.SIGNAL, visits=1) > 100
