"""The streams and events that ``torch.cpu`` lacks, shaped like ``torch.cuda``'s. They have nothing to wait for."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch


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


Stream, Event, stream = HostStream, HostEvent, contextlib.nullcontext
_ONLY_STREAM = HostStream()


def current_stream(device: Any) -> HostStream:
    return _ONLY_STREAM


default_stream = current_stream


def set_stream(stream: Any) -> None:
    pass
