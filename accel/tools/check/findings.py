"""What rules produce: findings, and the edits that would fix them."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

DEVICE = "accel.get_device()"
DEVICE_TYPE = "accel.get_backend().name"
COLLECTIVES = "accel.get_backend().collectives"
KEEP = f'keep it under `if {DEVICE_TYPE} == "{{}}":`'
HOLE = "_kept_"


class Replace(NamedTuple):
    """Put ``code`` in place of an expression. ``HOLE`` in it stands for ``kept``, a part of that expression."""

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


@dataclass(frozen=True)
class Fix:
    edits: tuple[Edit, ...]
    # The new code means "this process's card" where the old meant "CUDA's current card".
    assumes_one_card: bool = False
    # The old code did not start CUDA, while the new code looks at the cards.
    looks_earlier: bool = False
    # It is worth making even in a branch that only CUDA takes.
    despite_guard: bool = False


@dataclass(frozen=True)
class Match:
    """A rule's verdict on a node. ``held`` says why a fix that the rule usually offers is missing."""

    node: ast.AST
    code: str
    reason: str
    replacement: str
    fix: Fix | None = None
    held: str | None = None


@dataclass(frozen=True)
class Finding:
    path: Path
    line: int
    column: int
    end_line: int
    end_column: int
    code: str
    reason: str
    replacement: str
    fix: Fix | None = None
    held: str | None = None


class FileError(Exception):
    """One file cannot be read, parsed or rewritten. The others are still checked."""

    def __init__(self, reason: str, remedy: str, line: int = 1, column: int = 1) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.line, self.column = reason, remedy, line, column
