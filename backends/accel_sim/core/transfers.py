"""Reporting an early read of a non-blocking copy. native/transfers.h catches it."""

from __future__ import annotations

import collections
import faulthandler
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from accel_sim.core import hazards
from accel_sim.core.kinds import Hazard

if TYPE_CHECKING:
    from accel_sim.core.machine import Machine

EARLY_READ = Hazard(
    "early-read",
    "The host used the target of a non_blocking copy that nothing had waited for. A card may not have written it yet.",
    "Drop non_blocking=True, or first call accel.synchronize() or wait for the copy's stream or a later event.",
)
_copiers: collections.deque[tuple[str, hazards.Blame | None]] = collections.deque(maxlen=10_000)


def install(machine: Machine) -> None:
    forget_copies = machine.native.sim_forget_copies
    machine.handlers["copy-started"] = lambda number: _copiers.append((number, hazards.blame()))
    machine.handlers["early-read"] = _report
    hazards.on_new_run.append(forget_copies)
    for name in ("enable", "disable"):  # These replace the handler without which a protected page is a crash.
        setattr(faulthandler, name, _after(forget_copies, getattr(faulthandler, name)))


def _after(first: Callable[[], object], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def both(*arguments: Any, **options: Any) -> Any:
        first()
        return function(*arguments, **options)

    return both


def _report(copy_number: str) -> None:
    reader, copier = hazards.blame(even_if_printing=True), dict(_copiers).get(copy_number)
    if reader is None:
        return
    if copier and copier.is_ours and not reader.is_ours:  # The user handed the target to NumPy, say.
        reader = reader._replace(cause=reader.shown, is_ours=True)
    try:
        hazards.report(EARLY_READ, f"copied at {copier.cause}" if copier else "", reader)
    except RuntimeError as error:
        _raise_in(hazards.callers()[0], str(error))


def _raise_in(reader: FrameType, message: str) -> None:
    """This runs inside a signal handler, in the middle of the read. A tracer can raise as soon as that has ended."""

    def interrupt(*event: object) -> NoReturn:
        # An error kept in this closure would be a reference cycle, and keep the reader's frames and their guards alive.
        raise RuntimeError(message)  # Python then removes the tracer.

    reader.f_trace, reader.f_trace_opcodes = interrupt, True
    sys.settrace(lambda *event: None)
