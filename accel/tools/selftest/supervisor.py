"""Running the children one after another, since a Gaudi card takes one process, and outliving whatever they do."""

from __future__ import annotations

import contextlib
import json
import tempfile
from typing import Any

from accel.tools.selftest.children import Child, Silence, interrupted
from accel.tools.selftest.results import FAILED, SKIPPED, Result, merge, unfinished


class Supervisor:
    def __init__(self, patterns: list[str], timeout: float, alone: bool) -> None:
        self._patterns, self._timeout, self._alone = patterns, timeout, alone
        self._results: dict[str, Result] = {}
        self._stopped: str | None = None
        self.plan: dict[str, Any] = {}

    def run(self) -> list[Result]:
        while not self._stopped and (not self.plan or self._waiting()):
            self._run_worker()
        checks = self.plan.get("checks", [])
        for name, expected, isolated in checks:
            if isolated and not self._stopped:
                self._results[name] = self._run_isolated(name, expected, isolated)
                if interrupted.is_set():
                    self._results[name] = Result(name, FAILED, "interrupted", expected)
                    self._stopped = f"{name} did not finish"
        for name, expected, _ in checks:
            self._results.setdefault(name, Result(name, SKIPPED, self._stopped or "", expected))
        return list(self._results.values())

    def _waiting(self) -> list[tuple[str, str | None]]:
        checks = self.plan["checks"]
        return [(name, expected) for name, expected, isolated in checks if not isolated and name not in self._results]

    def _run_worker(self) -> None:
        arguments = json.dumps([self._patterns, list(self._results), self._timeout])
        with Child("worker", [arguments], {}) as child:
            try:
                kind, value = child.receive(self._timeout)
            except Silence as silence:
                kind, value = "stop", str(silence)
            if kind == "stop":
                self._results["start"] = Result("start", FAILED, value)
                self._stopped = "the device could not be started"
                return
            self.plan = value
            for name, expected in self._waiting():
                try:
                    kind, value = child.receive(self._timeout)
                except Silence as silence:
                    self._results[name] = unfinished(name, str(silence), expected)
                    # Alone, a new process takes over. The other ranks of a job would not be there to meet it.
                    if interrupted.is_set() or not self._alone:
                        self._results[name] = self._results[name]._replace(status=FAILED)
                        self._stopped = f"{name} did not finish"
                    return
                if kind == "stop":
                    self._stopped = value
                    return
                self._results[name] = Result(*value)

    def _run_isolated(self, name: str, expected: str, probe: dict[str, Any]) -> Result:
        cards = self.plan["cards"]
        if not self._alone:
            return Result(name, SKIPPED, "it needs processes of its own: run without a launcher", expected)
        if len(cards) < probe["cards"]:
            return Result(name, SKIPPED, f"it needs {probe['cards']} cards", expected)
        variables = {variable: value.format(*cards) for variable, value in probe["variables"].items()}
        variables["ACCEL_BACKEND"] = self.plan["device"]["backend"]
        with tempfile.TemporaryDirectory(prefix="accel-selftest-") as folder, contextlib.ExitStack() as stack:
            arguments = [json.dumps([name, probe["function"], expected]), self.plan["package"], folder]
            started = [
                stack.enter_context(Child("isolated", [*arguments, str(rank)], variables))
                for rank in range(probe["processes"])
            ]
            try:
                return merge([Result(*child.receive(self._timeout)[1]) for child in started])
            except Silence as silence:
                return unfinished(name, str(silence), expected)
