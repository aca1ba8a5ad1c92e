"""What the simulator does under each rule of docs/simulator.md, restated so that a real card can contradict it."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import torch

import accel
from accel.tools.selftest import probes

ERROR, WORKS = "raises RuntimeError", "works"
_NONE: Mapping[str, str] = MappingProxyType({})


class Isolated(NamedTuple):
    """A function of isolated.py. In its variables, {0} and {1} stand for the first cards that the user may use."""

    function: str
    variables: Mapping[str, str] = _NONE
    cards: int = 1
    processes: int = 1


class Rule(NamedTuple):
    name: str
    probe: Callable[[], str] | Isolated
    expected: str | None  # None where the rule does not apply.
    unless: Mapping[str, str | None] = _NONE  # What is expected instead, by trait of the device. The first match wins.
    collective: bool = False

    def expected_with(self, traits: set[str]) -> str | None:
        matches = (outcome for wanted, outcome in self.unless.items() if traits.issuperset(wanted.split("+")))
        return next(matches, self.expected)


class Vendor(NamedTuple):
    traits: Mapping[str, Callable[[], object]]
    rules: Mapping[str, list[Rule]]  # By how their row in docs/simulator.md begins.


def _reducing(op: str, dtype: torch.dtype, expected: str) -> Rule:
    name = f"reduce_{op.lower()}_{str(dtype).removeprefix('torch.')}"
    return Rule(name, partial(probes.reduce, op, dtype), expected, collective=True)


def _autocasting(**dtypes: str) -> list[Rule]:
    return [Rule(f"autocast_{op}", partial(probes.autocast_dtype, op), dtype) for op, dtype in dtypes.items()]


def _common(out_of_memory: str) -> dict[str, list[Rule]]:
    return {
        "Mixing host and device tensors in one op": [
            Rule("host_operand", probes.host_operand, ERROR, {"lazy": None}),
            Rule("host_scalar_and_index", probes.host_scalar_and_index, WORKS),
        ],
        "`.numpy()`": [Rule("numpy", probes.numpy, "raises TypeError")],
        "A host tensor in an `hccl`": [Rule("reduce_host_tensor", probes.reduce_host_tensor, ERROR, collective=True)],
        "A non-contiguous tensor": [
            Rule("reduce_transposed", probes.reduce_transposed, ERROR, collective=True),
            Rule("receive_from_anyone", probes.receive_from_anyone, ERROR, collective=True),
        ],
        "Device use in a process forked": [Rule("use_after_fork", Isolated("use_after_fork"), ERROR)],
        "Seeding or restoring only": [Rule("host_rng_state", probes.host_rng_state, "other draws")],
        "Exceeding the card's memory": [Rule("exceed_memory", Isolated("exceed_memory"), out_of_memory)],
    }


_SECOND_OF_TWO = {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}
_GAUDI = Vendor(
    traits={
        "lazy": lambda: importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy(),
        "gaudi1": lambda: accel.hardware_name().upper() == "GAUDI",
        "int64 on": lambda: os.environ.get("PT_ENABLE_INT64_SUPPORT", "").lower() in ("1", "true"),
        "int64 off": lambda: os.environ.get("PT_ENABLE_INT64_SUPPORT", "").lower() in ("0", "false"),
    },
    rules={
        **_common(f"{ERROR}: Allocation failed"),
        "A device index other than 0": [Rule("second_index", probes.second_index, ERROR)],
        "Complex tensors": [
            Rule("complex64", partial(probes.allocate, torch.complex64), f"{ERROR}: Complex datatype"),
            Rule("float16", partial(probes.allocate, torch.float16), WORKS, {"gaudi1": ERROR}),
            Rule("float8", partial(probes.allocate, torch.float8_e4m3fn), WORKS, {"gaudi1": ERROR}),
        ],
        "float64": [Rule("float64_width", probes.float64_width, "32 bits")],
        "int64 beyond 32 bits": [
            Rule(
                "int64_width",
                probes.int64_width,
                "64 bits",
                {"gaudi1": "32 bits", "int64 on": "64 bits", "int64 off": "32 bits", "lazy": "32 bits"},
            ),
            Rule(
                "int64_copy",
                probes.int64_copy,
                "64 bits",
                {
                    "gaudi1+lazy": ERROR,
                    "gaudi1": "32 bits",
                    "int64 on": "64 bits",
                    "lazy": ERROR,
                    "int64 off": "32 bits",
                },
            ),
        ],
        "Mixing host and device tensors in lazy": [
            Rule("lazy_host_operand", probes.host_operand, None, {"lazy": WORKS})
        ],
        "Two optimizer steps": [Rule("unmarked_steps", probes.unmarked_steps, None, {"lazy": "stay queued"})],
        "`add_step_closure`": [Rule("step_closure", probes.step_closure, "never runs", {"lazy": "runs at mark_step"})],
        "`nonzero`": [Rule("dynamic_shape", probes.dynamic_shape, "compiles again")],
        "`ReduceOp.AVG`": [
            _reducing("AVG", torch.float32, f"{ERROR}: Unsupported ReduceOp"),
            _reducing("BOR", torch.uint8, f"{ERROR}: Unsupported ReduceOp"),
            _reducing("SUM", torch.int16, ERROR),
        ],
        "Reducing int32 or int64": [
            Rule(f"reduce_large_{name}", partial(probes.reduce_large_integer, dtype), "rounded", collective=True)
            for name, dtype in (("int32", torch.int32), ("int64", torch.int64))
        ],
        "`init_process_group`": [
            Rule("group_device_id", partial(probes.start_group, backend=True, device_id=True), "raises TypeError"),
            Rule("group_no_backend", partial(probes.start_group, backend=False, device_id=False), "raises TypeError"),
        ],
        "`torch.compile`": [
            Rule("compile_inductor", partial(probes.compile_with, "inductor"), ERROR),
            Rule("compile_own_backend", partial(probes.compile_with, "hpu_backend"), WORKS, {"lazy": ERROR}),
        ],
        "`torch.Generator": [Rule("generator", probes.generator, ERROR)],
        "More ranks than": [
            Rule(
                "too_few_modules",
                Isolated("import_vendor", {"HABANA_VISIBLE_MODULES": "{0}", **_SECOND_OF_TWO}),
                "raises AssertionError",
            ),
            Rule(
                "missing_module",
                Isolated("use_device", {"HABANA_VISIBLE_MODULES": "99", "HLS_MODULE_ID": "99"}),
                f"{ERROR}: Device acquire failed",
            ),
        ],
        "Autocast": _autocasting(matmul="bfloat16", softmax="bfloat16", layer_norm="bfloat16", exp="float32"),
    },
)

_MASK = "ASCEND_RT_VISIBLE_DEVICES"
_ASCEND = Vendor(
    # A bare "910B" is a 910A. The second generation has a digit after the B.
    traits={"910a": lambda: re.fullmatch(r"Ascend910(Pro|Premium)?[AB]", accel.hardware_name())},
    rules={
        **_common("raises OutOfMemoryError"),
        "Tensors of two cards": [Rule("two_cards", Isolated("two_cards", cards=2), ERROR)],
        "Two ranks on one card": [Rule("share_a_card", Isolated("share_a_card", processes=2), ERROR)],
        "Computing in bf16": [
            Rule("bfloat16", partial(probes.compute_in, torch.bfloat16), WORKS, {"910a": ERROR}),
            Rule(
                "autocast_bfloat16",
                partial(probes.autocast_dtype, "matmul", torch.bfloat16),
                "bfloat16",
                {"910a": "float32"},
            ),
        ],
        "`channels_last`": [Rule("channels_last", probes.channels_last, ERROR)],
        "`.double()`": [Rule("double_cast", probes.double_cast, "float32")],
        "Reducing float64": [
            _reducing("SUM", torch.float64, f"{ERROR}: Unsupported data type"),
            _reducing("SUM", torch.complex64, WORKS),  # torch hands it over as pairs of reals.
            _reducing("SUM", torch.complex128, ERROR),
            _reducing("BOR", torch.int32, ERROR),
            _reducing("AVG", torch.int32, ERROR),
        ],
        "A fused optimizer": [
            Rule("fused_scaler", probes.fused_optimizer_with_scaler, "takes a step that overflowed", collective=True)
        ],
        f"`{_MASK}`": [
            Rule("descending_mask", Isolated("count_devices", {_MASK: "{1},{0}"}, cards=2), "0 visible"),
            Rule("mask_with_a_range", Isolated("count_devices", {_MASK: "{0}-{1}"}, cards=2), "1 visible"),
        ],
        "An optimizer step with": [Rule("step_with_no_card", Isolated("step_on_host", {_MASK: ""}), ERROR)],
        "Autocast": _autocasting(matmul="float16", softmax="float32", layer_norm="float32", bce=ERROR),
    },
)

VENDORS = {"hpu": _GAUDI, "npu": _ASCEND}


def for_this_device() -> list[tuple[Rule, str]]:
    """The rules that apply, each with what the simulator does. Collectives, which may spoil the group, come last."""
    vendor = VENDORS.get(accel.get_backend().name, Vendor({}, {}))
    traits = {name for name, holds in vendor.traits.items() if holds()}
    rules = sorted((rule for row in vendor.rules.values() for rule in row), key=lambda rule: rule.collective)
    return [(rule, expected) for rule in rules if (expected := rule.expected_with(traits)) is not None]
