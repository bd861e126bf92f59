"""Brings one rank's batches, from the publishers or from its like in an earlier replica.

A rank keeps what it last received, and hands it on as it comes. Its reader has a pin of its own on
that version, so all that a relay got before then is sound. A relay that is slow, lost or busy with
another version is given up, and the publishers are asked instead.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import mpirpc
from mpirpc._protocol.versions import Reader
from mpirpc.errors import DeadlineError, WorkerLostError
from mpirpc.rpc.internal import Future, Latch, error_of, wait
from mpirpc.weights import _shelf
from mpirpc.weights._shelf import Edition
from mpirpc.weights._source import PieceBatch

_IN_FLIGHT = 4
_PATIENCE_SECONDS = 2.0  # with a relay, for each batch


class Relay(NamedTuple):
    reader: Reader
    worker: int


class Received:
    """The batches of one version."""

    def __init__(self, offer: Edition, count: int) -> None:
        self.of = (offer.token, offer.version)
        self.pieces: list[Sequence[torch.Tensor] | None] = [None] * count
        self.arrivals = [Latch() for _ in range(count)]


kept: weakref.WeakValueDictionary[Reader, Received] = weakref.WeakValueDictionary()


def hand_on(reader: Reader, of: tuple[str, int], number: int) -> Sequence[torch.Tensor] | None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # Its rank may learn of the route a little after the one that asks.
    while (received := kept.get(reader)) is None or received.of != of:
        if received is not None and received.of[0] == of[0] and received.of[1] > of[1]:
            return None
        wait(Latch(), time.monotonic() + 0.002)  # a sleep that holds no handler's slot
        if time.monotonic() > deadline:
            return None
    wait(received.arrivals[number], deadline)
    return received.pieces[number]


def receive(
    received: Received,
    name: str,
    slot: int,
    batches: Sequence[PieceBatch],
    relay: Relay | None,
    deadline: float,
) -> None:
    asked: deque[tuple[int, bool, Future[Any]]] = deque()
    waiting = deque(range(len(batches)))
    try:
        while waiting or asked:
            while waiting and len(asked) < _IN_FLIGHT:
                number, left = waiting.popleft(), deadline - time.monotonic()
                if left <= 0:
                    raise DeadlineError(f"fetching {name!r} took longer than its timeout")
                if relay is None:
                    call = (
                        batches[number].worker,
                        _shelf.read,
                        (name, slot, batches[number].wanted),
                    )
                    future = mpirpc.rpc_async(*call, timeout=min(left, 1e9))
                else:
                    arguments = (relay.reader, received.of, number)
                    seconds = min(left, 2 * _PATIENCE_SECONDS)
                    future = mpirpc.rpc_async(relay.worker, hand_on, arguments, timeout=seconds)
                asked.append((number, relay is not None, future))
            number, is_relayed, future = asked.popleft()
            try:
                received.pieces[number] = future.wait()
            except (DeadlineError, WorkerLostError):
                if not is_relayed:
                    raise
            if received.pieces[number] is None:
                relay = None
                waiting.appendleft(number)
            else:
                received.arrivals[number].set()
    finally:
        for _, _, future in asked:
            future.add_done_callback(error_of)  # or its failure would be logged as unseen
        for arrival in received.arrivals:
            arrival.set()
