"""Rebuilding nested containers with their tensors replaced."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def map_leaves(value: Any, kinds: tuple[type, ...], convert: Callable[[Any], Any]) -> Any:
    """Convert instances of ``kinds`` in mappings, lists, tuples and dataclasses, keeping each container's type."""
    converted = 0

    def visit(value: Any) -> Any:
        nonlocal converted
        if isinstance(value, kinds):
            converted += 1
            return convert(value)
        if isinstance(value, Mapping):
            before = converted
            items = {key: visit(item) for key, item in value.items()}
            # Rebuild a mapping that is no dict only if it changed: a configuration object may be read-only.
            return _with_items(value, items) if converted > before or isinstance(value, dict) else value
        if isinstance(value, (list, tuple)):
            build = getattr(type(value), "_make", type(value))  # A named tuple is built by _make.
            return build([visit(item) for item in value])
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            # A field with init=False may not have been set yet.
            names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
            return _with_fields(value, {name: visit(getattr(value, name)) for name in names})
        return value

    return visit(value)


def _with_fields(record: Any, fields: dict[str, Any]) -> Any:
    try:
        rebuilt = copy.copy(record)
    except AttributeError:  # Copying a frozen dataclass with slots reads every field, set or not.
        rebuilt = object.__new__(type(record))
    for name, item in fields.items():
        object.__setattr__(rebuilt, name, item)
    return rebuilt


def _with_items(mapping: Any, items: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(items)
    rebuilt = copy.copy(mapping)
    if not isinstance(mapping, dict) and not hasattr(type(mapping), "__copy__"):
        # A class that wraps a dict shares it with its shallow copy, so the caller's tensors would be replaced.
        attributes = getattr(rebuilt, "__dict__", {})
        attributes.update({name: copy.copy(item) for name, item in attributes.items() if isinstance(item, dict)})
    for key, item in items.items():
        rebuilt[key] = item
    return rebuilt
