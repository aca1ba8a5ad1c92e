"""Findings as text, JSON and GitHub annotations, and fixes as a patch."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from accel.tools.check.codes import CODES
from accel.tools.check.findings import Finding
from accel.tools.check.source import Source


def shown(path: Path) -> str:
    here = Path.cwd()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def _message(finding: Finding) -> str:
    held = f" (Not fixed: {finding.held}.)" if finding.held else ""
    return f"{finding.reason} {finding.replacement}{held}"


def _text(findings: Sequence[Finding]) -> str:
    return "".join(
        f"{shown(one.path)}:{one.line}:{one.column}: {one.code}{' [*]' if one.fix else ''} {_message(one)}\n"
        for one in findings
    )


def _json(findings: Sequence[Finding]) -> str:
    records = [
        {
            "filename": shown(finding.path),
            "location": {"row": finding.line, "column": finding.column},
            "end_location": {"row": finding.end_line, "column": finding.end_column},
            "code": finding.code,
            "name": CODES.get(finding.code, "unusable-file"),
            "message": finding.reason,
            "replacement": finding.replacement,
            "fixable": finding.fix is not None,
            "not_fixed_because": finding.held,
        }
        for finding in findings
    ]
    return json.dumps(records, indent=2) + "\n"


def _escaped(text: str, characters: str) -> str:
    return re.sub(f"[%\r\n{characters}]", lambda found: f"%{ord(found[0]):02X}", text)


def _github(findings: Sequence[Finding]) -> str:
    lines = []
    for one in findings:
        # GitHub drops an annotation that has columns and spans lines.
        columns = f",col={one.column},endColumn={one.end_column}" if one.line == one.end_line else ""
        place = f"file={_escaped(shown(one.path), ':,')},line={one.line},endLine={one.end_line}{columns}"
        message = f"{shown(one.path)}:{one.line}:{one.column}: {one.code} {_message(one)}"
        lines.append(f"::error title=accel ({one.code}),{place}::{_escaped(message, '')}\n")
    return "".join(lines)


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {"text": _text, "json": _json, "github": _github}


def patch(before: Source, after: Source) -> bytes:
    """In the file's own bytes, so that ``patch -p0`` gives what ``--fix`` writes."""
    old, new = (re.findall(rb"[^\n]*\n|[^\n]+", source.data) for source in (before, after))
    name = os.fsencode(shown(before.path))
    name += b"\t" if b" " in name else b""
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
