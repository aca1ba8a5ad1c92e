"""``accel selftest``. This process imports no torch."""

import json
import signal
import sys

from accel.errors import ArgumentError, require_number
from accel.launch.placement import read_placement
from accel.tools.selftest import report
from accel.tools.selftest.supervisor import Supervisor


def run(patterns: list[str], timeout: float, as_json: bool) -> int:
    """Make the checks that match ``patterns``, print the report and return the exit status."""
    place = read_placement()
    supervisor = Supervisor(patterns, require_number("--timeout", timeout), alone=place.world_size == 1)
    # Stop the child and report what is known: torchrun sends SIGTERM to every rank once one has failed.
    signals = (signal.SIGTERM, signal.SIGINT)
    handlers = [signal.signal(number, lambda *_: supervisor.interrupted.set()) for number in signals]
    try:
        results = supervisor.run()
        if not results:
            raise ArgumentError(f"No check matches {' or '.join(patterns)}. Try 'promise.*' or 'rule.*'.")
        findings = report.build(supervisor.plan, results)
        if not place.rank:
            print(json.dumps(findings, indent=2) if as_json else report.render(findings), flush=True)
        elif not findings["ok"]:  # If this rank's process died, rank 0 has not heard why.
            for result in filter(lambda result: result.is_bad, results):
                print(f"[rank {place.rank}] {report.line(result)}", file=sys.stderr, flush=True)
        return 0 if findings["ok"] else 1
    finally:
        for number, handler in zip(signals, handlers, strict=True):
            signal.signal(number, handler)
