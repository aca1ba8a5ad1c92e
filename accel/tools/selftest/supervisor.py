"""Running the children one after another, since a card may take only one process, and outliving whatever they do."""

import contextlib
import importlib
import os
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from accel import children
from accel.children import Child, ChildLostError
from accel.tools.selftest.results import FAILED, SKIPPED, Result, merge, run, unfinished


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

    def _start(self, function: str, *arguments: Any) -> Child:
        environment = {**os.environ, "ACCEL_SIMULATE_STRICT": "0"}  # Probes do what strict mode forbids.
        return children.start(f"{__package__}.{function}", *arguments, environment=environment)

    def _run_worker(self) -> None:
        with self._start("worker:main", self._patterns, list(self._results), self._timeout) as child:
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
        cards, names = self.plan["cards"], self.plan["names"]
        if not self._alone:
            return Result(name, SKIPPED, "it needs processes of its own: run without a launcher", expected)
        if len(cards) < probe["cards"]:
            return Result(name, SKIPPED, f"it needs {probe['cards']} cards", expected)
        if "MASK" in probe["variables"] and not names["MASK"]:
            return Result(name, SKIPPED, "the backend names no visible_devices_variable", expected)
        given = dict(item.split("=") for item in probe["variables"].format(*cards).split())
        if "MASK" in given:
            given.setdefault("CARD", None)  # A card that is already named would override the mask.
        variables = {names.get(key, key): value for key, value in given.items() if names.get(key, key)}
        variables["ACCEL_BACKEND"] = self.plan["device"]["backend"]
        call = (name, expected, variables, self.plan["package"], probe["function"])
        with tempfile.TemporaryDirectory(prefix="accel-selftest-") as folder, contextlib.ExitStack() as stack:
            count = probe["processes"]
            places = [(folder, rank) for rank in range(count)] if count > 1 else [()]
            started = [stack.enter_context(self._start("supervisor:_isolated", *call, *place)) for place in places]
            try:
                return merge([child.receive(self._timeout, self.interrupted) for child in started])
            except ChildLostError as error:
                return unfinished(name, str(error), expected)


def _isolated(
    send: Callable[[Result], None], name: str, expected: str, variables: Any, package: str, function: str, *place: Any
) -> None:
    """Runs in the child. The variables are set only now, since importing accel would get round some limits."""
    for variable, value in variables.items():
        os.environ.pop(variable, None)
        if value is not None:
            os.environ[variable] = value

    def probe() -> Any:
        importlib.import_module(package)  # torch does not load every vendor's package by itself.
        return getattr(importlib.import_module(f"{__package__}.isolated"), function)(*place)

    send(run(name, probe, expected))
