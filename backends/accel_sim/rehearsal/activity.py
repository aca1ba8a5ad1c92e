"""What makes a step slow: waits for the card, fallbacks to the host, recompiles, traffic and unfused attention."""

from __future__ import annotations

import collections
import dataclasses
import sys
import traceback
from collections import Counter

import torch._dynamo.utils

from accel_sim.core import coverage, recompiles
from accel_sim.rehearsal import native, record
from accel_sim.rehearsal.native import Op
from accel_sim.rehearsal.record import Where

_FUSED_ATTENTION = ["accel_sim::attention", "aten::_scaled_dot_product_flash_attention_for_cpu"]
_SHORTEST_SEQUENCE = 16  # A softmax over smaller squares is not taken for attention.


@dataclasses.dataclass
class Counts:
    waits: Counter[tuple[Where, str]] = dataclasses.field(default_factory=collections.Counter)  # And by which op.
    communicated: Counter[str] = dataclasses.field(default_factory=collections.Counter)  # Bytes, by collective.
    host_fallbacks: Counter[str] = dataclasses.field(default_factory=collections.Counter)  # By op.
    recompiles: Counter[str] = dataclasses.field(default_factory=collections.Counter)  # By line, where it is known.


_current = Counts()
_totals_before = Counts()
attention_routes: dict[str, Where] = {}


def count_bytes(collective: str, count: int) -> None:
    _current.communicated[collective] += count


def take_counts() -> Counts:
    """What has happened since the last call."""
    global _current, _totals_before
    graphs = collections.Counter({str(place): count for place, count in recompiles.new_graphs.items()})
    if not native.machine.compile_backends:  # Otherwise the simulator has counted them, with their lines.
        graphs[""] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    totals = Counts(host_fallbacks=coverage.host_fallbacks.copy(), recompiles=graphs)
    counts, _current = _current, Counts()
    counts.host_fallbacks = totals.host_fallbacks - _totals_before.host_fallbacks
    counts.recompiles = totals.recompiles - _totals_before.recompiles
    _totals_before = totals
    return counts


def has_compiled() -> bool:
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def _count_wait(op: str) -> None:
    _current.waits[record.here(), op.removeprefix("aten::")] += 1


def _on_attention(op: Op) -> None:
    is_fused = op.name in _FUSED_ATTENTION
    if any(record.module_of(frame) == "accel_sim.core.sdpa" for frame, _ in traceback.walk_stack(sys._getframe())):
        route = "SDPA, fused" if is_fused else "SDPA, unfused"
    elif is_fused:
        route = "fused kernel"
    elif len(op.shape) >= 3 and op.shape[-1] == op.shape[-2] >= _SHORTEST_SEQUENCE:
        route = "written out"
    else:
        return
    if route not in attention_routes:
        attention_routes[route] = record.here()


def install() -> None:
    native.on("wait", _count_wait)
    native.on("synchronize", lambda detail: _count_wait("synchronize"))
    native.library.sim_report_waits(True)
    native.watch([*_FUSED_ATTENTION, "aten::_softmax"], _on_attention)
