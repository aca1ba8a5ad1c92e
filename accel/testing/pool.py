"""The child processes of one target. They serve test after test, because importing torch takes seconds."""

import signal
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

from accel.children import EXIT_SECONDS, Child, ChildLostError
from accel.testing.target import Target
from accel_hooks.pytest_plugin import WORKER_VARIABLE

_STARTUP_SECONDS = 300
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 5  # After one rank fails, the others are usually waiting for it.


class Outcome(NamedTuple):
    """One rank's pytest reports, or why there are none."""

    reports: list[dict[str, Any]]
    problem: str | None = None
    bystander: bool = False  # Stopped only because another rank had failed.

    @property
    def failed(self) -> bool:
        return bool(self.problem) or any(report["outcome"] == "failed" for report in self.reports)


class Pool:
    def __init__(self, target: Target, arguments: list[str], folder: Path) -> None:
        self.target = target
        self._started = False
        # Keep the port bound, or another process could be given it while rank 0 imports torch.
        # With SO_REUSEADDR, rank 0 can still listen on it.
        self._port_holder = socket.socket()
        self._port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_holder.bind(("127.0.0.1", 0))
        port = self._port_holder.getsockname()[1]
        command = ["-X", "faulthandler", "-m", "pytest", *arguments]
        self.children = [
            Child(command, {**target.environment(rank, port), WORKER_VARIABLE: "1"}, folder)
            for rank in range(target.ranks)
        ]

    def run(self, request: dict[str, Any], timeout: float) -> list[Outcome]:
        """Run one test on every rank. Starting the processes does not count towards ``timeout``."""
        if not self._started:
            greetings = self._collect(_STARTUP_SECONDS)
            if any(greeting.problem for greeting in greetings):
                return greetings
            self._started = True
        for child in self.children:
            child.take_output()  # What it printed while starting belongs to no test.
            child.send(request)
        return self._collect(timeout)

    def _collect(self, timeout: float) -> list[Outcome]:
        outcomes: dict[Child, Outcome] = {}
        deadline, failed = time.monotonic() + timeout, False
        while waiting := [child for child in self.children if child not in outcomes]:
            if time.monotonic() > deadline:
                _dump_stacks(waiting)
                problem = "was stopped after another rank failed" if failed else f"timed out after {timeout:g} s"
                outcomes.update(dict.fromkeys(waiting, Outcome([], problem, bystander=failed)))
                break
            waiting[0].is_ready(_POLL_SECONDS)
            outcomes.update({child: _receive(child) for child in waiting if child.is_ready()})
            if not failed and any(outcome.failed for outcome in outcomes.values()):
                failed = True
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return [outcomes[child] for child in self.children]

    def close(self, grace_seconds: float) -> None:
        for child in self.children:
            child.send(None)
        deadline = time.monotonic() + grace_seconds
        for child in self.children:
            child.close(max(0, deadline - time.monotonic()))
        self._port_holder.close()


def _receive(child: Child) -> Outcome:
    try:
        message = child.receive(EXIT_SECONDS)
    except ChildLostError as error:
        status = error.status or 0
        return Outcome([], f"was killed by {signal.Signals(-status).name}" if status < 0 else f"was lost: {error}")
    return Outcome([], message) if isinstance(message, str) else Outcome(message)


def _dump_stacks(children: list[Child]) -> None:
    for child in children:
        child.process.send_signal(signal.SIGUSR1)
    time.sleep(0.5)
