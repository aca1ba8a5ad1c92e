"""Running the children one after another, since a card may take only one process, and outliving whatever they do."""

import contextlib
import os
import tempfile
import threading
from typing import Any

from accel import children
from accel.children import Child, ChildLostError
from accel.tools.selftest.isolated import Job
from accel.tools.selftest.results import FAILED, SKIPPED, Result, merge, unfinished


class Supervisor:
    def __init__(self, patterns: list[str], timeout: float, alone: bool) -> None:
        self._patterns, self._timeout, self._alone = patterns, timeout, alone
        self._results: dict[str, Result] = {}
        self._stopped: str | None = None  # Why the remaining checks are skipped.
        self.plan: dict[str, Any] = {}
        self.interrupted = threading.Event()

    def run(self) -> list[Result]:
        while not self._stopped and (not self.plan or self._waiting()):
            self._run_worker()
        checks = self.plan.get("checks", [])
        for name, expected, isolated in checks:
            if isolated and not self._stopped:
                self._results[name] = self._run_isolated(name, expected, isolated)
                if self.interrupted.is_set():
                    self._results[name] = Result(name, FAILED, "interrupted", expected)
                    self._stopped = f"{name} did not finish"
        for name, expected, _ in checks:
            self._results.setdefault(name, Result(name, SKIPPED, self._stopped or "", expected))
        return list(self._results.values())

    def _waiting(self) -> list[tuple[str, str | None]]:
        checks = self.plan["checks"]
        return [(name, expected) for name, expected, isolated in checks if not isolated and name not in self._results]

    def _start(self, module: str, *arguments: Any, **variables: str) -> Child:
        environment = {**os.environ, **variables, "ACCEL_SIMULATE_STRICT": "0"}  # Probes do what strict mode forbids.
        return children.start(f"{__package__}.{module}:main", *arguments, environment=environment)

    def _run_worker(self) -> None:
        with self._start("worker", self._patterns, list(self._results), self._timeout) as child:
            try:
                plan = child.receive(self._timeout, self.interrupted)
            except ChildLostError as error:
                plan = str(error)
            if isinstance(plan, str):
                self._results["start"] = Result("start", FAILED, plan)
                self._stopped = "the device could not be started"
                return
            self.plan = plan
            for name, expected in self._waiting():
                try:
                    result = child.receive(self._timeout, self.interrupted)
                except ChildLostError as error:
                    self._results[name] = unfinished(name, str(error), expected)
                    # Alone, a new process takes over. The other ranks of a job would not be there to meet it.
                    if self.interrupted.is_set() or not self._alone:
                        self._results[name] = self._results[name]._replace(status=FAILED)
                        self._stopped = f"{name} did not finish"
                    return
                if isinstance(result, str):
                    self._stopped = result
                    return
                self._results[name] = result

    def _run_isolated(self, name: str, expected: str, probe: dict[str, Any]) -> Result:
        cards, mask = self.plan["cards"], probe["mask"]
        if not self._alone:
            return Result(name, SKIPPED, "it needs processes of its own: run without a launcher", expected)
        if len(cards) < probe["cards"]:
            return Result(name, SKIPPED, f"it needs {probe['cards']} cards", expected)
        variables = {"ACCEL_BACKEND": self.plan["device"]["backend"]}
        if mask is not None:
            if not self.plan["mask_variable"]:
                return Result(name, SKIPPED, "the backend names no visible_devices_variable", expected)
            mask = variables[self.plan["mask_variable"]] = mask.format(*cards)
        with tempfile.TemporaryDirectory(prefix="accel-selftest-") as folder, contextlib.ExitStack() as stack:
            started = []
            for rank in range(probe["processes"]):
                job = Job._make([*self.plan["vendor"], mask, folder, rank])
                child = self._start("isolated", name, probe["function"], expected, job, **variables)
                started.append(stack.enter_context(child))
            try:
                return merge([child.receive(self._timeout, self.interrupted) for child in started])
            except ChildLostError as error:
                return unfinished(name, str(error), expected)
