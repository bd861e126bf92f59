"""Stops an action at every point of mpirpc's source that it passes, one point in each run.

    def scenario(run):
        ...                      # set up
        outcome = run(action)    # on the main thread
        ...                      # check, and clean up

    injection.everywhere(scenario, injection.SIGNAL)

The points are each function's entry, each line, and the moment after each call, before its result
is stored. Left out are those that only a tracer can reach, where the compiler has left a gap in a
`with` or a `try`: the start of the call to `__exit__`, and the line of `try:` itself.
"""

import dis
import functools
import gc
import inspect
import itertools
import os
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import mpirpc
from mpirpc._process import interrupts

SIGNAL, BARE = MODES = ("signal", "bare")  # a handler raises, or the point itself does
SOURCE = os.path.dirname(mpirpc.__file__) + os.sep

_CALLS = {"CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"}
_SHUFFLES = {"SWAP", "ROT_TWO", "POP_BLOCK", "PUSH_EXC_INFO", "NOP"}
_TRY = {"NOP", "SETUP_FINALLY"}  # the second in Python 3.10
_EXITS = (["WITH_EXCEPT_START"], [None, None, None], [None, "DUP_TOP", "DUP_TOP"])


class Injected(KeyboardInterrupt):
    pass


class Hang(BaseException):
    pass


class Place(NamedTuple):
    code: object
    offset: int
    event: str
    line: int
    caller: object  # its code, since one wrapper or lock may serve many

    def __str__(self):
        when = {"call": "on entry to", "line": "at", "opcode": "after a call at"}[self.event]
        where = f"{self.code.co_filename}:{self.line} ({self.code.co_name}, offset {self.offset})"
        return f"{when} {where}, called by {self.caller.co_name}"


@dataclass
class Outcome:
    place: Place | None = None  # None if this run was not stopped
    injected: BaseException | None = None  # what was raised there, or by the handler later
    error: BaseException | None = None  # what the action raised
    result: object = None


def everywhere(
    scenario, mode, *, error=Injected, visits=2, source=SOURCE, done=None, seconds=20.0
) -> int:
    """Run `scenario` once to find the points, and then for the first `visits` of each.

    `source` is the start of a path, or a tuple of those. Points in the set `done` are passed over,
    and the others are added to it. A run that takes `seconds` is a hang. Returns the number of runs
    that were stopped.
    """
    interrupts.install()
    found, done, stopped = Counter(), set() if done is None else done, 0
    _try(scenario, _Run(source, mode, error, found), seconds)
    for place, count in found.items():
        for visit in range(1, min(count, visits) + 1):
            if (place, visit) not in done:
                run = _Run(source, mode, error, Counter(), place, visit)
                _try(scenario, run, seconds)
                if run.outcome.place is not None:  # how often a loop turns may vary
                    done.add((place, visit))
                    stopped += 1
    return stopped


def _try(scenario, run, seconds):
    def hang(*_):
        raise Hang(f"no end after {seconds:g} s")

    previous = interrupts._set_handler(signal.SIGALRM, hang)  # so that it is never held
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        scenario(run)
    except BaseException as failure:
        if type(failure) is KeyboardInterrupt or run.target is None:
            raise
        raise AssertionError(
            f"{failure!r}, with a {run.mode} exception {run.target}, visit {run.visit}: "
            f"{run.outcome.error!r}"
        ) from failure
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        interrupts._set_handler(signal.SIGALRM, previous)


class _Run:
    def __init__(self, source, mode, error, seen, target=None, visit=0):
        self.mode, self.target, self.visit, self.outcome = mode, target, visit, Outcome()
        self._source, self._error, self._seen = source, error, seen

    def __call__(self, action):
        previous, tracer = signal.signal(signal.SIGUSR2, self._raise), sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # or Python 3.12 sends no such events at all
        was_collecting = gc.isenabled()
        gc.disable()  # Python drops an exception that comes inside a collection's callbacks
        sys.settrace(self._on_call)
        try:
            self.outcome.result = action()
        except Hang:
            raise
        except BaseException as error:
            self.outcome.error = error
        finally:
            sys.settrace(tracer)
            if was_collecting:
                gc.enable()
            signal.signal(signal.SIGUSR2, previous)
        assert interrupts.held.pop(signal.SIGUSR2, None) is None, "the signal is still held"
        return self.outcome

    def _raise(self, *_):
        self.outcome.injected = self._error("injected")
        raise self.outcome.injected

    def _on_call(self, frame, event, _):
        code, target = frame.f_code, self.target
        if target is None:
            if not code.co_filename.startswith(self._source):
                return None
        elif code is not target.code or frame.f_back.f_code is not target.caller:
            return None
        frame.f_trace = self._on_event
        frame.f_trace_opcodes = target is None or target.event == "opcode"
        if not code.co_flags & inspect.CO_GENERATOR:  # for which this event also means "closed"
            self._reach(frame, event)
        return self._on_event

    def _on_event(self, frame, event, _):
        if frame.f_lasti in _offsets(frame.f_code).get(event, ()):
            self._reach(frame, event)
        return self._on_event

    def _reach(self, frame, event):
        place = Place(frame.f_code, frame.f_lasti, event, frame.f_lineno, frame.f_back.f_code)
        self._seen[place] += 1
        if place == self.target and self._seen[place] == self.visit:
            self.outcome.place = place
            if self.mode == BARE:
                self._raise()
            signal.raise_signal(signal.SIGUSR2)


@functools.cache
def _offsets(code):
    """For each kind of event, the instructions at which it is a point."""
    bytecode = dis.Bytecode(code)
    instructions, ranges = list(bytecode), getattr(bytecode, "exception_entries", ())

    def handler(instruction):
        return next(
            (each.target for each in ranges if each.start <= instruction.offset < each.end), None
        )

    def starts_exit(at):
        names = [
            None
            if instruction.opname == "LOAD_CONST" and instruction.argval is None
            else instruction.opname
            for instruction in instructions[at : at + 8]
            if instruction.opname not in _SHUFFLES
        ]
        return any(names[: len(each)] == each for each in _EXITS)

    lines = {
        s.offset
        for at, s in enumerate(instructions)
        if s.opname not in _TRY and not starts_exit(at)
    }
    after_calls = {
        instruction.offset
        for call, instruction in itertools.pairwise(instructions)
        if call.opname in _CALLS
        and handler(call) == handler(instruction)
        and instruction.offset in lines
    }
    return {"line": lines, "opcode": after_calls}
