"""What rules produce: findings, and the edits that would fix them."""

import ast
from pathlib import Path
from typing import NamedTuple

DEVICE = "accel.get_device()"
DEVICE_TYPE = "accel.get_backend().name"
COLLECTIVES = "accel.get_backend().collectives"
PLACEHOLDER = "_kept_"


class Replace(NamedTuple):
    """Put ``code`` in place of an expression. ``PLACEHOLDER`` in it stands for ``kept``, a part of that expression."""

    node: ast.expr
    code: str
    kept: ast.expr | None = None


class Rename(NamedTuple):
    node: ast.Attribute
    name: str


class Argument(NamedTuple):
    """New code, or an argument that the call already has."""

    value: str | ast.expr
    keyword: str | None = None


class SetArguments(NamedTuple):
    node: ast.Call
    arguments: tuple[Argument, ...]


class Remove(NamedTuple):
    """Drop a statement or one name of an import, keeping its comments."""

    node: ast.stmt | ast.alias


Edit = Replace | Rename | SetArguments | Remove


class Fix(NamedTuple):
    """Edits that are made together, with the facts that ``Safety`` needs in order to judge them."""

    edits: tuple[Edit, ...]
    assumes_one_card: bool = False  # The new code means this process's card, where the old meant CUDA's current one.
    detects_devices: bool = False  # The new code may detect devices, where the old did not initialise CUDA.
    ignores_guard: bool = False  # It is worth making even in a branch that only CUDA takes.


class Match(NamedTuple):
    """What a rule says about a node.

    With an empty ``reason`` it is not reported. ``blocker`` says why ``fix`` must not be made here.
    """

    node: ast.AST
    code: str
    reason: str
    advice: str
    fix: Fix | None = None
    blocker: str | None = None


class Finding(NamedTuple):
    """A match that is reported. Lines and columns count from 1."""

    path: Path
    line: int
    column: int
    end_line: int
    end_column: int
    code: str
    reason: str
    advice: str
    fix: Fix | None = None
    blocker: str | None = None


class FileError(Exception):
    """One file cannot be read, parsed or rewritten. The others are still checked."""

    def __init__(self, reason: str, remedy: str, line: int = 1, column: int = 1) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.line, self.column = reason, remedy, line, column


def or_guard_it(advice: str, device_type: str = "cuda") -> str:
    """Finish advice with the way to keep one vendor's code."""
    return f'{advice}, or keep it under `if {DEVICE_TYPE} == "{device_type}":`.'
