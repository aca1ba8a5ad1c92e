"""The hazards ``host-fallback`` and ``unsupported-dtype``, for the calls that native/coverage.h reports."""

from __future__ import annotations

import collections
import functools
import re
import sys
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING, NamedTuple

import torch

from accel_sim.core import hazards, op_advice
from accel_sim.core.kinds import Hazard
from accel_sim.core.op_table import DTYPES

if TYPE_CHECKING:
    from accel_sim.core.coverage import Coverage
    from accel_sim.core.machine import Machine

_REMEMBERED_NODES = 100_000  # Far more than one step's graph has. An older node is blamed on backward()'s line.
# These stand between the op and this module.
_MESSENGERS = (__name__, "accel_sim.core.coverage", "accel_sim.core.machine", "accel_sim.core.library")
_ROUND_TRIP = "so the call waits for the card, and its tensors go to the CPU and back"


class _Site(NamedTuple):
    """A place in the program that reaches a kernel."""

    called: str  # The op that the program called there.
    blamed: hazards.Blame | None
    is_stand_in: bool  # Whether the simulator made the call, in place of one of the vendor's kernels.
    whole: str | None  # An op in progress that the vendor implements itself, so that the card sees none of its parts.


def _caller() -> FrameType | None:
    """The innermost Python frame that led to the op."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in _MESSENGERS:
        frame = frame.f_back
    return frame


@functools.cache
def _ops_by_symbol() -> dict[str, str]:
    """C++ spells ``add.Tensor`` as ``add_Tensor``."""
    ops = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    return {op.replace(".", "_"): op for op in ops}


@functools.cache
def _is_differentiated_in_parts(op: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "CompositeImplicitAutograd")


def _read_options(text: str, dtype: str) -> dict[str, str]:
    pairs = (option.partition("=") for option in text.split(";"))
    return {name: value for name, _, value in pairs} | {"dtype": dtype}


def _plain_name(op: str) -> str:
    name = op.partition(".")[0]
    return re.sub(r"^(linalg|fft|special)_", r"\1.", name)


def _forward_name(node: str) -> str:
    """From ``GridSampler2DBackward0`` to ``grid_sampler_2d``."""
    words = re.findall(r"[0-9]D|[A-Z][a-z]*[0-9]*?(?=[0-9]D|[A-Z]|$)", re.sub(r"Backward[0-9]*$", "", node))
    return "_".join(words).lower() or node


class Judge:
    """Holds each reported call against the vendor's table. A call from a known place costs a few microseconds."""

    def __init__(self, machine: Machine, coverage: Coverage, fallbacks: collections.Counter[str]) -> None:
        self._machine, self._coverage, self._table, self._fallbacks = machine, coverage, coverage.table, fallbacks
        self._our_packages = ("accel_sim", machine.vendor.package.partition(".")[0])
        self._sites: dict[tuple[object, ...], _Site] = {}
        # By its id, whether some code is the user's. Holding the code keeps that id from being reused.
        self._codes: dict[int, tuple[bool, CodeType]] = {}
        self._origins: collections.OrderedDict[int, _Site] = collections.OrderedDict()  # By autograd's node number.
        self._reported: set[tuple[object, ...]] = set()
        self._warnings = dict(coverage.warnings)  # Those not printed yet.

    def forget(self) -> None:
        self._reported.clear()

    def on_kernel(self, detail: str) -> None:
        """Takes the ops in progress if they were asked for, the autograd node or -1, the op, its dtype and options."""
        symbols, node, name, dtype_number, options = detail.split("|", 4)
        op, caller = name.removeprefix("aten::"), _caller()
        key = (op, *self._position(caller))
        site = self._sites.get(key)
        if site is None:
            if not symbols:
                return self._machine.native.sim_ask_for_callers()
            known = _ops_by_symbol()
            in_progress = [op, *(known[each] for each in symbols.split() if each in known)]
            site = self._sites[key] = self._site(in_progress, caller)
        if node != "-1":
            self._origins[int(node)] = site
            if len(self._origins) > _REMEMBERED_NODES:
                self._origins.popitem(last=False)
        dtype = DTYPES[int(dtype_number)] if int(dtype_number) < len(DTYPES) else ""
        if (condition := self._coverage.only_if.get(op)) and not condition(_read_options(options, dtype)):
            return
        in_backward = caller is not None and caller.f_globals.get("__name__", "").startswith("torch.autograd")
        self._judge(op, dtype, self._in_backward(site) if in_backward else site)

    def on_python_kernel(self, op: str) -> None:
        self._judge(op, "", self._site([op], _caller()))

    def _position(self, frame: FrameType | None) -> list[int]:
        """Identifies the stack up to the user's innermost frame. No frame beyond that changes who is blamed."""
        position: list[int] = []
        while frame is not None:
            code = frame.f_code
            position += (id(code), frame.f_lasti)
            if id(code) not in self._codes:
                self._codes[id(code)] = hazards.is_user_frame(frame), code
            frame = None if self._codes[id(code)][0] else frame.f_back
        return position

    def _site(self, in_progress: Sequence[str], frame: FrameType | None) -> _Site:
        frames = [each for each, _ in traceback.walk_stack(frame)] if frame else []
        modules = (str(each.f_globals.get("__name__")) for each in frames)
        # A rehearsal wraps calls such as backward(), and only hands them on.
        packages = (name.partition(".")[0] for name in modules if not name.startswith("accel_sim.rehearsal."))
        caller = next((package for package in packages if package != "torch"), "")
        whole = next((op for op in reversed(in_progress) if op in self._table.whole), None)
        is_stand_in = caller in self._our_packages or "native_dropout" in in_progress  # native/kernels.h has that one.
        return _Site(_plain_name(in_progress[-1]), hazards.blame(), is_stand_in, whole)

    def _in_backward(self, site: _Site) -> _Site:
        node = torch._C._current_autograd_node()
        if node is None:
            return site
        origin = self._origins.get(node._sequence_nr()) or site._replace(called=_forward_name(node.name()))
        # If torch has no derivative for the forward op, the vendor has its own.
        has_own_backward = origin.whole is not None and _is_differentiated_in_parts(origin.whole)
        return origin._replace(
            called=f"backward of {origin.called}", whole=origin.whole if has_own_backward else site.whole
        )

    def _judge(self, op: str, dtype: str, site: _Site) -> None:
        if site.is_stand_in:
            return
        op = site.whole or op
        if op in self._table.host:
            self._count(self._table.host[op])
            dtype = ""
        elif dtype not in self._table.rejects.get(op, ()):
            return
        elif self._coverage.rejection == "host":
            self._count(op)
        elif self._coverage.rejection == "error":
            error = self._unsupported_dtype(op, dtype)
            raise NotImplementedError(f'"{site.called}" not implemented for {dtype}. {error.effect} {error.fix}')
        if site.blamed and (op, dtype, site) not in self._reported:
            hazard = self._unsupported_dtype(op, dtype) if dtype else self._host_fallback(op)
            hazards.report(hazard, site.called, site.blamed)
            self._reported.add((op, dtype, site))  # Not reached if it raised, so it raises every time.

    def _count(self, op: str) -> None:
        self._fallbacks[f"aten::{op}"] += 1
        if warning := self._warnings.pop(op, None):
            print(warning, file=sys.stderr, flush=True)

    def _host_fallback(self, op: str) -> Hazard:
        effect = f"{self._table.release} has no kernel for {self._table.host[op]}, {_ROUND_TRIP}."
        if note := self._coverage.notes.get(op):
            effect += f" {note}"
        return Hazard("host-fallback", effect, op_advice.way_round(op), advisory=True)

    def _unsupported_dtype(self, op: str, dtype: str) -> Hazard:
        outcome = {"host": f", {_ROUND_TRIP}", "probable error": ", so expect an error on the card", "error": ""}
        effect = f"{self._table.dtype_release} lists no {dtype} kernel for {op}{outcome[self._coverage.rejection]}."
        fix = op_advice.other_dtype(dtype, self._table.rejects[op])
        return Hazard("unsupported-dtype", effect, fix, advisory=True)
