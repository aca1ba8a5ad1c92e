"""Check accel's promises on this machine's device, and compare the device with its declared limits."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="checks to make, such as promise.ema or 'rule.*'")
    parser.add_argument("--timeout", type=float, default=300, help="seconds allowed to start, and for each check")


def run(options: argparse.Namespace) -> int:
    from accel.tools.selftest import command

    return command.run(options.only or ["*"], options.timeout, options.json)
