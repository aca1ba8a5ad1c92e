"""Find code that is tied to CUDA or another vendor, and rewrite what can be rewritten safely."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from accel.errors import ArgumentError


def _listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", default=["."], metavar="PATH", help="files and folders; by default the current folder")
    add("--fix", action="store_true", help="rewrite the findings marked [*], and report the rest")
    add("--diff", action="store_true", help="print what --fix would change, and write nothing")
    add("--output-format", choices=("text", "json", "github"), default="text")
    for flag, purpose in (
        ("--select", "report only these codes or prefixes, such as AC1,AC201"),
        ("--extend-select", "report these as well, such as AC5 for speed on Gaudi"),
        ("--ignore", "leave these out"),
    ):
        add(flag, type=_listed, action="extend", metavar="CODES", help=purpose)
    add("--exclude", type=_listed, action="extend", metavar="PATTERNS", help="skip these too, written as in .gitignore")
    add("--force-exclude", action="store_true", help="skip excluded files even when they are named")
    add("--respect-gitignore", action=argparse.BooleanOptionalAction, help="skip what git ignores (the default)")


def run(options: argparse.Namespace) -> int:
    from accel.tools.check import codes, discovery, output, settings
    from accel.tools.check.run import check_file

    if options.diff and options.output_format != "text":
        raise ArgumentError(f"--diff prints a patch, not {options.output_format}. Leave one of the two options out.")
    for name in ("select", "extend_select", "ignore"):
        codes.expand(getattr(options, name) or (), f"--{name.replace('_', '-')}")
    exclude = settings.Patterns(Path.cwd(), options.exclude or (), "--exclude")
    chosen = options.select, options.extend_select or [], options.ignore or []
    finder = settings.SettingsFinder(settings.Overrides(*chosen, exclude, options.respect_gitignore))
    # Every setting is read before the first file is written.
    files = {
        path: finder.of(path.parent).codes_for(path)
        for path in discovery.find_files(options.paths, finder, options.force_exclude)
    }
    outcomes = [check_file(path, selected, write=options.fix, diff=options.diff) for path, selected in files.items()]

    findings = [finding for outcome in outcomes for finding in outcome.findings]
    errors = [finding for finding in findings if finding.code == codes.UNUSABLE_FILE]
    fixed = sum(outcome.fixed for outcome in outcomes)
    if options.diff:
        _emit(b"".join(outcome.patch for outcome in outcomes))
        print(output.FORMATS["text"](errors), end="", file=sys.stderr)
    else:
        _emit(
            output.FORMATS[options.output_format](findings).encode(sys.stdout.encoding or "utf-8", "backslashreplace")
        )

    left, fixable = len(findings) - len(errors), sum(finding.fix is not None for finding in findings)
    summary = f"{_count(left + fixed, 'finding')} in {_count(len(files), 'file')}"
    if options.fix or options.diff:
        summary += f": {fixed} {'would be ' if options.diff else ''}fixed, {left} left"
    elif fixable:
        summary += f": {fixable} marked [*] can be fixed with --fix"
    summary += f". {_count(len(errors), 'file')} had errors." if errors else "."
    print(summary if files else "No Python files were found.", file=sys.stderr)
    return 2 if errors else int(bool(fixed if options.diff else findings))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _emit(data: bytes) -> None:
    try:
        sys.stdout.flush()
        if hasattr(sys.stdout, "buffer"):
            sys.stdout.buffer.write(data)
        else:
            sys.stdout.write(data.decode(errors="replace"))
        sys.stdout.flush()
    except BrokenPipeError:  # `accel check | head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
