"""The report, as data and as text."""

from __future__ import annotations

import collections
import os
import platform
from typing import Any

import accel
from accel.tools.selftest.results import DIFFERS, FAILED, Result

_VARIABLES = ("ACCEL_BACKEND", "ACCEL_SIMULATE", "PT_HPU_LAZY_MODE", "PT_ENABLE_INT64_SUPPORT", "INF_NAN_MODE_ENABLE")


def build(plan: dict[str, Any], results: list[Result]) -> dict[str, Any]:
    device = plan.get("device")
    # On a real card a rule that differs is news about the simulator, and no fault of the machine.
    faults = (FAILED, DIFFERS) if device and device["simulated"] else (FAILED,)
    return {
        "ok": not any(result.status in faults for result in results),
        "versions": {"accel": accel.__version__, "python": platform.python_version(), **plan.get("versions", {})},
        "platform": platform.platform(),
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if name in _VARIABLES or name.endswith(("_VISIBLE_DEVICES", "_VISIBLE_MODULES"))
        },
        "device": device,
        "results": [result._asdict() for result in results],
    }


def render(report: dict[str, Any]) -> str:
    lines = ["Versions   " + ", ".join(f"{name} {version}" for name, version in report["versions"].items())]
    lines.append(f"Platform   {report['platform']}")
    if report["variables"]:
        lines.append("Variables  " + " ".join(f"{name}={value}" for name, value in report["variables"].items()))
    if device := report["device"]:
        lines.append(
            f"Device     {device['backend']}: {device['hardware']}{' (simulated)' if device['simulated'] else ''}, "
            f"{device['memory'] / 2**30:.1f} GiB, {device['count']} visible, "
            f"{device['ranks']} rank{'' if device['ranks'] == 1 else 's'} over {device['collectives']}"
        )
    results = [Result(**result) for result in report["results"]]
    lines += ["", *map(line, results), ""]
    counts = collections.Counter(result.status for result in results)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    lines.append(f"{'OK' if report['ok'] else 'FAILED'}: {tally}")
    if counts[DIFFERS]:
        lines.append("Where a rule differs, the simulator is wrong about this device. Please send us this report.")
    return "\n".join(lines)


def line(result: Result) -> str:
    start = f"{result.status.upper() if result.is_bad else result.status:<13}{result.name:<34}"
    if result.status == DIFFERS:
        return f"{start}{result.seen}\n{'simulator: ':>{len(start)}}{result.expected}"
    cut = not result.is_bad and len(result.seen) > 73
    return f"{start}{result.seen[:70] + '...' if cut else result.seen}".rstrip()
