"""Turning hangs into errors. With ACCEL_CHECK_COLLECTIVES, ranks sign in through the store before a collective."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from accel.errors import ArgumentError, DistributedError
from accel_hooks.flags import read_flag

_calls_made: weakref.WeakKeyDictionary[Any, collections.Counter[str]] = weakref.WeakKeyDictionary()
_going_first = False


@contextlib.contextmanager
def going_first() -> Iterator[None]:
    """Refuse collective calls for a block, since the other ranks are waiting for its end."""
    global _going_first
    _going_first = True
    try:
        yield
    finally:
        _going_first = False


def _timeout_seconds() -> float | None:
    if not read_flag("ACCEL_CHECK_COLLECTIVES", ArgumentError):
        return None
    seconds = os.environ.get("ACCEL_CHECK_COLLECTIVES_TIMEOUT") or "60"
    if not seconds.replace(".", "", 1).isdigit():
        raise ArgumentError(f"ACCEL_CHECK_COLLECTIVES_TIMEOUT={seconds!r} must be a number of seconds.")
    return float(seconds)


def check_collective_call(call: str, members: list[int], signature: str = "") -> None:
    """Raise unless every member makes the same call, with the same ``signature``, in time."""
    if _going_first and len(members) > 1:
        raise DistributedError(
            f"accel.{call}() needs all its ranks at once, but inside accel.rank_0_first() they take turns. "
            "Move the call out of that block."
        )
    if len(members) == 1 or (timeout := _timeout_seconds()) is None:
        return
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    counts, comm = _calls_made.setdefault(dist.group.WORLD, collections.Counter()), _digest(members)

    def key(member: int, number: int = counts[comm]) -> str:
        return f"accel/roll-call/{comm}/{number}/{member}"

    mine, missing = f"accel.{call}({signature})", members
    deadline, pause = time.monotonic() + timeout, 1e-4
    try:
        store.set(key(rank), mine)
        while missing := [member for member in missing if not store.check([key(member)])]:
            if time.monotonic() > deadline:
                store.delete_key(key(rank))
                raise TimeoutError(f"within {timeout:g} s")
            time.sleep(pause := min(2 * pause, 0.05))
        calls = [text.decode() for text in store.multi_get([key(member) for member in members])]
        if counts[comm]:  # Everyone has read the previous round by now.
            store.delete_key(key(rank, counts[comm] - 1))
    except (TimeoutError, RuntimeError) as error:
        when = error if isinstance(error, TimeoutError) else "before the job's store closed"
        raise DistributedError(
            f"Rank {rank} called {mine}, but ranks {[member for member in missing if member != rank]} did not {when}. "
            "Every rank must call it: take it out of `if rank == 0` and similar branches."
        ) from None
    counts[comm] += 1
    for member, theirs in zip(members, calls, strict=True):
        if theirs != mine:
            raise DistributedError(
                f"Rank {rank} called {mine} while rank {member} called {theirs}. "
                "Every rank must call the same things, in the same order."
            )


def _digest(members: list[int]) -> str:
    return hashlib.sha256(repr(members).encode()).hexdigest()[:12]
