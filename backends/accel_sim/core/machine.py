"""The simulated host: its cards, its limits, and this process's hold on a card."""

from __future__ import annotations

import builtins
import importlib
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from accel_sim.core import (
    autocast,
    compiler,
    config,
    coverage,
    hazards,
    library,
    optimizers,
    recompiles,
    recurrent,
    transfers,
)
from accel_sim.core.kinds import KINDS, STAND_IN_KINDS
from accel_sim.core.vendor import Refused, Rule, Silent, parse_release

_ANNOUNCED = "ACCEL_SIMULATE_ANNOUNCED"


class Machine:
    """A device that behaves like ``torch.cuda``, apart from its vendor's limits.

    A vendor that differs in other ways subclasses it. Its stand-in package makes the one instance, and calls
    ``install`` with its device module.
    """

    instance: Machine

    dispatch_key = "PrivateUse1"
    autocast_policies = autocast.DEFAULT
    compile_backends: tuple[str, ...] = ()  # The names that the vendor gives torch.compile.
    scalar_inputs = ""  # The aten ops whose Python numbers are inputs of a compiled graph, not constants in it.
    fused_optimizers: tuple[type, ...] = (torch.optim.Optimizer,)  # Those that the limits on fused=True concern.
    stand_in_kinds: tuple[str, ...] = ()  # Those of STAND_IN_KINDS that the stand-in enforces.
    host_type_generators = False  # Whether the device's generators are of the CPU's type.
    pools_memory = False  # Whether a process owns the card's memory, so that torch.accelerator's queries raise.
    pinning_takes_card = False

    def __init__(self, package: str) -> None:
        self.vendor, self.chip_name = config.chosen_chip()
        self.chip, self.device_type = self.vendor.chips[self.chip_name], self.vendor.device_type
        if self.vendor.package != package:
            raise ImportError(f"The simulated {package} cannot load while ACCEL_SIMULATE names a {self.chip.product}.")
        _refuse_other_devices()
        self.release = config.chosen_release(self.vendor)
        self.modes = self.vendor.read_modes(self.release)
        self.rules = self._rules_that_hold()
        self.cards, self.memory = config.cards(), config.memory_bytes(self.chip)
        self._queued: list[Callable[[], object]] = []
        self._held_cards: list[int] = []
        self._chosen_index = 0  # Under "second-index", the visible card that the process calls 0.

        # What answers each event of the native part. Any other event is the id of a limit.
        self.handlers: dict[str, Callable[[str], object]] = {
            "take": lambda detail: self.take(),
            "bad-index": lambda index: self._refuse_index(int(index)),
        }
        self.native = library.load(self.vendor, self._on_event)
        for limit, rule in self.rules.items():
            library.set_limit(self.native, limit, rule)
        self.settings = self.native.sim_settings().contents
        self.settings.memory, self.settings.device_count = self.memory, self.count_visible()
        for behaviour in ("host_type_generators", "pools_memory", "pinning_takes_card"):
            setattr(self.settings, behaviour, getattr(self, behaviour))
        hazards.pass_through.add(package.partition(".")[0])
        Machine.instance = self

    # Limits.

    def _rules_that_hold(self) -> dict[str, Rule]:
        mistakes = list(self.vendor.mistakes())
        for limit in STAND_IN_KINDS:
            if limit in self.vendor.limits and limit not in self.stand_in_kinds:
                mistakes.append(f"{limit!r} needs a stand-in package that enforces it")
        if mistakes:
            raise config.Refusal(f"in {self.vendor.title}'s table of limits, {'; '.join(mistakes)}.")
        rules: dict[str, Rule] = {}
        for limit in self.vendor.limits:
            for rule in self.vendor.rules(limit):
                if rule.holds(self.chip_name, self.modes, self.release):
                    rules.setdefault(limit, rule)
        return rules

    def has(self, limit: str) -> bool:
        return limit in self.rules

    def since(self, release: str) -> bool:
        """Whether the simulated release is this one or a later one."""
        return self.release >= (parse_release(release) or ())

    def enforce(self, limit: str, detail: str = "") -> None:
        """Raise if the card refuses, record a hazard if it is silent, and do nothing if it lacks the limit."""
        rule = self.rules.get(limit)
        if isinstance(rule, Refused):
            self.refuse(limit, detail)
        if isinstance(rule, Silent) and (hazard := KINDS[limit].hazard):
            hazards.report(hazard._replace(effect=self._fill(rule.effect or hazard.effect, detail)), detail)

    def refuse(self, limit: str, detail: str = "") -> NoReturn:
        """Raise, in the vendor's words if its table has any."""
        rule = self.rules.get(limit)
        rule = rule if isinstance(rule, Refused) else Refused()
        error = getattr(builtins, rule.error, torch.OutOfMemoryError)
        raise error(self._fill(rule.message or KINDS[limit].refusal or limit, detail))

    def _fill(self, text: str, detail: str) -> str:
        return text.replace("{title}", self.vendor.title).replace("{detail}", detail)

    def _on_event(self, event: str, detail: str) -> None:
        if handler := self.handlers.get(event):
            handler(detail)
        else:
            self.enforce(event, detail)

    # What a vendor may override.

    def count_visible(self) -> int:
        return len(self.visible_cards())

    def acquire(self) -> None:
        """Raise the vendor's error if the process cannot have a card."""
        self._held_cards = self.visible_cards()
        if not self._held_cards:
            self.refuse("missing-card", "no device is visible")

    def card_of(self, device: torch.device) -> str | None:
        """The physical card behind a device, if the process chose one."""
        return str(self._held_cards[self._chosen_index if self.has("second-index") else device.index])

    def check_mask_on_import(self) -> None:
        mask, local_rank = self.mask(), os.environ.get("LOCAL_RANK", "")
        if mask is not None and local_rank.isdigit() and int(local_rank) >= len(mask.split(",")):
            self.enforce("mask-too-short", f"{local_rank} has no card in {self.vendor.mask_variable}={mask}")

    def patch_torch(self) -> None:
        """What else importing the vendor's package does. It runs once the device exists."""
        torch.utils.generate_methods_for_privateuse1_backend(for_tensor=True, for_module=True, for_storage=True)

    def check_collective(self, name: str, tensors: Sequence[torch.Tensor], op: str | None) -> None:
        """Raise for whatever else the vendor's library refuses. The table of limits has had its say."""

    def reduction_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that a reduction really happens in, where no limit decides that."""
        return dtype

    # Starting.

    def install(self, module: types.ModuleType) -> None:
        """Give torch the device, with ``module`` as ``torch.<device type>``."""
        name = self.device_type
        self.check_mask_on_import()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch remarks on each kernel that replaces one of its own.
            self.claim_name(module)
            torch.ops.accel_sim.start()
            self.register_autocast()
            recurrent.register(self.dispatch_key)
            coverage.install(self)
            self.patch_torch()
            if torch.distributed.is_available():
                from accel_sim.core import groups

                self.register_collectives()
                groups.install(self)
        torch.set_autocast_dtype(name, torch.bfloat16 if self.has("autocast-default") else torch.float16)
        importlib.import_module("torch.utils.checkpoint").DefaultDeviceType.set_device_type(name)
        compiler.install(self)
        optimizers.install(self)
        recompiles.install(self)
        transfers.install(self)
        # Autograd's device threads would each start an OpenMP team to fight the main one, and hide the user's stack.
        torch._C._set_multithreading_enabled(False)
        # transformers would download kernels that are compiled for a real card.
        os.environ.setdefault("USE_HUB_KERNELS", "NO")
        vars(sys.modules[self.vendor.package])["__accel_simulated__"] = True
        self._announce()

    def claim_name(self, module: types.ModuleType) -> None:
        """Name torch's PrivateUse1 slot after the device."""
        name = self.device_type
        torch.utils.rename_privateuse1_backend(name)
        if torch.device(name) != torch.device("privateuseone"):
            oldest = config.release_text(self.vendor.oldest_torch or ())
            advice = f"Simulate it on torch {oldest} or later." if oldest else "Choose another device type."
            raise config.Refusal(f"torch {torch.__version__} keeps the name {name!r} for the real device. {advice}")
        torch._register_device_module(name, module)

    def register_autocast(self) -> None:
        autocast.register(self)

    def register_collectives(self) -> None:
        from accel_sim.core import collectives

        collectives.register(self)

    def _announce(self) -> None:
        parts = [f"{self.cards} x {self.chip.product}"]
        if self.release:
            parts.append(f"release {config.release_text(self.release)}")
        if self.modes:
            parts.append(f"{self.modes[0]} mode")
        if config.is_strict():
            parts.append("strict")
        notice = ", ".join(parts)
        if os.environ.get(_ANNOUNCED) != notice and os.environ.get("RANK", "0") in ("0", "-1", ""):
            print(f"accel simulator: {notice}. No real device is used.", file=sys.stderr, flush=True)
        os.environ[_ANNOUNCED] = notice  # Child processes stay quiet.

    # Cards. The device modules are built from what follows.

    def mask(self) -> str | None:
        return os.environ.get(self.vendor.mask_variable or "")

    def visible_cards(self) -> list[int]:
        mask = self.mask()
        if mask is None:
            return list(range(self.cards))
        if self.has("mask-range"):
            mask = re.split(r"[^0-9,]", mask)[0]
        cards: list[int] = []
        for entry in mask.split(","):
            ids = re.fullmatch(r" *([0-9]+)(?:-([0-9]+))? *", entry)
            if not ids or int(ids[2] or ids[1]) >= self.cards:
                break
            cards += range(int(ids[1]), int(ids[2] or ids[1]) + 1)
        return [] if self.has("mask-order") and cards != sorted(set(cards)) else cards

    def is_initialized(self) -> bool:
        return bool(self.native.sim_initialized()) and not self.in_bad_fork()

    def in_bad_fork(self) -> bool:
        return bool(self.native.sim_in_bad_fork())

    def device_count(self) -> int:
        if not self.native.sim_initialized():  # Until then, a script may still set the mask.
            self.settings.device_count = self.count_visible()
        return int(self.settings.device_count)

    def take(self) -> None:
        """Take hold of the cards, as the first use of the device does."""
        if self.in_bad_fork():
            self.refuse("fork", self.device_type.upper())
        if not self.native.sim_initialized():
            self.device_count()
            self.acquire()
            self.native.sim_set_initialized()
        while self._queued:
            self._queued.pop(0)()

    def when_initialized(self, call: Callable[[], object]) -> None:
        if self.is_initialized():
            call()
        else:
            self._queued.append(call)

    def current_device(self) -> int:
        self.take()
        return int(self.native.sim_current_device())

    def set_device(self, index: int) -> None:
        """Under "second-index" the first call chooses the process's one card, whose index is 0 from then on."""
        exists = index < self.device_count()
        if not self.has("second-index"):
            if exists:
                self.native.sim_set_device(index)  # Before the queued calls run.
            self.checked_index(index)
            return
        if not exists:
            self._refuse_missing(index)
        if not self.is_initialized():
            self._chosen_index = index
        self.checked_index(0 if index == self._chosen_index else index)

    def index_of(self, device: Any) -> int:
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type != self.device_type:
                raise ValueError(f"Expected a {self.device_type} device, but got: {device}")
            device = device.index
        return self.current_device() if device is None else int(device)

    def checked_index(self, device: Any) -> int:
        index = self.index_of(device)
        self.take()
        if not 0 <= index < (1 if self.has("second-index") else self.device_count()):
            self._refuse_index(index)
        return index

    def _refuse_index(self, index: int) -> NoReturn:
        self.enforce("second-index", str(index))
        self._refuse_missing(index)

    def _refuse_missing(self, index: int) -> NoReturn:
        self.refuse("missing-card", f"invalid device id {index}, with {self.device_count()} visible")

    def synchronize(self, device: Any = None) -> None:
        """Make the host wait for a card."""
        self.native.sim_synchronize(self.checked_index(device))

    def flush(self) -> None:
        """Launch the work that is queued, without waiting for it."""
        self.take()
        self.native.sim_flush()

    def usage(self, device: Any) -> library.Usage:
        if not self.is_initialized():
            return library.Usage()
        return self.native.sim_usage(self.checked_index(device)).contents

    def generator(self, index: int) -> torch.Generator:
        return torch.ops.accel_sim.default_generator(index)

    def generators(self) -> tuple[torch.Generator, ...]:
        return tuple(map(self.generator, range(self.device_count() if self.is_initialized() else 0)))

    def generator_index(self, device: Any) -> int:
        """Which generator holds the random state of ``device``."""
        index = self.index_of(device)
        if index:
            self.enforce("rng-index", str(index))
        return 0 if self.has("second-index") else self.checked_index(index)

    def autocast_dtypes(self) -> list[torch.dtype]:
        """torch turns autocast off, with a warning, when it is asked for any other."""
        return [torch.float16] if self.has("autocast-bfloat16") else [torch.float16, torch.bfloat16]


def _refuse_other_devices() -> None:
    if stack := config.real_stack():
        raise config.Refusal(
            f"{stack}, and the two cannot share a process. "
            "Unset ACCEL_SIMULATE, or simulate in an environment without it."
        )
    if (owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise config.Refusal(f"torch's slot for another device is taken by {owner}. Use an environment without it.")
