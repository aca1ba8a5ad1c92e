"""The child that holds the card: it lists the checks, then makes those that can share a process."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import sys
import threading
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import torch

import accel
from accel.tools.selftest import children, promises, results, rules
from accel.tools.selftest.agreement import Agreement

_GRACE_SECONDS = 5


class Check(NamedTuple):
    name: str
    probe: Callable[[], str | None] | rules.Isolated
    expected: str | None
    collective: bool


def plan(patterns: list[str]) -> list[Check]:
    functions = (*promises.LOCAL, *promises.COLLECTIVE)
    checks = [Check(f"promise.{each.__name__}", each, None, each in promises.COLLECTIVE) for each in functions]
    checks += [Check(f"rule.{r.name}", r.probe, expected, r.collective) for r, expected in rules.for_this_device()]
    return [check for check in checks if any(fnmatch.fnmatchcase(check.name, pattern) for pattern in patterns)]


def _machine() -> dict[str, Any]:
    backend, versions = accel.get_backend(), {"torch": str(torch.__version__)}
    for name in filter(None, ("numpy", backend.distribution)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    device = {
        "backend": backend.name,
        "hardware": accel.hardware_name(),
        "simulated": backend.simulated,
        "count": accel.device_count(),
        "memory": accel.memory_stats()["total"],
        "collectives": backend.collectives,
        "ranks": accel.world_size(),
    }
    cards = backend.visible_devices() or list(map(str, range(accel.device_count())))
    return {"versions": versions, "device": device, "package": backend.package, "cards": cards[: accel.device_count()]}


def _run_on_every_rank(check: Check, probe: Callable[[], str | None], tell: Callable[[str, Any], None]) -> None:
    agreement, done, speaking = Agreement(check.name), threading.Event(), threading.Lock()

    def conclude(mine: results.Result, stuck: bool = False) -> None:
        with speaking:
            result, out_of_step = agreement.settle(mine, stuck)
            tell("result", result)
            if out_of_step:
                tell("stop", f"the ranks fell out of step in {check.name}")
                os._exit(0)  # A collective that waits for ever cannot be cancelled.

    def watch() -> None:
        while not done.wait(0.2):
            if agreement.someone_failed() and not done.wait(_GRACE_SECONDS):
                conclude(results.unfinished(check.name, "left waiting for another rank", check.expected), stuck=True)

    if check.collective:
        threading.Thread(target=watch, daemon=True).start()
    mine = results.run(check.name, probe, check.expected)
    done.set()
    conclude(mine)


def main() -> None:
    tell = children.connect()
    patterns, finished, timeout = json.loads(sys.argv[1])
    try:
        accel.init_distributed(force=True, timeout=timeout)
        machine, checks = _machine(), plan(patterns)
    except Exception as error:
        return tell("stop", results.describe(error))
    listed = [
        (name, expected, {**probe._asdict(), "variables": dict(probe.variables)} if not callable(probe) else None)
        for name, probe, expected, _ in checks
    ]
    tell("plan", {**machine, "checks": listed})
    for check in checks:
        if callable(check.probe) and check.name not in finished:
            if accel.world_size() > 1:
                _run_on_every_rank(check, check.probe, tell)
            else:
                tell("result", results.run(check.name, check.probe, check.expected))


if __name__ == "__main__":
    main()
