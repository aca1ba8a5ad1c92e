"""Seeding every generator, and saving and restoring them all."""

import contextlib
import hashlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from accel.device.binding import get_backend, get_device
from accel.errors import ArgumentError, StateError, require_int
from accel.launch import ranks

_FORMAT, _VERSION = "accel.rng", 1

# What set_seed was last given, and how many layers without a key have been initialised since.
_layers: dict[str, Any] = {"seed": None, "count": 0}


def derive_seed(*parts: int | str) -> int:
    """A 128-bit seed of its own for each tuple. With ``seed + rank``, run 1's rank 0 would repeat run 0's rank 1."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16], "little")


def set_seed(seed: int | None, *, per_rank: bool = False, deterministic: bool = False) -> None:
    """Seed Python, NumPy, torch and the device, without taking the device. Call it on every rank; none waits.

    Args:
        seed: From 0 to 2**64 - 1, and the same on every rank. None seeds nothing.
        per_rank: Give each rank streams of its own, for dropout and data. Layers from ``accel.nn`` still start
            equal on all ranks.
        deterministic: Turn on the vendor's deterministic algorithms. Ask for it before the first op.

    Raises:
        ArgumentError: ``seed`` is not such an integer.
    """
    if seed is not None:
        seed = require_int("seed", seed)
        if seed >= 2**64:
            raise ArgumentError(f"seed must be below 2**64, but is {seed}.")
        own = derive_seed("rank", seed, ranks.rank()) % 2**63 if per_rank else seed
        get_backend().seed(own)
        _seed_python_and_numpy(own)
        _layers.update(seed=seed, count=0)
    if deterministic:
        get_backend().make_deterministic()


def _seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    # Without the third word, a large seed would give NumPy the very numbers that it gives Python.
    np.random.seed(seed if seed < 2**32 else [seed % 2**32, seed >> 32, 1])


def seed_worker(worker_id: int) -> None:
    """A DataLoader ``worker_init_fn`` that seeds Python and NumPy from the worker's own torch seed, on any rank.

    Args:
        worker_id: Passed by the DataLoader, and not used.
    """
    _seed_python_and_numpy(torch.initial_seed())


def next_layer_stream(key: str | int | None) -> int:
    """The seed of one layer's weights: from its key, or else from its place in the order of construction."""
    if key is not None and not isinstance(key, str):
        key = require_int("key, unless it is a string,", key)
    if _layers["seed"] is None:  # Follow torch.manual_seed, as torch's own layers do.
        return derive_seed("torch", repr(key), *torch.randint(2**62, (2,), device="cpu").tolist())
    if key is not None:
        return derive_seed("key", _layers["seed"], key)
    _layers["count"] += 1
    return derive_seed("order", _layers["seed"], _layers["count"])


@contextlib.contextmanager
def host_stream(seed: int) -> Iterator[None]:
    """Seed the host's generators for a block, then put them back."""
    before, layers = _host_state(), dict(_layers)
    try:
        _layers["seed"] = None  # accel's initialisers, if called in the block, then follow this seed too.
        torch.default_generator.manual_seed(seed % 2**63)
        _seed_python_and_numpy(seed % 2**63)
        yield
    finally:
        _set_host_state(before)
        _layers.update(layers)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def _host_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "python": [version, list(words), gauss],
        "numpy": _plain(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
    }


def _set_host_state(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())


def get_rng_state() -> dict[str, Any]:
    """The state of this rank's generators. Every rank must save its own, but none waits for another.

    Returns:
        Data that ``torch.load(weights_only=True)`` accepts, for ``set_rng_state``.
    """
    backend = get_backend()
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "backend": backend.name,
        "rank": ranks.rank(),
        "world_size": ranks.world_size(),
        **_host_state(),
        "device": backend.get_rng_state(get_device()),
        "layers": dict(_layers),
    }


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Restore every generator, or none. Every rank restores its own, and none waits for another.

    Args:
        state: What ``get_rng_state()`` returned on this rank.

    Raises:
        StateError: The state is damaged, or comes from another backend, rank or world size.
    """
    current = get_rng_state()
    _check_belongs_here(state, current)
    try:
        _restore(state, current)
    except Exception as error:
        _restore(current, current)
        raise StateError(
            f"The RNG state is damaged ({type(error).__name__}: {error}). No generator was changed. "
            "Use another checkpoint, or call accel.set_seed() to go on with new streams."
        ) from error


def _check_belongs_here(state: Mapping[str, Any], current: dict[str, Any]) -> None:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise StateError(f"Expected what accel.get_rng_state() returns, but got another {type(state).__name__}.")
    if state.get("version") != _VERSION:
        raise StateError(f"The RNG state has format version {state.get('version')!r}, not {_VERSION}. Upgrade accel.")
    for field in ("backend", "world_size", "rank"):
        if state.get(field) != current[field]:
            raise StateError(
                f"The RNG state was saved with {field.replace('_', ' ')} {state.get(field)!r}, but here that is "
                f"{current[field]!r}. Every rank must save and restore its own state; after a change of backend or "
                "world size, call accel.set_seed() instead."
            )


def _restore(state: Mapping[str, Any], current: dict[str, Any]) -> None:
    # Generators accept shorter, legacy states, so a truncated one could pass.
    for field in ("torch", "device"):
        if current[field] is not None and state[field].shape != current[field].shape:
            raise ValueError(f"its {field} generator has {state[field].numel()} bytes, not {current[field].numel()}")
    seed, count = state["layers"]["seed"], state["layers"]["count"]
    _layers.update(seed=None if seed is None else require_int("seed", seed), count=require_int("count", count))
    _set_host_state(state)
    if current["device"] is not None:
        get_backend().set_rng_state(state["device"].cpu(), get_device())
