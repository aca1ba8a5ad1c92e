"""Write docs/limits.md from the backends' declarations. A test fails if the page is out of date."""

from __future__ import annotations

import importlib
import inspect
from pathlib import Path

from accel_backends import Backend, Limit, Refused, Silent
from accel_backends.limits import Declaration
from accel_backends.registry import BUILT_IN

PAGE = Path(__file__).parent.parent / "docs" / "limits.md"
INTRODUCTION = """\
<!-- scripts/limit_tables.py writes this page from backends/accel_backends/*/limits.py. Edit those, then run it. -->

# Limits of each device

A limit is something that valid PyTorch code does, and that a device refuses or silently does otherwise.
[`accel check`](check.md) looks for them in your source, [`accel run`](run.md) works round some, the
[simulator](simulator.md) reproduces them, and [`accel selftest`](selftest.md) tries them on a card. `accel doctor`
lists the ids of those that hold on your machine.

An empty *Where* means every supported chip, release and mode. Of several rows for one id, the first that fits counts.
Where something is **unconfirmed**, the row gives the stricter reading. If accel cannot tell which release is installed,
it assumes that the limit holds.
"""


def outcome(declaration: Declaration) -> str:
    if isinstance(declaration, Refused):
        return f"`{declaration.error}`"
    if isinstance(declaration, Silent):
        return f"No error: {declaration.effect}"
    return "Unsupported, with no stated outcome"


def section(backend: Backend) -> str:
    module = importlib.import_module(f"{type(backend).__module__.rpartition('.')[0]}.limits")
    about = (inspect.getdoc(module) or "").replace("``", "`")
    lines = [f"## {backend.title[0].upper()}{backend.title[1:]}", "", about, ""]
    lines += ["| Id | Doing this | Gives | Where | Source |", "|---|---|---|---|---|"]
    for limit in Limit:
        for declaration in backend.declarations(limit):
            source = declaration.source
            if declaration.unconfirmed:
                source += f". **Unconfirmed:** {declaration.unconfirmed}."
            cells = (f"`{limit.id}`", limit.action, outcome(declaration), declaration.conditions(), source)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    return "\n".join([INTRODUCTION, *(section(kind()) for kind in BUILT_IN)])


if __name__ == "__main__":
    PAGE.write_text(page())
