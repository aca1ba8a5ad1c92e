"""Probes for ``accel selftest`` that need Gaudi's own functions. Each returns what it saw, or None."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from accel_backends.limits import Limit


def _submodule(name: str) -> Any:
    return importlib.import_module(f"habana_frameworks.torch.{name}")


def step_closure() -> str:
    core, calls = _submodule("core"), []
    core.add_step_closure(lambda: calls.append(1))
    if calls:
        return "runs at once"
    core.mark_step()
    _submodule("hpu").synchronize()
    return "runs at mark_step" if calls else "never runs"


def _compiles(work: Callable[[], object], if_so: str, otherwise: str) -> str | None:
    hpu = _submodule("hpu")
    if not hasattr(hpu, "metric_global"):  # The simulator compiles nothing.
        return None
    hpu.synchronize()
    metric = hpu.metric_global("graph_compilation")
    before = dict(metric.stats())["TotalNumber"]
    work()
    return if_so if dict(metric.stats())["TotalNumber"] > before else otherwise


def unmarked_steps() -> str | None:
    weight = torch.ones(37, 41).to("hpu").requires_grad_()  # A shape that no other probe has compiled.
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def two_steps() -> None:
        for _ in range(2):
            weight.square().sum().backward()
            optimizer.step()

    return _compiles(two_steps, "run", "stay queued")


def dynamic_shape() -> str | None:
    def select(count: int) -> torch.Tensor:
        return torch.ones(43).to("hpu")[(torch.arange(43) < count).to("hpu")].exp().cpu()

    select(11)
    return _compiles(lambda: select(29), "compiles again", "reuses its graph")


def for_mode(lazy: bool) -> dict[Limit, Callable[[], str | None]]:
    if not lazy:  # Eager mode compiles every op, so the count of graphs shows nothing.
        return {Limit.STEP_CLOSURE: step_closure}
    return {Limit.STEP_CLOSURE: step_closure, Limit.UNMARKED_STEP: unmarked_steps, Limit.DYNAMIC_SHAPE: dynamic_shape}
