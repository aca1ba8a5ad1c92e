"""The records of JSON and JSON Lines files, each with its line."""

import collections
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from accel.errors import ArgumentError

_BETWEEN_VALUES: Any = re.compile("[ \t\n\ufeff\x1a]*")  # Joining files leaves byte-order marks and Ctrl-Z behind.
_BETWEEN_MEMBERS: Any = re.compile("[ \t\n,:]*")


class Value(NamedTuple):
    """A decoded JSON value, and where it starts: at ``offset`` in ``text``, which is on ``line`` of ``file``."""

    data: Any
    file: str
    line: int
    text: str
    offset: int

    def error(self, cause: str) -> ArgumentError:
        return ArgumentError(f"{self.file}, line {self.line}: {cause}")

    def members(self) -> list["Value"]:
        """A list's elements, or an object's keys and values in turn. json itself does not say where they start."""
        return list(_scan(self.file, self.line, self.text, start=self.offset + 1))


def read_records(files: list[tuple[Path, str]], field: str | None) -> Iterator[Value]:
    """The records of each (path, name for messages), in order."""
    for path, name in files:
        # Bad UTF-8 becomes lone surrogates, which Arrow refuses once their record's line is known.
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek()), "surrogateescape") as file:
            values = (value for line, text in enumerate(file, 1) for value in _scan(name, line, text, more=file.read))
            try:
                first_two = list(itertools.islice(values, 2))
                for value in itertools.chain(first_two, values):
                    yield from _records_in(value, field, alone=len(first_two) == 1)
            except UnicodeError as error:
                raise ArgumentError(f"{name} cannot be read ({error}). Check that it is whole.") from error


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise KeyError(collections.Counter(key for key, _ in pairs).most_common(1)[0][0])
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _scan(file: str, line: int, text: str, start: int = 0, more: Callable[[], str] = str) -> Iterator[Value]:
    """The values in ``text``, or from a ``start`` within brackets to their end. ``more`` reads the file's rest."""
    gap, closers = (_BETWEEN_MEMBERS, "]}") if start else (_BETWEEN_VALUES, "")
    end = start
    while (offset := gap.match(text, end).end()) < len(text) and text[offset] not in closers:
        line += text.count("\n", start, offset)
        start = offset
        place = Value(None, file, line, text, offset)
        try:
            data, end = _DECODER.raw_decode(text, offset)
        except KeyError as key:
            place.members()  # If an inner object repeats the key, this raises with that object's line.
            raise place.error(f"the key {key} appears twice. Remove one.") from None
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                if error.pos == len(text) and (rest := more()):  # The value spans lines.
                    text += rest
                    continue
                failed_line = line + text.count("\n", offset, error.pos)
                cause = f"{error.msg}: line {failed_line}, column {error.colno}, at {text[error.pos :][:20]!r}"
            raise place.error(f"this is not valid JSON ({cause}). Correct or remove it.") from None
        yield place._replace(data=data)


def _records_in(value: Value, field: str | None, alone: bool) -> list[Value]:
    """The records that a top-level value holds. ``alone`` says that it is its file's only one."""
    keys = list(value.data) if isinstance(value.data, dict) else []
    if field is not None:
        if field not in keys:
            raise value.error(f"there is no key {field!r} among {keys!r:.200}. Correct field=, or drop it.")
        value = value.members()[2 * keys.index(field) + 1]  # Keys and values alternate.
        if rows := _row_labels(value.data):
            return [value._replace(data={key: column[row] for key, column in value.data.items()}) for row in rows]
        if not isinstance(value.data, list):
            raise value.error(f"field= must name a list, or columns of equal length, not {value.data!r:.60}.")
    elif alone and keys and (other := _other_reading(value.data, value.file)):
        raise value.error(f"this may be one record, or {other}, or put the one record in [ ].")
    # With a list on each line, the turns of a conversation would pass for records.
    is_list = isinstance(value.data, list) and (alone or field is not None)
    records = value.members() if is_list else [value]
    bare = [record for record in records if not isinstance(record.data, dict)]
    if bare and not (is_list and len(bare) == len(records)):
        raise bare[0].error(f'a record must be an object such as {{"text": "..."}}, not {bare[0].data!r:.60}.')
    return [item._replace(data={"text": item.data}) for item in bare] or records  # datasets' own name for the column.


def _row_labels(data: Any) -> list[Any]:
    """What indexes the rows, if ``data`` holds columns: equally long lists, or pandas' objects keyed by row number."""
    columns: list[Any] = list(data.values()) if data and isinstance(data, dict) else [None]
    first = columns[0]
    if all(isinstance(column, list) and len(column) == len(first) for column in columns):
        return list(range(len(first)))
    same_keys = all(isinstance(column, dict) and column.keys() == first.keys() for column in columns)
    return list(first) if same_keys and all(map(str.isdecimal, first)) else []


def _other_reading(record: dict[str, Any], file: str) -> str | None:
    """A file's only object may be a whole table, which would load as one row."""
    only_objects = all(isinstance(item, dict) for item in record.values())
    has_rows = bool(_row_labels(record))
    if {".jsonl", ".ndjson"} & set(Path(file.lower()).suffixes) and not (only_objects and has_rows):
        return None
    for key, item in record.items():
        if isinstance(item, list) and item and isinstance(item[0], dict):
            return f"a wrapper. Pass field={key!r} to read that list"
    if only_objects or has_rows or {"columns", "data"} <= record.keys():
        return "a table of columns, as pandas writes by default. Write it with to_json(orient='records', lines=True)"
    return None
