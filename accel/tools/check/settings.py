"""``[tool.accel.check]`` in ``pyproject.toml``."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from accel.errors import ArgumentError
from accel.tools.check import codes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = ("select", "extend-select", "ignore", "exclude", "per-file-ignores", "respect-gitignore")


class Patterns:
    """Patterns in the syntax of ``.gitignore``, relative to a folder."""

    def __init__(self, root: Path, lines: Iterable[str], where: str) -> None:
        self._root = root
        try:
            self._spec = GitIgnoreSpec.from_lines(
                line.removeprefix(".") if line[:2] == "./" else line for line in lines
            )
        except ValueError as error:
            raise ArgumentError(f"{where} has a bad pattern ({error}). Write it as in .gitignore.") from error

    def verdict(self, path: Path, folder: bool = False) -> bool | None:
        """True if the path is matched, False if a ``!`` pattern takes it back, and None if none applies."""
        if path == self._root or not path.is_relative_to(self._root):
            return None
        return self._spec.check_file(path.relative_to(self._root).as_posix() + ("/" if folder else "")).include


@dataclass(frozen=True)
class Overrides:
    """The command line's word, which beats any file's."""

    select: list[str] | None
    extend_select: list[str]
    ignore: list[str]
    exclude: Patterns
    respect_gitignore: bool | None


@dataclass(frozen=True)
class Settings:
    selected: frozenset[str]
    exclude: tuple[Patterns, ...]
    per_file_ignores: tuple[tuple[Patterns, frozenset[str]], ...]
    respect_gitignore: bool

    def codes_for(self, path: Path) -> frozenset[str]:
        return self.selected.difference(
            *(ignored for patterns, ignored in self.per_file_ignores if patterns.verdict(path))
        )


class SettingsFinder:
    """A folder's settings are those of the nearest ``pyproject.toml`` that has the table."""

    def __init__(self, overrides: Overrides) -> None:
        self._overrides = overrides
        self._known: dict[Path, Settings] = {}

    def of(self, folder: Path) -> Settings:
        if folder not in self._known:
            file = folder / "pyproject.toml"
            table = _read_table(file)
            inherits = table is None and folder.parent != folder
            self._known[folder] = self.of(folder.parent) if inherits else self._build(table or {}, file)
        return self._known[folder]

    def _build(self, table: dict[str, Any], file: Path) -> Settings:
        for key in table:
            if key not in _KEYS:
                close = difflib.get_close_matches(key, _KEYS, 1)
                advice = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(_KEYS)}."
                raise ArgumentError(f"{file}: [tool.accel.check] has no setting {key!r}. {advice}")
        lists = {key: _strings(table.get(key, []), f"{file}: {key}") for key in _KEYS[:4]}
        for key in _KEYS[:3]:
            codes.expand(lists[key], f"{file}: {key}")
        given = self._overrides
        chosen = [*(lists["select"] if "select" in table else codes.DEFAULT), *lists["extend-select"]]
        selected = codes.choose(chosen, lists["ignore"]) if given.select is None else frozenset()
        selected = codes.choose([*(given.select or ()), *given.extend_select], given.ignore, selected)

        per_file, respect = table.get("per-file-ignores", {}), table.get("respect-gitignore", True)
        where = f"{file}: per-file-ignores"
        if not isinstance(per_file, dict):
            raise ArgumentError(f'{where} must be a table such as {{ "tests/*" = ["AC1"] }}, but is {per_file!r}.')
        if not isinstance(respect, bool):
            raise ArgumentError(f"{file}: respect-gitignore must be true or false, but is {respect!r}.")
        ignores = tuple(
            (Patterns(file.parent, [pattern], where), codes.expand(_strings(value, where), where))
            for pattern, value in per_file.items()
        )
        exclude = Patterns(file.parent, lists["exclude"], f"{file}: exclude"), given.exclude
        return Settings(
            selected, exclude, ignores, respect if given.respect_gitignore is None else given.respect_gitignore
        )


def _read_table(file: Path) -> dict[str, Any] | None:
    try:
        table: Any = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{file} cannot be read: {error}. Correct it; it must be TOML in UTF-8.") from error
    for key in ("tool", "accel", "check"):
        if key not in table:
            if key == "check" and (stray := [name for name in table if name in _KEYS]):
                raise ArgumentError(f"{file}: {stray[0]} is under [tool.accel]. Move it to [tool.accel.check].")
            return None
        if not isinstance(table := table[key], dict):
            raise ArgumentError(f"{file}: {key} must be a table, as in [tool.accel.check], but is {table!r}.")
    return table


def _strings(value: Any, where: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ArgumentError(f"{where} must be a list of strings, but is {value!r}.")
    return value
