"""Streams and events, for the vendors' modules. They must be torch's own types for record_stream to take them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class TimedEvent(torch.Event):
    """torch times only events of exactly its own type."""

    _recorded_at: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream or torch.accelerator.current_stream())
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000


def _device(index: int) -> torch.device:
    return torch.device(torch._C._get_privateuse1_backend_name(), index)


def new_stream(kind: Any, index: int, priority: int, identity: dict[str, int]) -> Any:
    """A new stream, or the existing one that ``identity`` describes."""
    if identity:
        return torch.Stream.__new__(kind, **identity)  # type: ignore[call-overload]
    return torch.Stream.__new__(kind, _device(index), priority=priority)  # type: ignore[call-overload]


def new_event(kind: Any, index: int, enable_timing: bool) -> Any:
    return torch.Event.__new__(kind, _device(index), enable_timing=enable_timing)


def current(kind: Any, index: int, *, default: bool = False) -> Any:
    stream = torch.accelerator.current_stream(index)
    return kind(stream_id=0 if default else stream.stream_id, device_index=index, device_type=stream.device_type)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def using(stream: torch.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    home = torch.accelerator.current_stream()
    previous = torch.accelerator.current_stream(stream.device_index)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(previous)
        torch.accelerator.set_stream(home)
