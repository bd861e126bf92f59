import dataclasses
import errno
import gc
import json
import subprocess
import sys
import threading
import weakref

import pytest
import torch

import mpirpc
from mpirpc.functions import async_execution
from tests.support.peers import (
    barrier,
    echo,
    eventually,
    held_on,
    hold,
    me,
    peer,
    signal,
    stat,
    token,
)

pytestmark = pytest.mark.mpi


class Picky(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.code, self.detail = code, detail


class Slotted(ValueError):
    __slots__ = ("code",)

    def __init__(self):
        self.code = 3


@dataclasses.dataclass
class Record(Exception):
    code: int


class Mixed(KeyError, OSError):
    pass


class Empty(Exception):
    def __len__(self):
        return 0


class BadJson(json.JSONDecodeError):
    def __init__(self, document):
        super().__init__("bad", document, 0)


# How to make each, and the fields that it must keep.
ERRORS = {
    "picky": (lambda: Picky(7, detail={"a": 1}), ["code", "detail"]),
    "slotted": (Slotted, ["code"]),
    "record": (lambda: Record(4), ["code"]),
    "os": (lambda: OSError(errno.ENOENT, "gone", "file"), ["errno", "strerror", "filename"]),
    "unicode": (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "reason"]),
    "json": (lambda: json.JSONDecodeError("bad", "{", 1), ["doc", "pos"]),
    "heir": (lambda: BadJson("{"), ["doc", "pos"]),
    "attribute": (lambda: AttributeError("no", name="x", obj=threading.Lock()), ["name"]),
    "process": (lambda: subprocess.CalledProcessError(2, "ls", b"out"), ["returncode", "output"]),
    "import": (lambda: ImportError("no", name="x", path="y"), ["name", "path"]),
    "syntax": (lambda: SyntaxError("no", ("file", 1, 2, "text")), ["lineno", "text"]),
    "stop": (lambda: StopIteration(5), ["value"]),
    "memory": (lambda: torch.OutOfMemoryError("full"), []),
    "deadline": (lambda: mpirpc.DeadlineError("late"), []),
    "mixed": (lambda: Mixed("key"), []),
    "empty": (lambda: Empty("falsy"), []),
}


def throw(name):
    raise ERRORS[name][0]()


@async_execution
def throw_later(name):
    future = torch.futures.Future()
    future.set_exception(ERRORS[name][0]())
    return future


def relay(to, name):
    return mpirpc.rpc_sync(to, throw, (name,))


