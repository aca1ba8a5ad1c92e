"""``torch.cuda``'s streams and events: the vendor's, or on the CPU ones with nothing to wait for."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch

from accel.tools.run import journal
from accel.tools.run.cards import card
from accel.tools.run.devices import ON_CPU, backend


class _Finished:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class HostEvent(_Finished):
    def __init__(self, enable_timing: bool = False) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def elapsed_time(self, end_event: HostEvent) -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000


class HostStream(_Finished, contextlib.nullcontext):  # type: ignore[type-arg]
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        super().__init__(self)
        self.device, self.priority = torch.device("cpu"), priority

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def record_event(self, event: HostEvent | None = None) -> HostEvent:
        event = event or HostEvent()
        event.record()
        return event


class _Host:
    """The part of a vendor's module that this file uses."""

    Stream, Event, stream = HostStream, HostEvent, contextlib.nullcontext
    _only = HostStream()
    current_stream = default_stream = staticmethod(lambda device: _Host._only)
    set_stream = staticmethod(lambda stream: None)


_vendor: Any = _Host if ON_CPU or not hasattr(backend.module, "Stream") else backend.module


def _new_event(enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, **rest: bool) -> Any:
    if interprocess or any(rest.values()):
        journal.refuse("An event shared with other processes or graphs", "Synchronise with accel.barrier().")
    return _vendor.Event(enable_timing=enable_timing)  # Gaudi's takes nothing else.


# Each is the class of what it makes, and how to make one.
CLASSES: dict[str, tuple[Any, Any]] = {
    "Stream": (_vendor.Stream, lambda device=None, priority=0: _vendor.Stream(card(device), priority=priority)),
    "Event": (_vendor.Event, _new_event),
}
FUNCTIONS: dict[str, Any] = {
    "current_stream": lambda device=None: _vendor.current_stream(card(device)),
    "default_stream": lambda device=None: _vendor.default_stream(card(device)),
    "set_stream": _vendor.set_stream,
    **dict.fromkeys(("stream", "StreamContext"), lambda stream: _vendor.stream(stream)),
}
