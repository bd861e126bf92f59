"""A separate program, which tells the launcher's terminal that a rank with a log file has crashed.

    crash_notice.py RANK LOG START

With `--log-dir`, the report of a crash goes to the rank's log, where nobody is looking. So
`output.py` starts this beside the rank. Its input is a pipe that closes when the rank ends. It then
searches the log, from byte START on, for what `faulthandler` writes on a crash, and if that is
there, says so on its own standard error. It imports nothing of mpirpc.
"""

from __future__ import annotations

import os
import signal
import sys

_TAIL = 1 << 20  # bytes searched; `faulthandler` cuts each stack, and shows at most 100 threads
_CRASH = b"Fatal Python error: "


def _watch(rank: str, log: str, start: str) -> None:
    with open(log, "rb") as file:
        os.read(0, 1)  # returns when the rank has ended
        file.seek(max(int(start), file.seek(0, os.SEEK_END) - _TAIL))
        _, found, rest = file.read().rpartition(_CRASH)
    if found:
        cause = os.fsdecode(rest.partition(b"\n")[0])
        os.write(2, os.fsencode(f"mpirpc: rank {rank} crashed: {cause}. Its output is in {log}\n"))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if not os.fork():  # so that the rank has no child to wait for
        _watch(*sys.argv[1:])
