"""Check accel's promises on this machine's device, and compare the device with the simulator."""

from __future__ import annotations

import argparse
import json
import signal
import sys

from accel.errors import ArgumentError, require_number
from accel.launch.placement import read_placement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="checks to make, such as promise.ema or 'rule.*'")
    parser.add_argument("--timeout", type=float, default=300, help="seconds allowed to start, and for each check")


def run(options: argparse.Namespace) -> int:
    from accel.tools.selftest import children, report, supervisor

    place, timeout = read_placement(), require_number("--timeout", options.timeout)
    # Stop the child and report what is known: torchrun sends SIGTERM to every rank once one has failed.
    before = {
        number: signal.signal(number, lambda *_: children.interrupted.set())
        for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        runner = supervisor.Supervisor(options.only or ["*"], timeout, alone=place.world_size == 1)
        results = runner.run()
        if not results:
            raise ArgumentError(f"No check matches {' or '.join(options.only)}. Try 'promise.*' or 'rule.*'.")
        findings = report.build(runner.plan, results)
        if not place.rank:
            print(json.dumps(findings, indent=2) if options.json else report.render(findings), flush=True)
        elif not findings["ok"]:  # If this rank's process died, rank 0 has not heard why.
            for result in filter(lambda result: result.is_bad, results):
                print(f"[rank {place.rank}] {report.line(result)}", file=sys.stderr, flush=True)
        return 0 if findings["ok"] else 1
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
