"""The one way to run a child Python, which may crash or hang, and to exchange messages with it. Needs no torch."""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import pkgutil
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

EXIT_SECONDS = 10
_CHANNEL = "ACCEL_CHILD_CHANNEL"
_INTERRUPT_SECONDS = 2
_POLL_SECONDS = 0.05
# The child takes this process's path, so that it imports the same packages whatever its folder holds.
_CALL = "import sys; sys.path[:] = sys.argv[1:]; from accel.children import serve; serve()"


class ChildLostError(Exception):
    """The child will send nothing more. ``status`` is its exit status, or None if it did not answer in time."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Child:
    """A Python process started with ``arguments``. It reaches this one through ``Parent()``."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], folder: Any = None) -> None:
        self._channel, child_end = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed by close)
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)  # Reading the log must not move the place where it grows.
        with child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *arguments],  # Its output is read while it runs, or after it is killed.
                cwd=folder,
                env={**environment, _CHANNEL: str(child_end.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # So that whatever it starts can be ended with it.
            )

    def __enter__(self) -> Child:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        self.close(0 if error_type else EXIT_SECONDS)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # The next receive() says why the child has gone.
            self._channel.send(message)

    def is_ready(self, timeout: float = 0) -> bool:
        """Whether a message has come, or the child has ended."""
        return self._channel.poll(timeout) or self.process.poll() is not None

    def receive(self, timeout: float, interrupted: threading.Event | None = None) -> Any:
        """The next message. Raises ``ChildLostError`` if the child ends or stays silent, and then it is dead."""
        deadline = time.monotonic() + timeout
        problem = f"no answer within {timeout:g} s"
        while time.monotonic() < deadline:
            if interrupted and interrupted.is_set():  # The message may be about to come.
                deadline, problem = min(deadline, time.monotonic() + _INTERRUPT_SECONDS), "interrupted"
            status = self.process.poll()  # Read first, so that a message sent just before the exit is not missed.
            if self._channel.poll(_POLL_SECONDS):
                with contextlib.suppress(EOFError, OSError):
                    return self._channel.recv()
                time.sleep(_POLL_SECONDS)
            if status is not None:
                ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise ChildLostError(f"the process {ending}{self._last_lines()}", status)
        self.kill()
        raise ChildLostError(problem)

    def take_output(self) -> str:
        """What the child has printed since the last call."""
        self._log.seek(0)
        output = self._log.read()
        self._log.truncate(0)
        return output

    def _last_lines(self) -> str:
        self._log.seek(0)
        lines = self._log.read().strip().splitlines()
        return f", after printing: {' | '.join(lines[-3:])[-400:]}" if lines else ""

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self, grace_seconds: float) -> None:
        """Give the child time to exit, then kill it. A card is free again only once the process has gone."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_seconds)
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver cannot be killed.
            self.process.wait(EXIT_SECONDS)
        self._channel.close()
        self._log.close()


class Parent:
    """The child's end of the channel. If the parent is killed, the child ends itself and all that it started."""

    def __init__(self) -> None:
        descriptor = int(os.environ.pop(_CHANNEL))
        os.set_inheritable(descriptor, False)
        self._channel = Connection(descriptor)
        messages: queue.Queue[Any] = queue.Queue()
        self.send, self.receive = self._channel.send, messages.get
        threading.Thread(target=self._listen, args=(messages,), daemon=True).start()

    def _listen(self, messages: queue.Queue[Any]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                messages.put(self._channel.recv())
        os.killpg(0, signal.SIGKILL)


def start(function: str, *arguments: Any, environment: Mapping[str, str] = os.environ) -> Child:
    """Call ``"module:name"`` in a child. Its first argument is a function that sends a message to this process."""
    child = Child(["-c", _CALL, *sys.path], environment)
    child.send((function, arguments))
    return child


def serve() -> None:
    parent = Parent()
    function, arguments = parent.receive()
    pkgutil.resolve_name(function)(parent.send, *arguments)
