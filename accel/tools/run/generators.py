"""``torch.cuda``'s seeds and random state. On the CPU, the device's generator is the host's."""

from collections.abc import Iterable
from typing import Any

import torch

from accel.tools.run import cards, journal
from accel.tools.run.callers import called_by_user
from accel.tools.run.devices import ADDRESSES_CARDS, ON_CPU, backend
from accel.tools.run.patching import Function, by_name, replace

_state_seeded_for_host: torch.Tensor | None = None


def _seeding_function(name: str) -> Function:
    owner = torch.default_generator if ON_CPU else backend.module
    return getattr(owner, name, None) or getattr(owner, name.removesuffix("_all"))


def _seed_host(original: Function, seed: int) -> torch.Generator:
    global _state_seeded_for_host
    generator = original(seed)
    _state_seeded_for_host = generator.get_state()
    return generator


def _manual_seed(name: str, seed: int) -> None:
    if ON_CPU:
        # A script that has just seeded the host alike on all ranks relies on that, and a loader's worker has no card.
        just_seeded = _state_seeded_for_host is not None and torch.equal(_state_seeded_for_host, torch.get_rng_state())
        if just_seeded or torch.utils.data.get_worker_info():
            if seed != torch.initial_seed():
                journal.record("A seed for the device alone -> left out, as the CPU has one generator")
            return
    _seeding_function(name)(int(seed))


def _get_state(device: Any = None) -> torch.Tensor:
    state = backend.get_rng_state(cards.card(device))
    return torch.get_rng_state() if state is None else state


def _set_state(new_state: torch.Tensor, device: Any = None) -> None:
    if new_state.shape != _get_state(device).shape:
        journal.refuse("A random state saved on another kind of device", "Seed the generators instead.")
    if ON_CPU:
        torch.set_rng_state(new_state)
    else:
        backend.set_rng_state(new_state.cpu(), cards.card(device))


def _own_cards() -> range:
    return range(backend.device_count() if ADDRESSES_CARDS else 1)


def _set_states(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        _set_state(state, index)


def _fork_rng(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = by_name(original, args, kwargs)
    if str(given.get("device_type") or "cuda") == "cuda" and called_by_user():
        journal.record("torch.random.fork_rng")
        asked = _own_cards() if given.get("devices") is None else given["devices"]
        given.update(devices=[] if ON_CPU else list(map(cards.backend_index, asked)), device_type=backend.name)
    return original(**given)


class DefaultGenerators:
    def __len__(self) -> int:
        return cards.device_count()

    def __getitem__(self, index: int) -> torch.Generator:
        if index >= len(self):
            raise IndexError(f"There is no device {index}.")
        if ON_CPU:
            return torch.default_generator
        own = cards.backend_index(index)  # First, since Ascend has no generators until a card is open.
        owner = backend.module if hasattr(backend.module, "default_generators") else backend.module.random
        return owner.default_generators[own]


FUNCTIONS: dict[str, Any] = {
    "manual_seed": lambda seed: _manual_seed("manual_seed", seed),
    "manual_seed_all": lambda seed: _manual_seed("manual_seed_all", seed),
    **{name: lambda name=name: _seeding_function(name)() for name in ("seed", "seed_all", "initial_seed")},
    "get_rng_state": _get_state,
    "set_rng_state": _set_state,
    "get_rng_state_all": lambda: list(map(_get_state, _own_cards())),
    "set_rng_state_all": _set_states,
}


def install() -> None:
    replace(torch.random, "fork_rng", _fork_rng)
    if ON_CPU:
        replace(torch, "manual_seed", _seed_host)
