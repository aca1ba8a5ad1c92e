"""Streams and events."""

from __future__ import annotations

from typing import Any

import torch

from accel_sim.core import streams
from accel_sim.core.machine import Machine

__all__ = ["Event", "Stream", "current_stream", "default_stream", "set_stream", "stream"]

machine = Machine.instance


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **kwargs: int) -> Any:
        return streams.new_stream(cls, machine.checked_index(device), priority, kwargs)


class Event(streams.TimedEvent):
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Any:
        return streams.new_event(cls, machine.current_device(), enable_timing)


def current_stream(device: Any = None) -> Stream:
    return streams.current(Stream, machine.checked_index(device))


def default_stream(device: Any = None) -> Stream:
    return streams.current(Stream, machine.checked_index(device), default=True)


set_stream, stream = streams.set_stream, streams.using
