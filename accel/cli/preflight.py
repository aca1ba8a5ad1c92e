"""Rehearse a script at its real size on simulated cards: will it run, will it fit, and what will be slow?"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "accel preflight [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--chip", action="append", default=[], help="a chip to simulate; may be repeated (default: one of each vendor)"
    )
    parser.add_argument("--ranks", type=int, metavar="N", help="play rank 0 of N, as if torchrun had started it")
    parser.add_argument("--steps", type=int, default=3, metavar="K", help="optimizer steps to take (default: 3)")
    parser.add_argument(
        "--redirect",
        choices=("auto", "yes", "no"),
        default="auto",
        help="whether to run the script as `accel run` does (default: if it is written for CUDA)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    from accel.tools.preflight import command

    return command.run(options)
