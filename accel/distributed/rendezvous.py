"""Meeting the other ranks at the job's store, before there is a process group.

One rank leads: it reads every rank's message and writes each an answer, so traffic is linear in the ranks.

A store can hold the keys of earlier meetings, since torchrun's outlives both its workers and their groups. So the
leader opens a numbered round for each meeting. No process counts rounds itself: after a restart they would disagree.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from accel.distributed.address import Address, StoreLocation
from accel.distributed.store import Exchange
from accel.errors import DistributedError

_PAUSE_SECONDS = 0.2
_PROBE_SECONDS = 5


class Meeting(NamedTuple):
    """What one rank brings to the meeting."""

    rank: int
    size: int
    message: Any  # Travels as JSON, as the answers do.
    answer_all: Callable[[list[Any]], list[Any]]  # Runs on the leader. Both lists are in rank order.

    def exchange(self, store: dist.Store | None, name: str) -> Exchange:
        return Exchange(name, range(self.size), store, self.rank)


def meet(location: StoreLocation, run: str | None, meeting: Meeting, timeout: timedelta) -> tuple[dist.Store, Any]:
    """Return a store of the ranks' own, and this rank's answer. Sets MASTER_ADDR and MASTER_PORT.

    Ranks with different ``run`` names never mix, even if they reach the same store.
    """
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        try:
            store = dist.PrefixStore(run or "", _connect(location, meeting.size, deadline))
            own_store, answer = _lead(store, meeting) if location.is_host else _follow(store, meeting)
        except (RuntimeError, TimeoutError) as error:
            if location.is_host or time.monotonic() + _PAUSE_SECONDS >= deadline:
                raise DistributedError(
                    f"Rank {meeting.rank} of {meeting.size} could not meet the others at "
                    f"{' or '.join(map(str, location.candidates))}: {error}\n"
                    "Check that every process started and calls init_distributed(), and that MASTER_PORT is free."
                ) from error
            # This rank reached the previous group's store, which closed when its host destroyed that group.
            time.sleep(_PAUSE_SECONDS)
        else:
            store.set_timeout(timeout)
            return own_store, answer


def meet_on_store(meeting: Meeting) -> Any:
    """Return this rank's answer, where another library has started the process group."""
    try:
        return (_lead if meeting.rank == 0 else _follow)(None, meeting)[1]
    except (RuntimeError, TimeoutError) as error:
        raise DistributedError(
            f"Rank {meeting.rank} did not hear from all {meeting.size} ranks ({error}). "
            "Every rank must call init_distributed()."
        ) from error


def _connect(location: StoreLocation, size: int, deadline: float) -> dist.Store:
    candidates = location.candidates
    address = candidates[0] if len(candidates) == 1 else _first_listening(candidates, deadline)
    os.environ.update(MASTER_ADDR=address.host, MASTER_PORT=str(address.port))
    remaining = timedelta(seconds=max(deadline - time.monotonic(), _PAUSE_SECONDS))
    # torch uses this rank only to decide who hosts the store:
    # https://github.com/pytorch/pytorch/blob/v2.6.0/torch/distributed/rendezvous.py
    store, _, _ = next(dist.rendezvous("env://", 0 if location.is_host else 1, size, timeout=remaining))
    return store


def _first_listening(candidates: list[Address], deadline: float) -> Address:
    while time.monotonic() < deadline:
        for address in candidates:
            with contextlib.suppress(OSError), socket.create_connection(address, _PROBE_SECONDS):
                return address
        time.sleep(_PAUSE_SECONDS)
    raise TimeoutError("nothing listened there in time")


def _lead(store: dist.Store | None, meeting: Meeting) -> tuple[dist.Store, Any]:
    number = meeting.exchange(store, "rounds").count("opened")
    previous = meeting.exchange(store, f"round-{number - 1}")
    previous.decide("answered", False)  # Its leader may have died half-way, with ranks still waiting there.
    current = meeting.exchange(store, f"round-{number}")
    seconds = current.store.timeout.total_seconds()  # type: ignore[attr-defined]
    current.post("open")
    answers = meeting.answer_all(current.gather(meeting.message, seconds))
    for rank, answer in enumerate(answers):
        current.post(f"answer/{rank}", answer)
    current.post("answered", True)
    current.leave(seconds, host=meeting.rank)  # The answer may make this rank raise and exit.
    return current.store, answers[meeting.rank]


def _follow(store: dist.Store | None, meeting: Meeting) -> tuple[dist.Store, Any]:
    latest = meeting.exchange(store, "rounds").count("opened", 0)
    for number in itertools.count(max(latest, 1)):
        current = meeting.exchange(store, f"round-{number}")
        if current.has("answered"):  # It ended without this rank, so it is an earlier meeting.
            continue
        current.read("open")
        current.offer(meeting.message)
        if current.read("answered"):
            break
    answer = current.read(f"answer/{meeting.rank}")
    current.leave(0)
    return current.store, answer