WAYS = {
    "sync": lambda name: mpirpc.rpc_sync(peer(), throw, (name,)),
    "async": lambda name: mpirpc.rpc_async(peer(), throw, (name,)).wait(),
    "remote": lambda name: mpirpc.remote(peer(), throw, (name,)).to_here(),
    "own": lambda name: mpirpc.remote(me(), throw, (name,)).local_value(),
    "future": lambda name: mpirpc.rpc_sync(peer(), throw_later, (name,)),
    "nested": lambda name: mpirpc.rpc_sync(peer(), relay, (peer(2), name)),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_exception_keeps_its_type_and_fields(rpc, way):
    for name, (make, fields) in ERRORS.items():
        expected = make()
        with pytest.raises(Exception) as caught:
            WAYS[way](name)
        assert type(caught.value) is type(expected), name
        assert str(caught.value) == str(expected)
        for field in ["args", *fields]:
            assert getattr(caught.value, field) == getattr(expected, field), (name, field)
        cause = caught.value.__cause__
        assert isinstance(cause, rpc.RemoteError)
        assert f"worker{me() if way == 'own' else peer()}" in str(cause)
        assert way == "future" or "in throw" in str(cause)


def test_a_local_exception_class_is_caught_as_itself(rpc):
    class Local(Exception):
        pass

    def fail():
        raise Local(1)

    with pytest.raises(Local):
        rpc.rpc_sync(peer(), fail)


def throw_with_a_lock():
    raise Picky(7, detail=threading.Lock())


def test_a_field_that_cannot_be_pickled_becomes_text(rpc):
    with pytest.raises(Picky, match="code 7") as caught:
        rpc.rpc_sync(peer(), throw_with_a_lock)
    assert caught.value.code == 7
    assert "lock" in caught.value.detail


class Unreadable:
    def __reduce__(self):
        return divmod, (1, 0)


def throw_the_unreadable():
    raise ValueError("the story", Unreadable())


def test_an_exception_that_cannot_be_unpickled_still_tells_its_story(rpc):
    with pytest.raises(rpc.RemoteError, match="(?s)throw_the_unreadable.*the story"):
        rpc.rpc_sync(peer(), throw_the_unreadable)


def test_exit_in_a_handler_ends_neither_rank(rpc):
    with pytest.raises(rpc.RemoteError, match="SystemExit"):
        rpc.rpc_sync(peer(), sys.exit, (3,))
    assert rpc.rpc_sync(peer(), me) == peer()


@pytest.mark.parametrize(
    "call",
    [
        mpirpc.rpc_sync,
        lambda *call: mpirpc.rpc_async(*call).wait(),
        lambda *call: mpirpc.remote(*call).to_here(),
    ],
    ids=["sync", "async", "remote"],
)
def test_what_cannot_be_pickled_or_unpickled_is_an_error_and_leaks_nothing(rpc, call, caplog):
    rref = rpc.RRef(1)
    with pytest.raises(rpc.SerializationError, match="cannot pickle the call.*lock"):
        call(peer(), echo, ([rref, threading.Lock()],))
    with pytest.raises(rpc.SerializationError, match="cannot pickle the result.*lock"):
        call(peer(), lambda r: [r, threading.Lock()], (rref,))
    with pytest.raises(rpc.SerializationError, match="cannot unpickle a call.*ZeroDivision"):
        call(peer(), echo, ([Unreadable(), rref],))
    with pytest.raises(rpc.SerializationError, match="cannot unpickle the result.*ZeroDivision"):
        call(peer(), lambda r: [Unreadable(), r], (rref,))
    assert call(peer(), me) == peer()
    del rref
    barrier()
    eventually(lambda: gc.collect() >= 0 and not rpc.stats()["owned_rrefs"])
    barrier()
    assert "failed" not in caplog.text


def test_a_function_that_the_callee_lacks_is_explained(rpc, monkeypatch):
    def only_here():
        pass

    only_here.__qualname__ = f"only_on_{me()}"
    monkeypatch.setitem(globals(), only_here.__qualname__, only_here)
    with pytest.raises(rpc.SerializationError, match="only_on_.*define them on both ranks"):
        rpc.rpc_sync(peer(), only_here)


def test_a_timeout_is_a_timeout_error_and_a_runtime_error(rpc):
    with held_on(peer()) as name:
        for run in (
            lambda: rpc.rpc_sync(peer(), hold, (name,), timeout=0.02),
            lambda: rpc.rpc_async(peer(), hold, (name,), timeout=0.02).wait(),
            lambda: torch.futures.wait_all([rpc.rpc_async(peer(), hold, (name,), timeout=0.02)]),
            lambda: rpc.remote(peer(), hold, (name,)).to_here(timeout=0.02),
            lambda: rpc.remote(peer(), hold, (name,)).rpc_sync(timeout=0.02).anything(),
        ):
            with pytest.raises(TimeoutError, match=f"0.02 s.*worker{peer()}") as caught:
                run()
            assert isinstance(caught.value, RuntimeError)
        assert rpc.rpc_sync(peer(), echo, (1,)) == 1


@pytest.mark.rpc_options(rpc_timeout=0.05)
def test_the_default_timeout_is_the_options_and_zero_is_none(rpc):
    name = token()
    patient = rpc.rpc_async(peer(), hold, (name, 1), timeout=0)
    with pytest.raises(TimeoutError, match="0.05 s"):
        rpc.rpc_sync(peer(), hold, (name,))
    rpc.rpc_sync(peer(), signal, (name,), timeout=float("inf"))
    assert patient.wait() == 1


def late_rref(name, sent):
    hold(name)
    value = torch.ones(1)
    weakref.finalize(value, signal, sent)
    return mpirpc.RRef(value), torch.ones(100_000)


def test_a_late_reply_is_dropped_and_its_rrefs_are_released(rpc):
    freed = [token(), token()]
    with held_on(peer()) as name:
        future = rpc.rpc_async(peer(), late_rref, (name, freed[0]), timeout=0.02)
        with pytest.raises(TimeoutError):
            rpc.rpc_sync(peer(), late_rref, (name, freed[1]), timeout=0.02)
        eventually(future.done)
    for each in freed:
        rpc.rpc_sync(peer(), hold, (each,))
    with pytest.raises(TimeoutError):
        future.wait()


def test_a_remote_that_timed_out_says_so_and_is_freed(rpc):
    with held_on(peer()) as name:
        rref = rpc.remote(peer(), hold, (name,), timeout=0.02)
        eventually(lambda: not rpc.stats()["pending_calls"])
        assert not rref.confirmed_by_owner()
        with pytest.raises(TimeoutError, match="RRef creation failed"):
            rref.to_here()
        del rref
        gc.collect()
    eventually(lambda: stat(peer(), "owned_rrefs") == 0)


def test_a_failed_future_does_not_keep_its_waiters_variables(rpc):
    def wait():
        variable = torch.ones(1)
        future = rpc.rpc_async(peer(), throw, ("picky",))
        for _ in range(2):
            try:
                future.wait()
            except Picky:
                pass
        return weakref.ref(variable)

    variable = wait()
    eventually(lambda: gc.collect() >= 0 and variable() is None)


def test_an_error_that_nothing_waited_for_is_logged(rpc, caplog):
    rpc.rpc_async(peer(), throw, ("picky",))
    rpc.remote(peer(), throw, ("record",))
    eventually(lambda: "rpc_async() of throw failed, and nothing waited" in caplog.text)
    eventually(lambda: "remote() of throw failed, and nothing waited" in caplog.text)


def test_a_failing_callback_fails_only_its_own_future(rpc):
    future = rpc.rpc_async(peer(), echo, (1,))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        future.then(lambda _: 1 / 0).wait()
    assert future.wait() == 1
