"""``[tool.accel.check]`` in ``pyproject.toml``."""

import difflib
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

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
            self._spec = GitIgnoreSpec.from_lines(line[1:] if line.startswith("./") else line for line in lines)
        except ValueError as error:
            raise ArgumentError(f"{where} has a bad pattern ({error}). Write it as in .gitignore.") from error

    def matches(self, path: Path, folder: bool = False) -> bool | None:
        """True if the path is matched, False if a ``!`` pattern takes it back, and None if none applies."""
        if path == self._root or not path.is_relative_to(self._root):
            return None
        return self._spec.check_file(path.relative_to(self._root).as_posix() + ("/" if folder else "")).include


class Settings(NamedTuple):
    selected: frozenset[str]
    exclude: tuple[Patterns, ...]
    per_file_ignores: tuple[tuple[Patterns, frozenset[str]], ...]
    respect_gitignore: bool

    def codes_for(self, path: Path) -> frozenset[str]:
        ignored = [listed for patterns, listed in self.per_file_ignores if patterns.matches(path)]
        return self.selected.difference(*ignored)


class SettingsFinder:
    """A folder's settings are those of the nearest ``pyproject.toml`` that has the table. Options override them."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        codes.validate(options.select, "--select")
        codes.validate(options.extend_select, "--extend-select")
        codes.validate(options.ignore, "--ignore")
        self._exclude = Patterns(Path.cwd(), options.exclude, "--exclude")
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
        options = self._options
        select, extend, ignore = (_codes(table.get(key, []), f"{file}: {key}") for key in _KEYS[:3])
        from_file = codes.choose([*(select if "select" in table else codes.DEFAULT), *extend], ignore)
        start = frozenset() if options.select else from_file
        selected = codes.choose([*options.select, *options.extend_select], options.ignore, start)

        where = f"{file}: exclude"
        exclude = Patterns(file.parent, _strings(table.get("exclude", []), where), where)
        respect = table.get("respect-gitignore", True)
        if not isinstance(respect, bool):
            raise ArgumentError(f"{file}: respect-gitignore must be true or false, but is {respect!r}.")
        if options.respect_gitignore is not None:
            respect = options.respect_gitignore

        per_file, where = table.get("per-file-ignores", {}), f"{file}: per-file-ignores"
        if not isinstance(per_file, dict):
            raise ArgumentError(f'{where} must be a table such as {{ "tests/*" = ["AC1"] }}, but is {per_file!r}.')
        ignores = tuple(
            (Patterns(file.parent, [pattern], where), codes.choose(_codes(value, where)))
            for pattern, value in per_file.items()
        )
        return Settings(selected, (exclude, self._exclude), ignores, respect)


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
        table = table[key]
        if not isinstance(table, dict):
            raise ArgumentError(f"{file}: {key} must be a table, as in [tool.accel.check], but is {table!r}.")
    return table


def _strings(value: Any, where: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ArgumentError(f"{where} must be a list of strings, but is {value!r}.")
    return value


def _codes(value: Any, where: str) -> list[str]:
    return codes.validate(_strings(value, where), where)
