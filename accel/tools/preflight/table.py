"""The reports as text: one table with the chips side by side, and then each finding with its line and remedy."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator

from accel.tools.preflight.report import ASSUMPTIONS, Finding, Report, size_text

_WIDTH = 120
_MOST_WAITS_SHOWN = 5
_ANSWERS = {True: "yes", False: "NO", None: "cannot tell"}


def _runs(report: Report) -> str:
    if report.runs:
        return f"yes, {report.steps} step{'' if report.steps == 1 else 's'}"
    place = report.stopped.place if report.stopped else ""
    return _ANSWERS[report.runs] + (f": {place.rpartition('/')[2]}" if place else "")


def _peak(report: Report) -> str:
    if not report.peak_bytes or report.capacity_bytes is None:
        return "-"
    return f"{'' if report.runs else 'over '}{size_text(report.peak_bytes)} of {size_text(report.capacity_bytes)}"


def _part(role: str) -> Callable[[Report], str]:
    return lambda report: size_text(report.memory[role]) if report.peak_bytes else "-"


def _per_step(field: str, text: Callable[[int], str] = str) -> Callable[[Report], str]:
    return lambda report: text(getattr(report.per_step, field)) if report.per_step else "-"


def _steering(report: Report) -> str:
    kinds = dict.fromkeys(finding.id for finding in report.invented if finding.id not in ("read", "too-large"))
    return ", ".join(kinds) or ("nothing seen" if report.peak_bytes else "-")


_ROWS: dict[str, Callable[[Report], str]] = {
    "": lambda report: report.chip,
    "Card": lambda report: report.product or "-",
    "Ranks": lambda report: str(report.ranks) if report.product else "-",
    "Start it with": lambda report: report.launch,
    "Runs": _runs,
    "Fits": lambda report: _ANSWERS[report.fits],
    "Peak memory": _peak,
    "  weights": _part("weights"),
    "  gradients": _part("gradients"),
    "  optimizer state": _part("optimizer_state"),
    "  activations": _part("activations"),
    "  buffers, temporaries": _part("other"),
    "Host fallbacks / step": _per_step("host_fallbacks"),
    "Recompiles / step": _per_step("recompiles"),
    "Waits / step": _per_step("waits"),
    "Communicated / step": _per_step("communicated_bytes", size_text),
    "Attention": lambda report: "; ".join(report.attention) or "-",
    "Hazards": lambda report: str(len(report.hazards)) if report.product else "-",
    "Rests on invented values": _steering,
}


def _table(reports: list[Report]) -> Iterator[str]:
    rows = [[title, *map(cell, reports)] for title, cell in _ROWS.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _wrapped(text: str, indent: int) -> str:
    margins = {"initial_indent": " " * indent, "subsequent_indent": " " * (indent + 2)}
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False, **margins)  # type: ignore[arg-type]


def _section(title: str, reports: list[Report], findings_of: Callable[[Report], list[Finding]]) -> Iterator[str]:
    """A finding that several chips share is given once."""
    chips: dict[Finding, list[str]] = {}
    for report in reports:
        for finding in findings_of(report):
            chips.setdefault(finding, []).append(report.chip)
    if chips:
        yield f"\n{title}"
    for finding, names in chips.items():
        scope = f" [{', '.join(names)}]" if len(names) < len(reports) else ""
        kind = "" if finding.id == "skipped-save" else f"{finding.id}: "
        yield _wrapped(f"{finding.place + ': ' if finding.place else ''}{kind}{finding.what}{scope}", 2)
        if finding.fix:
            yield _wrapped(f"Fix: {finding.fix}", 4)


def _most_frequent_waits(report: Report) -> list[Finding]:
    waits = [finding for finding in report.findings if finding.id == "wait"]
    if len(waits) > _MOST_WAITS_SHOWN:
        waits[_MOST_WAITS_SHOWN:] = [Finding("wait", "", "It waits at more lines too, which --json lists.", "")]
    return waits


def render(reports: list[Report]) -> str:
    lines = list(_table(reports))
    lines += _section("Stopped", reports, lambda report: [report.stopped] if report.stopped else [])
    for text in dict.fromkeys(report.traceback for report in reports if report.traceback and not report.runs):
        chips = ", ".join(report.chip for report in reports if report.traceback == text)
        lines += [f"\n  On {chips}:", textwrap.indent(text.rstrip(), "    ")]
    lines += _section("Hazards", reports, lambda report: report.hazards)
    lines += _section("Findings", reports, lambda report: [each for each in report.findings if each.id != "wait"])
    lines += _section("Waits", reports, _most_frequent_waits)
    lines += _section("Invented values", reports, lambda report: report.invented)
    lines += _section("Skipped, so that no checkpoint changes", reports, lambda report: report.skipped_saves)
    lines += ["\nWhat this rests on", *(_wrapped(assumption, 2) for assumption in ASSUMPTIONS)]
    return "\n".join(lines)
