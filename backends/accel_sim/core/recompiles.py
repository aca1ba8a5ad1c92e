"""Deciding whether the graphs that a card compiles keep coming. native/graphs.h notices each new one."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import TYPE_CHECKING

from accel_sim.core import hazards
from accel_sim.core.kinds import KINDS
from accel_sim.core.policy import Place

if TYPE_CHECKING:
    from accel_sim.core.machine import Machine

MOST_GRAPHS = 20  # For one line. Fewer are taken for buckets.
_COUNTED = "<counted by accel_sim>"

new_graphs: collections.Counter[Place] = collections.Counter()
_shapes_seen: set[Hashable] = set()
_other_compilations = 0
_machine: Machine


def install(machine: Machine) -> None:
    global _machine
    _machine = machine
    machine.handlers["new-graph"] = _judge
    for op in machine.scalar_inputs.split():
        machine.native.sim_add_scalar_input(op.encode())
    hazards.on_new_run += [new_graphs.clear, _shapes_seen.clear, machine.native.sim_forget_graphs]


def compilations() -> int:
    """How many graphs the card would have compiled so far."""
    return int(_machine.native.sim_compilations()) + _other_compilations


def count_shapes(op: str, shapes: Hashable) -> None:
    """For an op of the vendor's own that is compiled once per shape."""
    if (op, shapes) not in _shapes_seen:
        _shapes_seen.add((op, shapes))
        count_new_graph(op)


def count_new_graph(op: str) -> None:
    global _other_compilations
    _other_compilations += 1
    _judge(op)


def _judge(op: str) -> None:
    # One call may need many graphs, such as one per layer or parameter. Only later calls show that they keep coming.
    if call := hazards.current_call():
        if _COUNTED in call.f_locals:
            _machine.native.sim_graph_unjudged()  # It may go on into another call, as in a loop that generates text.
            return
        call.f_locals[_COUNTED] = True
    blamed, hazard = hazards.blame(), KINDS["recompile"].hazard
    if blamed is None or hazard is None:
        return
    new_graphs[blamed.shown] += 1
    if new_graphs[blamed.shown] > MOST_GRAPHS:
        hazards.report(hazard._replace(effect=hazard.effect.replace("{title}", _machine.vendor.title)), op, blamed)
