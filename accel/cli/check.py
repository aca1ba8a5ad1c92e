"""Find code that is tied to CUDA or another vendor, and rewrite what can be rewritten safely."""

import argparse
from functools import partial


def _listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", default=["."], metavar="PATH", help="files and folders; by default the current folder")
    add("--fix", action="store_true", help="rewrite the findings marked [*], and report the rest")
    add("--diff", action="store_true", help="print what --fix would change, and write nothing")
    add("--output-format", choices=("text", "json", "github"), default="text")
    add_list = partial(add, type=_listed, action="extend", default=[])
    add_list("--select", metavar="CODES", help="report only these codes or prefixes, such as AC1,AC201")
    add_list("--extend-select", metavar="CODES", help="report these as well, such as AC5 for speed")
    add_list("--ignore", metavar="CODES", help="leave these out")
    add_list("--exclude", metavar="PATTERNS", help="skip these too, written as in .gitignore")
    add("--force-exclude", action="store_true", help="skip excluded files even when they are named")
    add("--respect-gitignore", action=argparse.BooleanOptionalAction, help="skip what git ignores (the default)")


def run(options: argparse.Namespace) -> int:
    from accel.tools.check import command

    return command.run(options)
