"""The context in which DTensor reads and writes the random state as a seed and an offset (py/hpu/random.py)."""

from __future__ import annotations

import hashlib
import threading

import torch

_lock = threading.Lock()
_owner: int | None = None
_state: torch.Tensor | None = None


def _check_name(rng_ctx: str) -> None:
    if rng_ctx != "philox":
        raise ValueError(f"Gaudi has no RNG context {rng_ctx!r}. The only one is 'philox'.")


def set_rng_ctx(rng_ctx: str = "philox") -> None:
    global _owner
    _check_name(rng_ctx)
    if _owner == threading.get_ident():
        raise RuntimeError("On a card, a second set_rng_ctx() in one thread blocks. Call unset_rng_ctx() in between.")
    _lock.acquire()
    _owner = threading.get_ident()


def unset_rng_ctx(rng_ctx: str = "philox") -> None:
    global _owner
    _check_name(rng_ctx)
    if is_set():
        _owner = None
        _lock.release()


def is_set() -> bool:
    return _lock.locked()


def get_state(generator: torch.Generator) -> torch.Tensor:
    """16 bytes on the card. As there, the seed is read once, and later calls of manual_seed do not reach it."""
    global _state
    if _state is None:
        seed_and_offset = generator.initial_seed().to_bytes(16, "little")
        _state = torch.tensor(list(seed_and_offset), dtype=torch.uint8, device="hpu")
    return _state


def set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    """The generator has no offset, so it is seeded from both halves."""
    get_state(generator).copy_(state)
    generator.manual_seed(int.from_bytes(hashlib.sha256(bytes(state.tolist())).digest()[:8], "little"))
