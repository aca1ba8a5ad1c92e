"""The child processes of one target. They serve test after test, because importing torch takes seconds."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from accel.testing.target import Target
from accel_hooks.pytest_plugin import CHANNEL_VARIABLE

_STARTUP_SECONDS = 300
_GRACE_SECONDS = 5  # After one rank fails, the others are usually waiting for it.


class Outcome(NamedTuple):
    """One rank's pytest reports, or why there are none."""

    reports: list[dict[str, Any]]
    problem: str | None = None
    bystander: bool = False


class Pool:
    def __init__(self, target: Target, arguments: list[str], folder: Path) -> None:
        self.target = target
        self._logs = Path(tempfile.mkdtemp(prefix="accel-pytest-"))
        self._children: list[subprocess.Popen[bytes]] = []
        self._channels: list[Any] = []
        self._started = False
        # Keep the port bound, or another process could be given it while rank 0 imports torch.
        # With SO_REUSEADDR, rank 0 can still listen on it.
        self._port_holder = socket.socket()
        self._port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_holder.bind(("127.0.0.1", 0))
        port = self._port_holder.getsockname()[1]
        for rank in range(target.ranks):
            ours, theirs = multiprocessing.Pipe()
            with open(self._logs / str(rank), "ab") as log, theirs:
                child = subprocess.Popen(
                    [sys.executable, "-X", "faulthandler", "-m", "pytest", *arguments],
                    cwd=folder,
                    env={**target.environment(rank, port), CHANNEL_VARIABLE: str(theirs.fileno())},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # So that whatever the test starts can be ended with it.
                )
            self._children.append(child)
            self._channels.append(ours)

    def run(self, request: dict[str, Any], timeout: float) -> list[Outcome]:
        """Run one test on every rank. Starting the processes does not count towards ``timeout``."""
        if not self._started:
            greetings = self._collect(_STARTUP_SECONDS)
            if any(greeting.problem for greeting in greetings):
                return greetings
            self._started = True
        for rank, channel in enumerate(self._channels):
            os.truncate(self._logs / str(rank), 0)
            with contextlib.suppress(OSError):  # A dead child is reported below.
                channel.send(request)
        return self._collect(timeout)

    def output(self, rank: int) -> str:
        return (self._logs / str(rank)).read_text(errors="replace")

    def _collect(self, timeout: float) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        deadline, failed = time.monotonic() + timeout, False
        while waiting := [rank for rank in range(self.target.ranks) if rank not in outcomes]:
            if time.monotonic() > deadline:
                self._dump_stacks(waiting)
                problem = "was stopped after another rank failed" if failed else f"timed out after {timeout:g} s"
                outcomes.update({rank: Outcome([], problem, bystander=failed) for rank in waiting})
                break
            multiprocessing.connection.wait([self._channels[rank] for rank in waiting], 0.2)
            for rank in waiting:
                if (outcome := self._receive(rank)) is not None:
                    outcomes[rank] = outcome
                    if not failed and (outcome.problem or any(r["outcome"] == "failed" for r in outcome.reports)):
                        deadline, failed = min(deadline, time.monotonic() + _GRACE_SECONDS), True
        return [outcomes[rank] for rank in range(self.target.ranks)]

    def _receive(self, rank: int) -> Outcome | None:
        channel, child = self._channels[rank], self._children[rank]
        if channel.poll():
            with contextlib.suppress(EOFError, OSError):
                message = channel.recv()
                return Outcome([], message) if isinstance(message, str) else Outcome(message)
        status = child.poll()
        if status is None:
            return None
        return Outcome([], f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}")

    def _dump_stacks(self, ranks: list[int]) -> None:
        for rank in ranks:
            self._children[rank].send_signal(signal.SIGUSR1)
        time.sleep(0.5)

    def close(self, patience: float = 0) -> None:
        for channel in self._channels:
            with contextlib.suppress(OSError):
                channel.send(None)
        deadline = time.monotonic() + patience
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        for channel in self._channels:
            channel.close()
        self._port_holder.close()
        shutil.rmtree(self._logs, ignore_errors=True)
