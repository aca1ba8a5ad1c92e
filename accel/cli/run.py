"""Run an unmodified CUDA script on whatever backend is here."""

import argparse
from typing import NoReturn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "accel run [options] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
    parser.add_argument(
        "--simulate", metavar="CHIP", help="simulate a kind of device or a chip, as ACCEL_SIMULATE does"
    )
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this node with torchrun")
    for flag, effect in (("--include", "is told that CUDA is available"), ("--exclude", "sees the true device")):
        parser.add_argument(flag, action="append", default=[], metavar="PACKAGE", help=f"a package that {effect}")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> NoReturn:
    from accel.tools.run import command

    command.run(options)
