"""Postponing Ctrl-C and other signals while work is under way that must not stop in the middle."""

from __future__ import annotations

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Ctrl-C, and the signals that schedulers send before they end a job. Their handlers tend to raise or exit.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Uninterrupted:
    """In this block, Python's signal handlers wait. Each signal that arrived is handled when the block ends.

    The garbage collector waits too. A few short-lived objects per parameter would set off full collections, each of
    which takes as long as the work on thousands of parameters.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._was_collecting = False

    def __enter__(self) -> Uninterrupted:
        if threading.current_thread() is threading.main_thread():  # Python runs handlers only there.
            for number in _SIGNALS:
                if number not in self._handlers and callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._pending.__setitem__)
        self._was_collecting = gc.isenabled()
        gc.disable()
        return self

    def __exit__(self, *_: object) -> None:
        if self._was_collecting:
            gc.enable()
        handlers = dict(self._handlers)
        for number in handlers:
            signal.signal(number, self._handlers.pop(number))
        for number in list(self._pending):
            handlers[number](number, self._pending.pop(number))

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Handle the signals so far, and let new ones through for a block of the user's code."""
        try:
            self.__exit__()
            yield
        finally:
            self.__enter__()
