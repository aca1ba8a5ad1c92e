"""The contract that every backend fulfils."""

from __future__ import annotations

import glob
import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch


class AccelWarning(UserWarning):
    """Something works, but probably not as intended."""


class Verdict(NamedTuple):
    """Whether a backend can work in this process, and why.

    An unusable backend with a ``remedy`` is a problem worth a warning: its package or card is here. One without is
    simply absent. A usable one may carry a remedy too, when something about it looks wrong.
    """

    usable: bool
    reason: str
    remedy: str | None = None


class Backend:
    """One kind of device. The defaults suit any ``torch.<name>`` module that is shaped like ``torch.cuda``."""

    name: str  # torch's device type.
    collectives: str = "gloo"
    package: str | None = None  # The vendor's module, whose import creates torch.<name>.
    distribution: str | None = None
    device_nodes: tuple[str, ...] = ()  # Glob patterns that prove a card is there.
    visible_devices_variable: str | None = None
    setup_hint: str = "Install the vendor's driver and its package for this version of torch."
    placeholder_port: str | None = None  # What the vendor's import writes to an unset MASTER_PORT.
    one_process_per_device: bool = True
    uploads_from_pinned_memory: bool = False  # Whether only such a copy avoids waiting for the queued work.
    compiles_scalars: bool = False  # Whether each new value of a Python number in an op costs a new graph.
    destroy_group_at_exit: bool = False  # Whether the collective library needs destroy_process_group() to be called.

    def __repr__(self) -> str:
        return f"<{self.name} backend{' (simulated)' if self.simulated else ''}>"

    @property
    def module(self) -> Any:
        import torch

        return getattr(torch, self.name)

    @property
    def simulated(self) -> bool:
        return bool(self.package and vars(sys.modules.get(self.package, sys)).get("__accel_simulated__"))

    # Detection. Nothing in this group may take a device.

    def prepare_import(self) -> None:
        """Set any variable that the vendor's package needs in order to load. Must not import torch."""

    def probe(self, requested: bool) -> Verdict:
        """Load the vendor's package and count devices. ``requested`` means that there is no fallback."""
        if not self.is_installed():
            if self.card_is_present():
                return Verdict(False, f"a card is present but {self.package} is not installed", self.setup_hint)
            return Verdict(False, f"{self.package} is not installed")
        try:
            self.load()
            count = self.device_count()
        except Exception as error:  # Vendors raise AssertionError, OSError and bare Exception on import.
            cause = f"{type(error).__name__}: {error}"
            return Verdict(False, f"{self.package or self.name} failed to load ({cause})", self.setup_hint)
        return self.judge_count(count)

    def is_installed(self) -> bool:
        if self.package is None:
            return True
        root = self.package.partition(".")[0]
        return sys.modules.get(root) is not None or importlib.util.find_spec(root) is not None

    def card_is_present(self) -> bool:
        return any(glob.glob(pattern) for pattern in self.device_nodes)

    def load(self) -> None:
        if self.package:
            self.prepare_import()
            importlib.import_module(self.package)

    def device_count(self) -> int:
        return int(self.module.device_count())

    def visible_devices(self) -> list[str] | None:
        """The entries of the vendor's device mask, or None if it is unset."""
        mask = os.environ.get(self.visible_devices_variable or "")
        return None if mask is None else [entry for entry in mask.split(",") if entry]

    def judge_count(self, count: int) -> Verdict:
        listed = self.visible_devices()
        setting = f"{self.visible_devices_variable}={','.join(listed or [])!r}"
        found = f"{count} device{'' if count == 1 else 's'} visible"
        if listed is not None and count < len(listed):
            remedy = f"List only ids that exist in {self.visible_devices_variable}, or unset it."
            return Verdict(count > 0, f"{found}, but {setting} lists {len(listed)}", remedy)
        if count > 0:
            return Verdict(True, found)
        if listed == []:
            return Verdict(False, f"{setting} hides every device", f"Unset {self.visible_devices_variable}.")
        return Verdict(False, "its software loads but finds no device", self.setup_hint)

    def cpu_obstacle(self) -> str | None:
        """Why training on the CPU would fail in this process because of this vendor's package, with the remedy."""
        return None

    # The device.

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device(self.name, index)

    def bind(self, index: int, alone: bool) -> None:
        """Make card ``index`` this process's own. ``alone`` means that the job has no other process."""
        self.module.set_device(index)

    def override_choice(self, index: int) -> None:
        """Called before ``bind`` if the program asks for a card other than its own. Raise if it is too late."""

    def selected_index(self) -> int:
        """The card that the process is already using, or 0 if it uses none. Must not take one."""
        return int(self.module.current_device()) if getattr(self.module, "is_initialized", bool)() else 0

    def card_identity(self, device: torch.device) -> str:
        """A name that two processes of a node share only if their single visible card is the same one."""
        return ",".join(self.visible_devices() or [])

    def hardware_name(self, device: torch.device) -> str:
        return str(self.module.get_device_name(device))

    def synchronize(self, device: torch.device) -> None:
        self.module.synchronize(device)

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def memory_stats(self, device: torch.device) -> dict[str, int]:
        return {
            "allocated": self.module.memory_allocated(device),
            "peak": self.module.max_memory_allocated(device),
            "reserved": self.module.memory_reserved(device),
            "total": self.module.get_device_properties(device).total_memory,
        }

    # Precision and compilation. These are called after bind.

    def supports(self, dtype: torch.dtype) -> bool:
        """Whether the device computes in ``dtype`` at its full width. Being able to allocate it is not enough."""
        import torch

        if dtype is torch.bfloat16:
            return bool(getattr(self.module, "is_bf16_supported", bool)())
        ordinary = (torch.float32, torch.float16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
        return dtype in ordinary or dtype is torch.bool

    def preferred_dtype(self) -> torch.dtype:
        import torch

        return next(filter(self.supports, (torch.bfloat16, torch.float16)), torch.float32)

    def grad_scaler(self, **options: Any) -> Any:
        import torch

        return torch.amp.GradScaler(self.name, **options)

    def queues_work(self) -> bool:
        """Whether ops wait for ``mark_step``."""
        return False

    def mark_step(self) -> None:
        """End a graph, on devices that queue work until told to run it."""

    def compile_backend(self) -> str | None:
        """The ``torch.compile`` backend to use, or None where models must be left as they are."""
        return "inductor"

    def prepare_collectives(self, timeout: float) -> None:
        """Called just before the process group starts, with its timeout in seconds."""

    def reduces_exactly(self, dtype: torch.dtype) -> bool:
        """Whether the collective library sums and compares ``dtype`` without changing it."""
        import torch

        return dtype is torch.float32

    # Random numbers.

    def seed(self, seed: int) -> None:
        """Seed torch's host generator and the device's, without taking a device."""
        import torch

        torch.manual_seed(seed)

    def get_rng_state(self, device: torch.device) -> torch.Tensor | None:
        return self.module.get_rng_state(device)

    def set_rng_state(self, state: torch.Tensor, device: torch.device) -> None:
        self.module.set_rng_state(state, device)

    def make_deterministic(self) -> None:
        import torch

        torch.use_deterministic_algorithms(True)
