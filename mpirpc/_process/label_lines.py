"""A separate program, which starts each line of a rank's output with a label.

    label_lines.py LABEL OUT ERROR

OUT and ERROR are the descriptors of two pipes, which it copies to its own standard output and error
until both have closed. `output.py` starts it. It imports nothing of mpirpc.
"""

from __future__ import annotations

import os
import selectors
import signal
import sys
import time

_PATIENCE = 0.5  # seconds to wait for the rest of a line, before its start is shown


class _LabelledOutput:
    """One of the two outputs. It holds back an unfinished line until the time `due`."""

    def __init__(self, label: bytes, target: int) -> None:
        self._label, self._target = label, target
        self._rest, self._is_mid_line = b"", False
        self.due = float("inf")

    def add(self, data: bytes) -> None:
        data = self._rest + data
        # Progress bars end a line with a carriage return. One at the very end of the data does not
        # count yet, since a line feed may follow it.
        whole = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        for line in data[:whole].splitlines(keepends=True):
            self._write(line)
        self._rest = data[whole:]
        if whole or self.due == float("inf"):
            self.due = time.monotonic() + _PATIENCE if self._rest else float("inf")

    def flush(self, end: bytes = b"") -> None:
        """Write the unfinished line, followed by `end`."""
        if self._rest or (end and self._is_mid_line):
            self._write(self._rest + end)
        self._rest, self.due = b"", float("inf")

    def _write(self, text: bytes) -> None:
        data = text if self._is_mid_line else self._label + text
        self._is_mid_line = not text.endswith((b"\n", b"\r"))
        while data:
            data = data[os.write(self._target, data) :]


def _copy(label: str, out: str, error: str) -> None:
    with selectors.PollSelector() as pipes:
        for target, source in enumerate((out, error), 1):
            pipes.register(
                int(source), selectors.EVENT_READ, _LabelledOutput(os.fsencode(label), target)
            )
        while streams := [key.data for key in pipes.get_map().values()]:
            wait = min(stream.due for stream in streams) - time.monotonic()
            for key, _ in pipes.select(min(wait, 3600)):
                if data := os.read(key.fd, 1 << 16):
                    key.data.add(data)
                else:
                    key.data.flush(b"\n")
                    pipes.unregister(key.fd)
            for stream in streams:
                if stream.due <= time.monotonic():
                    stream.flush()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if not os.fork():  # so that the rank has no child to wait for
        _copy(*sys.argv[1:])
