"""Checking or fixing one file, from its path to what is left to report."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from accel.errors import AccelError
from accel.tools.check.analysis import analyse
from accel.tools.check.codes import UNUSABLE_FILE
from accel.tools.check.findings import FileError, Finding
from accel.tools.check.fixing import fix
from accel.tools.check.output import patch
from accel.tools.check.source import Source
from accel.tools.check.tree import Tree


class Outcome(NamedTuple):
    findings: list[Finding]
    fixed: int = 0
    patch: bytes = b""


def check_file(path: Path, selected: frozenset[str], *, write: bool, diff: bool) -> Outcome:
    findings: list[Finding] = []
    try:
        tree = Tree(Source.read(path))
        findings = analyse(tree, selected)
        if not (write or diff) or not any(finding.fix for finding in findings):
            return Outcome(findings)
        source, fixed, remaining = fix(tree, findings, selected)
        if diff:
            return Outcome(remaining, fixed, patch(tree.source, source))
        source.write_over(tree.source)
        return Outcome(remaining, fixed)
    except RecursionError:
        error = FileError("An expression is nested too deeply to be checked.", "Split it up, or exclude the file.")
    except FileError as caught:
        error = caught
    except AccelError:
        raise
    except Exception as fault:  # A traceback's status, 1, would pass for findings, and the other files would wait.
        error = FileError(
            f"accel failed on this file ({fault!r}).", "Please report this as a bug, and exclude the file."
        )
    place = error.line, error.column
    return Outcome([Finding(path, *place, *place, UNUSABLE_FILE, error.reason, error.remedy), *findings])
