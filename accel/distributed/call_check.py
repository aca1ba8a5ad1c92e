"""Turning hangs into errors. With ACCEL_CHECK_COLLECTIVES, ranks check in through the store before a collective."""

import collections
import contextlib
import hashlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from accel.distributed.store import Exchange
from accel.errors import ArgumentError, DistributedError
from accel_hooks.flags import read_flag

# For each default process group, how many calls each set of ranks has checked.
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
    """How long to wait for the other ranks, or None if the check is off."""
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
    counts = _calls_made.setdefault(dist.group.WORLD, collections.Counter())
    name = f"call-check/{hashlib.sha256(repr(members).encode()).hexdigest()[:12]}"
    number = counts[name]
    mine = f"accel.{call}({signature})"
    try:
        calls = Exchange(f"{name}/{number}", members).gather(mine, timeout)
        if number:  # Everyone has read the previous round by now.
            Exchange(f"{name}/{number - 1}", members).withdraw()
    except (TimeoutError, RuntimeError) as error:
        cause = error if isinstance(error, TimeoutError) else "the rank that hosts the job's store, usually 0, exited"
        raise DistributedError(
            f"Rank {dist.get_rank()} called {mine}, but {cause}. "
            "Every rank must call it: take it out of `if rank == 0` and similar branches."
        ) from None
    counts[name] += 1
    for member, theirs in zip(members, calls, strict=True):
        if theirs != mine:
            raise DistributedError(
                f"Rank {dist.get_rank()} called {mine} while rank {member} called {theirs}. "
                "Every rank must call the same things, in the same order."
            )
