"""Say which backend accel would use on this machine, and what stands in the way of the others."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--timeout", type=float, default=180, help="seconds to wait for torch, and for the device")


def run(options: argparse.Namespace) -> int:
    from accel.tools import doctor

    report = doctor.diagnose(options.timeout)
    print(json.dumps(report, indent=2) if options.json else doctor.render(report))
    return 1 if report["problems"] else 0
