"""Keeping the keys of a state dict the same whether or not ``accel.compile`` wrapped the model.

It wraps on most devices, which adds ``_orig_mod.`` to every key, but not in Gaudi's lazy mode.
"""

import warnings
from typing import Any

from torch import nn

from accel.errors import AccelWarning

_PREFIX = "_orig_mod."
_MARK = "accel_compiled"


def register(wrapper: Any) -> None:
    """Let what ``torch.compile`` returned load keys with and without the prefix."""
    if isinstance(wrapper, nn.Module):
        wrapper.register_load_state_dict_pre_hook(_add_prefix)
        wrapper.register_state_dict_post_hook(_mark)


def _mark(wrapper: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_MARK] = prefix.replace("_checkpoint_wrapped_module.", "")  # That wrapper takes its name out of the keys.


def _add_prefix(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if not state and not prefix:  # With strict=False, this would pass in silence.
        message = (
            f"Nothing was loaded. accel.save() writes a compiled model's keys without {_PREFIX!r}, so a filter by the "
            "keys of its state_dict() drops them all. Filter by those of accel.unwrap_model(model)."
        )
        warnings.warn(message, AccelWarning, stacklevel=2)
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(prefix + _PREFIX)]:
        state[prefix + _PREFIX + key.removeprefix(prefix)] = state.pop(key)


def remove_prefix(state: dict[Any, Any]) -> None:
    """Give a state dict the keys of the uncompiled model.

    Keys from the user's own ``torch.compile`` are kept, since that wrapper could not load them otherwise.
    """
    metadata = getattr(state, "_metadata", None) or {}
    wrappers = [entry[_MARK] for entry in metadata.values() if isinstance(entry, dict) and _MARK in entry]
    wrappers.sort(key=len, reverse=True)  # Inner ones first, since their prefixes include the outer ones'.

    def plain(key: str) -> str:
        for prefix in wrappers:
            if key.startswith(prefix + _PREFIX):
                key = prefix + key.removeprefix(prefix + _PREFIX)
        return key

    if wrappers:
        items = [(plain(key) if isinstance(key, str) else key, value) for key, value in state.items()]
        state.clear()
        state.update(items)
        # The metadata holds each module's version under its name, and must suit a wrapped or a plain model.
        state._metadata = metadata | {plain(f"{name}.")[:-1]: entry for name, entry in metadata.items()}  # type: ignore[attr-defined]
