"""A task that has other tasks' futures among its arguments, while it waits for their results.

The call can be pickled for its worker only once all results have come. By then the program may have
changed its other arguments, or a result that came early. So each of those is kept as a frozen copy:
the arguments from `submit`, and a result from before its future shows it to the program.

The dispatcher's lock guards a `WaitingCall`.
"""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import CancelledError
from typing import Any

import torch

from mpirpc.errors import MpirpcError, SerializationError
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._executor.task import Input, Task
from mpirpc.rpc._serialization.packed import Packed
from mpirpc.rpc._threads.thread_state import local

Place = int | str  # of an argument: its position, or its keyword


def take_futures(args: list[Any], kwargs: dict[str, Any]) -> dict[Place, Task]:
    """Replace each future by its result if it has one, and else by None. Return the latter."""
    futures: dict[Place, Task] = {}
    place: Any
    for place, value in (*enumerate(args), *kwargs.items()):
        if type(value) is Task:
            has_result = value.has_result
            (args if type(place) is int else kwargs)[place] = value.value() if has_result else None
            if not has_result:
                futures[place] = value
    return futures


def refuse_futures_of_calls(name: str, arguments: Iterable[object]) -> None:
    """Explain why a task could not be pickled, if the reason is a torch future.

    Such a future shows its result to the program before it runs any callback. So the result could
    not be frozen in time, and the task might see what the program does to it afterwards.
    """
    if any(isinstance(it, torch.Future) for it in arguments):
        raise SerializationError(
            f"an argument of {name} is the future of a call, and submit waits only for the futures "
            "of tasks. Pass future.wait(). Or make the call with mpirpc.remote, pass its RRef, and "
            "have the task call to_here()."
        ) from None


def input_from(task: Task, endpoint: Endpoint) -> Input:
    """Return what a task that has ended gives to those that depend on it."""
    if task.is_withdrawn:
        return CancelledError(f"the task needs the result of {task.name}, which was cancelled")
    if task._exception is not None:
        return task._exception
    try:
        return endpoint.pack(task.value(), f"the result of {task.name} for a task that needs it")
    except MpirpcError as error:
        return error.with_traceback(None)


class WaitingCall:
    def __init__(self, endpoint: Endpoint, call: tuple[Any, Any, Any], missing: int) -> None:
        self._endpoint, self._call = endpoint, endpoint.pack(call, "the call")
        self._inputs: dict[Place, Packed] = {}
        self._missing = missing
        self.depth, self.has_grad = local.depth, torch.is_grad_enabled()  # as they are in `submit`

    def give(self, place: Place, value: Packed) -> bool:
        """Store one input. Return True if that was the last."""
        self._inputs[place] = value
        return len(self._inputs) == self._missing

    def complete(self) -> tuple[Any, tuple[Any, ...], dict[str, Any] | None]:
        """Return the function and its arguments, with the inputs in their places."""
        function, args, kwargs = self._unpack(self._call)
        args = [*args]
        place: Any
        for place, value in self._inputs.items():
            (args if type(place) is int else kwargs)[place] = self._unpack(value)
        return function, (*args,), kwargs

    def _unpack(self, value: Packed) -> Any:
        return self._endpoint.decode(value.message(self._endpoint.rank), "a task's argument")
