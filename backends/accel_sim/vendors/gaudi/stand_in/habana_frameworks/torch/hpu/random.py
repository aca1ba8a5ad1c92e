"""One generator per process, of the CPU's type, which hands each random op a seed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from accel_sim.vendors.gaudi.machine import machine
from habana_frameworks.torch.hpu import _philox

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

default_generators = [machine.generator(0)]

if machine.since("1.22"):  # Unconfirmed: perhaps in 1.21.
    __all__ += ["set_rng_ctx", "unset_rng_ctx"]
    set_rng_ctx, unset_rng_ctx = _philox.set_rng_ctx, _philox.unset_rng_ctx


def _generator(device: Any) -> torch.Generator:
    return default_generators[machine.generator_index(device)]


def get_rng_state(device: Any = "hpu") -> torch.Tensor:
    generator = _generator(device)
    return _philox.get_state(generator) if _philox.is_set() else generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = "hpu") -> None:
    if _philox.is_set():
        _philox.set_state(_generator(device), new_state)
    else:
        _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(0)]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    states = list(new_states)
    if len(states) != 1:
        raise RuntimeError(f"A Gaudi process has one random state, but set_rng_state_all was given {len(states)}.")
    set_rng_state(states[0], 0)


def manual_seed(seed: int) -> torch.Generator:
    return _generator(0).manual_seed(int(seed))


def seed() -> int:
    return _generator(0).seed()


def initial_seed() -> int:
    return _generator(0).initial_seed()


manual_seed_all, seed_all = manual_seed, seed
