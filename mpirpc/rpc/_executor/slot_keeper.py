"""An executor's slots as their submitter sees them. `rpc/_slots.py` is the worker's side.

                 a task is queued                   the initializer returns
    unstarted --------------------> starting -------------------------------> free <--+
      ^   ^                                                                     |     |
      |   |                       the child has died                            v     | answer
      |   +------------------------------------------------------------------- busy --+
      |                                                                         |     |
      |     the child is killed, or               timeout, or an isolated       |     | the task
      |     the thread is given up                task is cancelled             |     | has ended
      +------------------------------ stopping <--------------------------------+     |
                                          +-------------------------------------------+

A slot with no initializer and no child needs no start. A task's timeout begins when it goes to a
free slot, so the time to start one never counts. A worker that does not answer STOP_TASK is
*silent*: it is frozen, or its task holds the GIL.

`lock` is the dispatcher's too. All methods but `pickle` and `wait_until_closed` are called with it
held, from a critical section or a receive callback.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from mpirpc._protocol import wire
from mpirpc._protocol.pacing import SECONDS_TO_STOP
from mpirpc._protocol.tasks import Slot, TaskQueue
from mpirpc._protocol.wire import Message
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._executor.task import Outcome, PickledTask
from mpirpc.rpc._handles.future import Args, Call, Kwargs

_SECONDS_TO_ANSWER = 5.0  # a worker is silent after this long, or after the timeout if that is more
_SECONDS_TO_CLOSE = 30.0  # the longest that `shutdown` waits for a child to exit


class SlotKeeper:
    on_change: Callable[[], object]  # a slot is free or unstarted, or a worker is silent
    on_failed_start: Callable[[int, Outcome], object]  # is given the worker, and the failure

    def __init__(
        self, agent: Agent, slots: Sequence[Slot], is_isolated: bool, timeout: float
    ) -> None:
        self.queue: TaskQueue[Any] = TaskQueue(slot.worker for slot in slots)
        self.lock = threading.RLock()
        self.is_isolated, self.timeout = is_isolated, timeout
        self._all, self.unstarted = slots, [*slots]
        self.initializer: PickledTask | None = None
        self._endpoint, self._caller, self._pending = agent.endpoint, agent.caller, agent.pending
        self._used: set[Slot] = set()  # those that may exist on their workers
        self._closings: list[Call] = []
        # A task is pickled once for each distinct device map. These are one worker for each map,
        # and the position of each worker's map among them.
        maps = {worker: self._caller.device_map(worker) for worker in self.queue.alive}
        examples = {device_map: worker for worker, device_map in maps.items()}
        self._examples = [*examples.values()]
        self._positions = {worker: [*examples].index(it) for worker, it in maps.items()}

    def pickle(self, name: str, function: object, args: Args, kwargs: Kwargs) -> PickledTask:
        encodings = []
        for worker in self._examples:
            call = self._caller.new_call(worker, function, timeout=0)
            encodings.append(self._caller.encode(call, args, kwargs, copy=True, shared=None))
        return name, call.flags, call.depth, call.size, (*encodings,)

    def count_on(self, worker: int) -> int:
        return sum(slot.worker == worker for slot in self._all)

    def start_all(self) -> None:
        slots, self.unstarted = self.unstarted, []
        for slot in slots:
            if self.initializer is None:
                self.queue.free(slot)
            elif slot.worker in self.queue.alive:
                on_settled = functools.partial(self._on_started, slot)
                self.send(slot, self.initializer, on_settled, is_initializer=True)

    def _on_started(self, slot: Slot, call: Call) -> None:
        outcome: Any = call.outcome
        if type(outcome) is Message and outcome.kind == wire.RESULT:
            self._on_answer(slot, outcome)
        else:
            self.on_failed_start(slot.worker, outcome)

    def send(
        self,
        slot: Slot,
        pickled: PickledTask,
        on_settled: Callable[[Call], object],
        is_initializer: bool = False,
    ) -> int:
        """Send a task to a slot, or its initializer. Return the id of the call."""
        (name, flags, depth, size, encodings), (worker, number) = pickled, slot
        call = self._caller.new_call(worker, name, 0 if is_initializer else self.timeout)
        call.flags, call.depth, call.size = flags, depth, size
        call.label = number, is_initializer, name if self.is_isolated else None
        call.on_settled = on_settled
        if not is_initializer:
            self._pending.listeners[call.id] = functools.partial(self._on_answer, slot)
        self._used.add(slot)
        self._caller.send_now(call, encodings[self._positions[worker]])
        return call.id

    def _on_answer(self, slot: Slot, message: Message) -> None:
        """The receive callback for an answer with which a slot has nothing more to do."""
        with self.lock:
            self.queue.silent.discard(slot.worker)
            if message.flags & wire.SLOT_GONE:
                self.unstarted.append(slot)
            else:
                self.queue.free(slot)
            self.on_change()

    def tell(self, slot: Slot, call_id: int) -> None:
        """Tell a running task that it is cancelled."""
        self._endpoint.post(slot.worker, wire.TELL_TASK, call_id)

    def stop(self, slot: Slot, call_id: int) -> bool:
        """Take a slot back from its task. Return False if the task has just answered."""
        if self._pending.listeners.pop(call_id, None) is None:
            return False
        if slot.worker not in self._pending.lost:
            seconds = SECONDS_TO_STOP + max(self.timeout, _SECONDS_TO_ANSWER)
            call = self._caller.new_call(slot.worker, "the end of a task", seconds)
            call.kind, call.label = wire.STOP_TASK, (slot.number, call_id)
            call.on_settled = self._on_stop_settled
            self._pending.listeners[call.id] = functools.partial(self._on_answer, slot)
            self._caller.send_now(call, (b"", None))
        return True

    def _on_stop_settled(self, call: Call) -> None:
        with self.lock:
            if call.id in self._pending.listeners and call.to not in self._pending.lost:
                self.queue.silent.add(call.to)
                self.on_change()

    def close(self) -> None:
        """End the slots on their workers, once no task is left."""
        used, self._used, self.initializer = self._used, set(), None
        for worker, number in used:
            if worker in self._pending.lost or self._endpoint.lifetime.is_over:
                continue
            if self.is_isolated and worker not in self.queue.silent:
                call = self._caller.new_call(worker, "the end of a child", _SECONDS_TO_CLOSE)
                call.kind, call.label, call.on_settled = wire.CLOSE_SLOT, number, lambda _: None
                self._closings.append(call)
                self._caller.send_now(call, (b"", None))
            else:
                self._endpoint.send(worker, wire.CLOSE_SLOT, 0, b"", None, label=number)

    def wait_until_closed(self) -> None:
        """Wait for the children to exit, so that what they have written is complete."""
        for call in self._closings:
            self._endpoint.scheduler.wait(call, None)
