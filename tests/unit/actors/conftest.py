import threading

import pytest

from mpirpc.rpc import _slots
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._threads import scheduler


@pytest.fixture(autouse=True)
def one_owner(monkeypatch):
    """Here all ranks share a process. A handler is to see its own rank's agent, not rank 0's."""
    own = threading.local()
    handle, agent = scheduler.Scheduler._run_task, Agent.current
    start, run = _slots._Slot.start, _slots._Slot._run

    def run_task(self, me):
        own.agent = self._work
        return handle(self, me)

    def start_slot(self):
        self.agent = own.agent
        start(self)

    def run_slot(self):
        own.agent = self.agent
        run(self)

    def current_agent():
        return getattr(own, "agent", None) or agent()

    monkeypatch.setattr(scheduler.Scheduler, "_run_task", run_task)
    monkeypatch.setattr(_slots._Slot, "start", start_slot)
    monkeypatch.setattr(_slots._Slot, "_run", run_slot)
    monkeypatch.setattr(Agent, "current", staticmethod(current_agent))
    monkeypatch.setattr("mpirpc.rpc._handles.rref.current_host", lambda: current_agent().caller)
