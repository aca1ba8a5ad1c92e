"""``torch.cuda``'s streams and events: the vendor's, or on the CPU ones with nothing to wait for."""

from __future__ import annotations

from typing import Any

from accel.tools.run import journal
from accel.tools.run.cards import card
from accel.tools.run.devices import ON_CPU, backend
from accel_backends.cpu import streams as cpu_streams

_vendor: Any = cpu_streams if ON_CPU or not hasattr(backend.module, "Stream") else backend.module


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
