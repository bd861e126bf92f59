"""What the current thread is in the middle of."""

from __future__ import annotations

import threading
from typing import Any


class _Local(threading.local):
    handler: Any = None  # the request that it runs
    depth = 0  # the nesting depth of calls made here; 0 outside handlers and callbacks
    context: Any = None  # its autograd context
    backward_pass: Any = None  # set by mpirpc.autograd
    encoder: Any = None  # what pickles a message here
    attachments: Any = None  # the tensors and RRefs of the message that is being unpickled


local = _Local()
