"""Keeping the keys of a state dict the same whether or not ``accel.compile`` wrapped the model.

It wraps on most devices, which adds ``_orig_mod.`` to every key, but not in Gaudi's lazy mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

_PREFIX = "_orig_mod."
_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def register(wrapper: Any) -> None:
    """Let what ``torch.compile`` returned load keys with and without the prefix."""
    if isinstance(wrapper, nn.Module):
        wrapper.register_load_state_dict_pre_hook(_add_prefix)
        _wrappers.add(wrapper)


def _add_prefix(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(prefix + _PREFIX)]:
        state[prefix + _PREFIX + key.removeprefix(prefix)] = state.pop(key)


def remove_prefix(state: dict[Any, Any]) -> None:
    """Give a state dict the keys of the uncompiled model.

    Keys from the user's own ``torch.compile`` are kept, since that wrapper could not load them otherwise.
    """
    prefixed = [key for key in state if isinstance(key, str) and _PREFIX in key]
    ours = {key for wrapper in _wrappers for key in _keys(wrapper)} if prefixed else set()
    renamed = {key: key.replace(_PREFIX, "") for key in prefixed if key[key.rindex(_PREFIX) :] in ours}
    if not renamed:
        return
    items = [(renamed.get(key, key), value) for key, value in state.items()]
    state.clear()
    state.update(items)
    if versions := getattr(state, "_metadata", None):  # Each module's version, by its name.
        by_plain_name = {f"{name}.".replace(_PREFIX, "")[:-1]: version for name, version in versions.items()}
        state._metadata = {**versions, **by_plain_name}  # type: ignore[attr-defined]


def _keys(wrapper: nn.Module) -> Iterable[str]:
    """Those of ``wrapper.state_dict()``, whose hooks may be collective, from their last prefix on."""
    for name, module in wrapper.named_modules(remove_duplicate=False):
        for key in (*module._parameters, *module._buffers, "_extra_state") if _PREFIX in f"{name}." else ():
            yield _PREFIX + f"{name}.{key}".rpartition(_PREFIX)[2]
