"""The ``accel`` command. It starts without torch."""

import argparse
import sys
from collections.abc import Sequence

import accel
from accel.cli import check, doctor, preflight, run, selftest
from accel.errors import AccelError

_COMMANDS = {"check": check, "run": run, "preflight": preflight, "doctor": doctor, "selftest": selftest}


def main(arguments: Sequence[str] | None = None) -> int:
    # With abbreviations, a script's own flags could be taken for ours.
    about = (accel.__doc__ or "").partition("\n")[0]
    parser = argparse.ArgumentParser(prog="accel", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"accel {accel.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    options = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[options.command].run(options))
    except AccelError as error:
        print(f"accel {options.command}: {error}", file=sys.stderr)
        return 2
