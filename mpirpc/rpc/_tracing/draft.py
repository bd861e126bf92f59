"""Keeps the trace's file up to date during the run, since a job that fails cannot gather it.

A thread on each rank sends its new spans to the first rank, which adds them to the file.
"""

from __future__ import annotations

import json
import os
import threading
from pathlib import Path

from mpirpc._mpi.mailbox import RankMailbox
from mpirpc._mpi.teams.team import Team
from mpirpc._text import log
from mpirpc.rpc._tracing.events import Rows, title
from mpirpc.rpc._tracing.spans import Tracer

_TICK = 0.1  # an abort leaves half a second
_SPANS_AT_ONCE = 500  # encoding them holds the GIL
_END = b"]}"


class Draft:
    def __init__(self, path: Path, team: Team, tracer: Tracer, origin: float) -> None:
        self._team, self._spans, self._path = team, tracer.spans, path
        self._mailbox, self._rows = RankMailbox(team.comm), Rows(team.rank, origin)
        self._sent = self._written = 0
        self._file: int | None = None
        if team.rank == 0:
            self._file = os.open(path, os.O_WRONLY | os.O_TRUNC)
            self._write(f'{{"traceEvents": [{json.dumps(title(0, "rank 0"))}'.encode())
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mpirpc-trace", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Every rank calls this. It leaves no message under way."""
        self._stopping.set()
        self._thread.join()
        team, mailbox = self._team, self._mailbox

        def drain() -> bool:
            mailbox.receive()
            return not (mailbox.behind() or mailbox.is_receiving())

        team.wait_for(drain, "--trace", peers=[0])
        team.enter("--trace")
        all_are_drained = team.comm.Ibarrier()
        team.wait_for(lambda: drain() and all_are_drained.Test(), "--trace")
        team.close()
        self._close()

    def _run(self) -> None:
        while not self._stopping.wait(_TICK):
            end = len(self._spans)
            while self._sent < end:
                spans = self._spans[self._sent : self._sent + _SPANS_AT_ONCE]
                self._sent += len(spans)
                events = [it for s in spans for it in self._rows.events(s, str(s.call))]
                text = f",{json.dumps(events)[1:-1]}".encode()
                if self._team.rank == 0:
                    self._write(text)
                else:
                    self._mailbox.send(0, text)
            for _, text in self._mailbox.receive():
                self._write(text)

    def _write(self, text: bytes) -> None:
        """Over the file's end, and with a new one."""
        if self._file is None:
            return
        try:
            data, at = memoryview(text + _END), self._written
            while data:
                count = os.pwrite(self._file, data, at)
                data, at = data[count:], at + count
            self._written += len(text)
        except OSError as error:
            log.warning("mpirpc: cannot add to the trace %s: %s", self._path, error.strerror)
            self._close()

    def _close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
