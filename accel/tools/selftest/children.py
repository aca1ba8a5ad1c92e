"""A child process that may crash or hang, and the channel that carries its findings out before it does."""

from __future__ import annotations

import contextlib
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

_CHANNEL = "ACCEL_SELFTEST_CHANNEL"
_EXIT_SECONDS = 10
_INTERRUPT_SECONDS = 2

interrupted = threading.Event()


class Silence(Exception):
    """The child will say no more."""


class Child:
    def __init__(self, module: str, arguments: list[str], variables: Mapping[str, str]) -> None:
        self._channel, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        # Probes do on purpose what strict mode forbids.
        environment = {**os.environ, **variables, "ACCEL_SIMULATE_STRICT": "0", _CHANNEL: str(theirs.fileno())}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.{module}", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that whatever it forks can be ended with it.
            )
        self._patience = _EXIT_SECONDS
        self._last_moment = math.inf

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *error: object) -> None:
        """The card is free again only once the process has gone."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if interrupted.is_set() else self._patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck in a driver cannot be killed.
            self._process.wait(_EXIT_SECONDS)
        self._channel.close()
        self._log.close()

    def receive(self, timeout: float) -> tuple[str, Any]:
        deadline = time.monotonic() + timeout
        while time.monotonic() < min(deadline, self._last_moment):
            if interrupted.is_set():  # A launcher stops every rank when one exits, perhaps just before our last result.
                self._last_moment = min(self._last_moment, time.monotonic() + _INTERRUPT_SECONDS)
            status = self._process.poll()
            if self._channel.poll(0.1):
                with contextlib.suppress(EOFError, OSError):
                    kind, value = json.loads(self._channel.recv_bytes())
                    return kind, value
                time.sleep(0.05)
            if status is not None:
                ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise Silence(f"the process {ending}{self._last_words()}")
        self._patience = 0
        raise Silence("interrupted" if interrupted.is_set() else f"no answer within {timeout:g} s")

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f", after printing: {' | '.join(lines[-3:])[-400:]}" if lines else ""


def connect() -> Callable[[str, Any], None]:
    """In the child: the function that sends to the parent. The child ends itself if the parent is killed."""
    descriptor = int(os.environ.pop(_CHANNEL))
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)

    def follow_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            channel.recv_bytes()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()
    return lambda kind, value: channel.send_bytes(json.dumps([kind, value]).encode())
