"""The report, as data and as text."""

import collections
import platform
from typing import Any

from accel.tools import machine
from accel.tools.selftest.results import DIFFERS, FAILED, Result
from accel_backends.registry import BUILT_IN


def build(plan: dict[str, Any], results: list[Result]) -> dict[str, Any]:
    device = plan.get("device")
    # On a real card a rule that differs is news about the backend's limits, and no fault of the machine.
    faults = (FAILED, DIFFERS) if device and device["simulated"] else (FAILED,)
    software = machine.software(kind() for kind in BUILT_IN)
    if "versions" in plan:
        machine.update_software(software, plan)
    return {
        "ok": not any(result.status in faults for result in results),
        **software,
        "platform": platform.platform(),
        "device": device,
        "results": [result._asdict() for result in results],
    }


def render(report: dict[str, Any]) -> str:
    lines = [*machine.software_lines(report), f"Platform   {report['platform']}"]
    if device := report["device"]:
        lines += [machine.device_line(device["backend"], device), f"Ranks      {device['ranks']}"]
    results = [Result(**result) for result in report["results"]]
    lines += ["", *map(line, results), ""]
    counts = collections.Counter(result.status for result in results)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    lines.append(f"{'OK' if report['ok'] else 'FAILED'}: {tally}")
    if counts[DIFFERS]:
        lines.append("Where a rule differs, accel is wrong about this device's limits. Please send us this report.")
    return "\n".join(lines)


def line(result: Result) -> str:
    start = f"{result.status.upper() if result.is_bad else result.status:<13}{result.name:<34}"
    if result.status == DIFFERS:
        return f"{start}{result.seen}\n{'simulator: ':>{len(start)}}{result.expected}"
    cut = not result.is_bad and len(result.seen) > 73
    return f"{start}{result.seen[:70] + '...' if cut else result.seen}".rstrip()
