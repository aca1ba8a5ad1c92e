"""What a rehearsal finds, and the line of the script that each finding belongs to."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple, NoReturn

from accel_sim.core import hazards

on_refusal: Callable[[str], NoReturn]


class Where(NamedTuple):
    place: str  # The user's innermost line, as "file:line".
    inside: str  # The library module that acted there, if any.


class Finding(NamedTuple):
    id: str
    where: Where
    what: str
    fix: str


def here() -> Where:
    blamed = hazards.blame(even_if_printing=True)
    if blamed is None:
        return Where("", "")
    return Where(str(blamed.shown), "" if blamed.cause == blamed.shown else blamed.cause.module)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def frames() -> Iterator[FrameType]:
    """The stack, innermost first. Unlike ``hazards.callers`` it is lazy, since most questions need a frame or two."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not module_of(frame).startswith(("accel_sim.", "accel.tools.", "torch._dynamo.")):
            yield frame
        frame = frame.f_back


def depth_in_modules() -> int:
    """How many calls of modules are under way."""
    return sum(frame.f_code.co_name == "_call_impl" for frame in frames())


def first_argument(frame: FrameType) -> object:
    """``self``, in a method."""
    code = frame.f_code
    return frame.f_locals.get("self") if code.co_argcount and code.co_varnames[0] == "self" else None


def simulator_hazards() -> list[Finding]:
    """The hazards so far, which are then forgotten."""
    found = []
    for name, place, message in hazards.take():
        what, _, fix = message.removeprefix(f"{place}: {name}").rpartition(" Fix: ")
        found.append(Finding(name, Where(place, ""), what.removeprefix(":").strip(), fix))
    return found


def is_beyond_the_simulator(error: BaseException) -> bool:
    """Whether a card would have carried on. Every message about such a gap says so."""
    is_from_tracing_us = os.path.dirname(__file__) in str(error)  # dynamo quotes the code that it stumbled on.
    return "The gap is the simulator's" in str(error) or is_from_tracing_us
