"""Keeps the trace's file up to date during the run, since a job that fails cannot gather it.

A thread on each rank sends its new spans to the first rank, which adds them to the file. Handlers
that still run come last in the file, where each addition writes them anew.
"""

from __future__ import annotations

import copy
import json
import os
import threading
import time
from pathlib import Path

from mpirpc._mpi.mailbox import RankMailbox
from mpirpc._mpi.teams.team import Team
from mpirpc._text import log
from mpirpc.rpc._tracing.events import Rows, title
from mpirpc.rpc._tracing.spans import Span, Tracer

_TICK = 0.1  # an abort leaves half a second
_SPANS_AT_ONCE = 500  # encoding them holds the GIL
_END = b"]}"


class Draft:
    def __init__(self, path: Path, team: Team, tracer: Tracer, origin: float) -> None:
        self._team, self._spans, self._path = team, tracer.spans, path
        self._mailbox, self._rows = RankMailbox(team.comm), Rows(team.rank, origin)
        self._running = tracer.running
        self._tails: dict[int, tuple[float, bytes]] = {}  # each rank's latest, with its time
        self._sent = self._written = self._length = 0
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
        had_tail = False
        while not self._stopping.wait(_TICK):
            text, tail = self._news()
            arrived = self._mailbox.receive()
            if text or tail or had_tail:
                news = text, (time.monotonic(), tail)  # a short message can overtake a long one
                if self._team.rank == 0:
                    arrived.append((0, news))
                else:
                    self._mailbox.send(0, news)
            had_tail = bool(tail)
            for rank, (_, dated) in arrived:
                self._tails[rank] = max(dated, self._tails.get(rank, dated))
            if arrived:
                self._write(b"".join(text for _, (text, _) in arrived))

    def _news(self) -> tuple[bytes, bytes]:
        """The spans that have ended since the last time, and the slow handlers that have not."""
        end, now, texts = len(self._spans), time.monotonic(), []
        slow = [
            span._replace(function=f"{span.function} (unfinished)", ended=now)
            for span in self._running.copy().values()
            if now - span.began > _TICK
        ]
        while self._sent < end:
            spans = self._spans[self._sent : min(end, self._sent + _SPANS_AT_ONCE)]
            self._sent += len(spans)
            texts.append(_encode(spans, self._rows))
        tail = _encode(slow[:_SPANS_AT_ONCE], copy.deepcopy(self._rows)) if slow else b""
        return b"".join(texts), tail

    def _write(self, text: bytes) -> None:
        """Over the file's end, and with a new one."""
        if self._file is None:
            return
        try:
            whole = b"".join([text, *(tail for _, tail in self._tails.values()), _END])
            data, at = memoryview(whole.ljust(self._length - self._written)), self._written
            self._length = at + len(data)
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


def _encode(spans: list[Span], rows: Rows) -> bytes:
    events = [event for span in spans for event in rows.events(span, str(span.call))]
    return f",{json.dumps(events)[1:-1]}".encode()
