"""How much of the live weights each update takes."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Schedule:
    start: int
    every: int

    def weights(self, step: int) -> list[float] | None:
        """One weight per track for the ``step``-th call of update(), or None if this call is skipped."""
        if step <= self.start:
            return [1.0] * self.tracks
        elapsed = step - self.start
        return None if elapsed % self.every else [1 - kept for kept in self.kept(elapsed - self.every, elapsed)]

    @property
    def tracks(self) -> int:
        return 1

    def kept(self, earlier: int, later: int) -> list[float]:
        """The share of each track's value at one step that is left at a later one."""
        raise NotImplementedError

    def identity(self) -> dict[str, object]:
        """What a checkpoint must have in common with this schedule for its averages to mean the same."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Exponential(Schedule):
    decay: float
    warmup: bool

    def kept(self, earlier: int, later: int) -> list[float]:
        if not self.warmup:
            return [self.decay ** (later - earlier)]
        return [math.prod(min(self.decay, (1 + step) / (10 + step)) for step in range(earlier + 1, later + 1))]

    def identity(self) -> dict[str, object]:
        return {"kind": "exponential"}


@dataclasses.dataclass(frozen=True)
class Power(Schedule):
    """Step t of T has a weight that grows as t ** exponent (Karras et al., 2024)."""

    exponents: tuple[float, ...]

    @property
    def tracks(self) -> int:
        return len(self.exponents)

    def kept(self, earlier: int, later: int) -> list[float]:
        return [(earlier / later) ** (exponent + 1) for exponent in self.exponents]

    def identity(self) -> dict[str, object]:
        exponents = [round(exponent, 9) for exponent in self.exponents]
        return {"kind": "power", "exponents": exponents, "start": self.start, "every": self.every}
