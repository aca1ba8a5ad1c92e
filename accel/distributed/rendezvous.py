"""Meeting the other ranks at the job's store, before there is a process group.

One rank leads: it reads every rank's message and writes each an answer, so traffic is linear in the ranks.

A store can hold the keys of earlier meetings, since torchrun's outlives both its workers and their groups. So the
leader opens a numbered round for each meeting. No process counts rounds itself: after a restart they would disagree.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from accel.distributed.address import Address, StoreLocation
from accel.errors import DistributedError

_PAUSE_SECONDS = 0.2
_PROBE_SECONDS = 5


class Exchange(NamedTuple):
    rank: int
    size: int
    message: Any  # Travels as JSON, as the answers do.
    answer_all: Callable[[list[Any]], list[Any]]  # Runs on the leader. Both lists are in rank order.


def meet(location: StoreLocation, run: str | None, exchange: Exchange, timeout: timedelta) -> tuple[dist.Store, Any]:
    """Return a store of the ranks' own, and this rank's answer. Sets MASTER_ADDR and MASTER_PORT.

    Ranks with different ``run`` names never mix, even if they reach the same store.
    """
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        try:
            store = dist.PrefixStore(run or "", _connect(location, exchange.size, deadline))
            own_store, answer = _lead(store, exchange) if location.is_host else _follow(store, exchange)
        except (RuntimeError, TimeoutError) as error:
            if location.is_host or time.monotonic() + _PAUSE_SECONDS >= deadline:
                raise DistributedError(
                    f"Rank {exchange.rank} of {exchange.size} could not meet the others at "
                    f"{' or '.join(map(str, location.candidates))}: {error}\n"
                    "Check that every process started and calls init_distributed(), and that MASTER_PORT is free."
                ) from error
            # This rank reached the previous group's store, which closed when its host destroyed that group.
            time.sleep(_PAUSE_SECONDS)
        else:
            store.set_timeout(timeout)
            return own_store, answer


def meet_on_store(store: dist.Store, exchange: Exchange) -> tuple[dist.Store, Any]:
    """The same, where the ranks already share a store."""
    try:
        return _lead(store, exchange) if exchange.rank == 0 else _follow(store, exchange)
    except RuntimeError as error:
        raise DistributedError(
            f"Rank {exchange.rank} did not hear from all {exchange.size} ranks ({error}). "
            "Every rank must call init_distributed()."
        ) from error


def _connect(location: StoreLocation, size: int, deadline: float) -> dist.Store:
    candidates = location.candidates
    address = candidates[0] if len(candidates) == 1 else _first_listening(candidates, deadline)
    os.environ.update(MASTER_ADDR=address.host, MASTER_PORT=str(address.port))
    remaining = timedelta(seconds=max(deadline - time.monotonic(), _PAUSE_SECONDS))
    # torch uses this rank only to decide who hosts the store.
    store, _, _ = next(dist.rendezvous("env://", 0 if location.is_host else 1, size, timeout=remaining))
    return store


def _first_listening(candidates: list[Address], deadline: float) -> Address:
    while time.monotonic() < deadline:
        for address in candidates:
            with contextlib.suppress(OSError), socket.create_connection(address, _PROBE_SECONDS):
                return address
        time.sleep(_PAUSE_SECONDS)
    raise TimeoutError("nothing listened there in time")


def _round(store: dist.Store, number: int) -> dist.Store:
    return dist.PrefixStore(f"accel/round-{number}", store)


def _lead(store: dist.Store, exchange: Exchange) -> tuple[dist.Store, Any]:
    number = store.add("accel/rounds", 1)
    _round(store, number - 1).compare_set("outcome", "", "abandoned")  # Its leader may have died half-way.
    current = _round(store, number)
    current.set("open", "")
    current.set(f"message/{exchange.rank}", json.dumps(exchange.message))
    messages = current.multi_get([f"message/{rank}" for rank in range(exchange.size)])
    answers = exchange.answer_all([json.loads(message) for message in messages])
    for rank, theirs in enumerate(answers):
        current.set(f"answer/{rank}", json.dumps(theirs))
    current.set("outcome", "answered")
    answer = _read_answer(current, exchange)
    current.wait(["all read"])  # The store may close if this rank raises and exits.
    return current, answer


def _follow(store: dist.Store, exchange: Exchange) -> tuple[dist.Store, Any]:
    for number in itertools.count(max(store.add("accel/rounds", 0), 1)):
        current = _round(store, number)
        if current.check(["outcome"]):  # It ended without this rank, so it is an earlier meeting.
            continue
        current.wait(["open"])
        current.set(f"message/{exchange.rank}", json.dumps(exchange.message))
        if current.get("outcome") == b"answered":
            break
    return current, _read_answer(current, exchange)


def _read_answer(current: dist.Store, exchange: Exchange) -> Any:
    answer = json.loads(current.get(f"answer/{exchange.rank}"))
    if current.add("readers", 1) == exchange.size:
        current.set("all read", "")
    return answer
