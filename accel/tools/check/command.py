"""The whole command: check or fix each file, print the results, and give the exit status."""

import sys
from argparse import Namespace
from pathlib import Path

from accel.errors import AccelError, ArgumentError
from accel.tools.check import output
from accel.tools.check.analysis import analyse
from accel.tools.check.codes import UNUSABLE_FILE
from accel.tools.check.discovery import find_files
from accel.tools.check.findings import FileError, Finding
from accel.tools.check.fixing import fix
from accel.tools.check.settings import SettingsFinder
from accel.tools.check.source import Source
from accel.tools.check.tree import Tree
from accel.tools.check.vendors import Vendors


def run(options: Namespace) -> int:
    """Run with the options that ``accel.cli.check`` defines, and return the exit status."""
    if options.diff and options.output_format != "text":
        raise ArgumentError(f"--diff prints a patch, not {options.output_format}. Leave one of the two options out.")
    finder = SettingsFinder(options)
    paths = find_files(options.paths, finder, options.force_exclude)
    # Every setting is read before the first file is written.
    selections = {path: finder.of(path.parent).codes_for(path) for path in paths}
    vendors = Vendors()
    findings, fixed, patch = [], 0, b""
    for path, selected in selections.items():
        remaining, count, hunks = _check_file(path, selected, vendors, options)
        findings += remaining
        fixed += count
        patch += hunks

    errors = [finding for finding in findings if finding.code == UNUSABLE_FILE]
    if options.diff:
        output.write(patch)
        print(output.FORMATS["text"](errors), end="", file=sys.stderr)
    else:
        report = output.FORMATS[options.output_format](findings)
        output.write(report.encode(sys.stdout.encoding or "utf-8", "backslashreplace"))
    print(output.summary(findings, len(errors), fixed, len(paths), options), file=sys.stderr)
    if errors:
        return 2
    return 1 if (fixed if options.diff else findings) else 0


def _check_file(
    path: Path, selected: frozenset[str], vendors: Vendors, options: Namespace
) -> tuple[list[Finding], int, bytes]:
    """The findings that are left, the number that were fixed, and the patch for ``--diff``."""
    findings: list[Finding] = []
    try:
        tree = Tree(Source.read(path), vendors)
        findings = analyse(tree, selected)
        if not (options.fix or options.diff) or not any(finding.fix for finding in findings):
            return findings, 0, b""
        source, fixed, remaining = fix(tree, findings, selected)
        if options.diff:
            return remaining, fixed, output.patch(tree.source, source)
        source.write_over(tree.source)
        return remaining, fixed, b""
    except RecursionError:
        error = FileError("An expression is nested too deeply to be checked.", "Split it up, or exclude the file.")
    except FileError as caught:
        error = caught
    except AccelError:
        raise
    except Exception as bug:  # A traceback would stop the run with status 1, which also means "findings".
        error = FileError(f"accel failed on this file ({bug!r}).", "Please report this as a bug, and exclude the file.")
    place = error.line, error.column
    return [Finding(path, *place, *place, UNUSABLE_FILE, error.reason, error.remedy), *findings], 0, b""
