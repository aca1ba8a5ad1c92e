"""Process groups, ranks, wrappers and collectives."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from accel.tools.check.findings import COLLECTIVES, Fix, Match, Replace
from accel.tools.check.guards import asks_accel
from accel.tools.check.rules.devices import brief, guard_match
from accel.tools.check.tree import Tree, argument, is_constant, last_name, unpacks
from accel.tools.check.usage import Role, compared_with, later_uses, usage_of, why_not_replaceable, words
from accel.tools.check.values import is_cpu, values_of

DATA_PARALLEL = (
    "torch.nn.DataParallel",
    "torch.nn.parallel.DataParallel",
    "torch.nn.parallel.data_parallel",
    "torch.nn.parallel.data_parallel.DataParallel",
)
_DDP = ("torch.nn.parallel.DistributedDataParallel", "torch.nn.parallel.distributed.DistributedDataParallel")
_LIBRARY = re.compile(r"(?:\w+:\w+,)*(?:\w+:)?([nh]ccl)(?:,\w+:\w+)*", re.IGNORECASE)
_NEW_GROUP_PARAMETERS = {"ranks", "timeout", "backend", "pg_options", None}
_INTEGERS = {"torch.int64", "torch.long", "torch.int32", "torch.int"}
_DOUBLES = {"torch.float64", "torch.double"}


def libraries(tree: Tree) -> Iterator[Match]:
    named = [(node, "nccl") for node in tree.uses("torch.distributed.Backend.NCCL")]
    named += [(node, node.value) for node in tree.strings if "ccl" in node.value[:40].lower()]
    for node, text in named:
        if node in tree.claimed or not (found := _LIBRARY.fullmatch(text)):
            continue
        usage, library = usage_of(tree, node), found[1].lower()
        if {"nccl", "hccl"} <= tree.texts_listed_with(node):
            continue
        if usage.role is Role.COMPARED:
            operands = compared_with(tree, usage.holder)
            about_backend = any("backend" in words(last_name(part)) for one in operands for part in ast.walk(one))
            if about_backend and library == "nccl" and not any(asks_accel(tree, one) for one in operands):
                yield guard_match(node, brief(usage.holder, "the comparison"))
        elif usage.role is Role.STORED and any(
            "backend" in words(name)
            for name in [usage.name, *(usage_of(tree, use).name for use in later_uses(tree, usage))]
        ):
            reason = f"{library} exists only {'with CUDA' if library == 'nccl' else 'on Gaudi and Ascend'}."
            replacement = f"Use `{COLLECTIVES}`, or start the group with `accel.init_distributed()`."
            if text == "nccl":
                fix = Fix((Replace(node, COLLECTIVES),), looks_earlier=True)
                yield Match(node, "AC201", reason, replacement, fix, why_not_replaceable(tree, node, usage))
            else:
                yield Match(node, "AC201", reason, replacement)


def _mentions_rank(node: ast.AST) -> bool:
    return any("rank" in words(last_name(part)) for part in ast.walk(node))


def _gives_rank(tree: Tree, count: ast.expr) -> bool:
    parent = tree.parents[count]
    if isinstance(parent, ast.BinOp) and isinstance(parent.op, (ast.Mod, ast.FloorDiv)):
        return parent.right is count and _mentions_rank(parent.left)
    if isinstance(parent, ast.Compare):
        return _mentions_rank(parent)
    return words(usage_of(tree, count).name)[-2:] == ["world", "size"]


def ranks_from_count(tree: Tree) -> Iterator[Match]:
    for call in tree.calls("torch.cuda.device_count"):
        if any(_gives_rank(tree, use) for use in [call, *later_uses(tree, usage_of(tree, call))]):
            tree.claim(call)
            reason = "Ranks are worked out from CUDA's count, which is 0 elsewhere and need not be the job's."
            replacement = (
                "Use `accel.local_rank()`, `accel.is_local_rank_0()` or `accel.world_size()`; "
                "to start a process for each card, `accel.device_count()`."
            )
            yield Match(call.func, "AC202", reason, replacement)


def _may_be_none(tree: Tree, node: ast.expr) -> bool:
    values = values_of(tree, node) if isinstance(node, ast.Name) else [node]
    branches = [part for one in values for part in ((one.body, one.orelse) if isinstance(one, ast.IfExp) else [one])]
    return any(is_constant(branch, None) for branch in branches)


def wrappers(tree: Tree) -> Iterator[Match]:
    for call in tree.calls(*_DDP):
        if (ids := argument(call, "device_ids", 1)) and not _may_be_none(tree, ids):
            reason = "DDP refuses `device_ids` on the CPU, and Gaudi refuses any index but 0."
            replacement = "Leave out `device_ids` and `output_device`, and move each batch to the device yourself."
            yield Match(ids, "AC203", reason, replacement)
    for call in tree.calls(*DATA_PARALLEL):
        reason = "DataParallel drives several cards from one process, which Gaudi and Ascend do not support."
        yield Match(call.func, "AC206", reason, "Use DistributedDataParallel, with one process for each card.")


def group_arguments(tree: Tree) -> Iterator[Match]:
    for call in tree.calls("torch.distributed.init_process_group"):
        if device := next((item for item in call.keywords if item.arg == "device_id"), None):
            reason = "Gaudi's `init_process_group` rejects `device_id`."
            yield Match(device, "AC204", reason, "Leave it out, or use `accel.init_distributed()`.")
        if argument(call, "backend", 0) is None and not unpacks(call):
            reason = "Gaudi's `init_process_group` requires a backend."
            yield Match(call.func, "AC204", reason, f"Pass `{COLLECTIVES}`, or use `accel.init_distributed()`.")
    for call in tree.calls("torch.distributed.new_group"):
        for item in call.keywords:
            if item.arg not in _NEW_GROUP_PARAMETERS:
                yield Match(item, "AC204", f"Gaudi's `new_group` rejects `{item.arg}`.", "Leave it out.")


def collectives(tree: Tree) -> Iterator[Match]:
    for name in ("AVG", "PREMUL_SUM", "BAND", "BOR", "BXOR"):
        for node in tree.attributes.get(name, ()):
            owner = (tree.resolve(node.value) or last_name(node.value)).rpartition(".")[2]
            if owner != "ReduceOp" or usage_of(tree, node).role in (Role.COMPARED, Role.TEXT):
                continue
            if name.startswith("B"):
                reason, replacement = f"Gaudi and Ascend refuse `ReduceOp.{name}`.", "For flags, use MIN or MAX."
            else:
                reason = f"Gaudi refuses `ReduceOp.{name}`."
                replacement = 'Use `x = accel.all_reduce(x, "mean")`, or SUM and then divide.'
            yield Match(node, "AC205", reason, replacement)
    for call in tree.calls("torch.distributed.recv", "torch.distributed.irecv"):
        if argument(call, "src", 1) is None and argument(call, "group_src") is None and not unpacks(call):
            yield Match(call.func, "AC205", "Gaudi and Ascend cannot receive from any rank.", "Pass `src=`.")
    for use in tree.uses("torch.distributed.all_gather_coalesced"):
        yield Match(use, "AC205", "Gaudi has no `all_gather_coalesced`.", "Call `all_gather` for each tensor.")
    if "set_force_sum_reduction_for_comms" not in tree.attributes:
        for call in tree.calls("torch.distributed.fsdp.fully_shard", "torch.distributed._composable.fsdp.fully_shard"):
            replacement = "Call `module.set_force_sum_reduction_for_comms(True)` on every module that you shard."
            yield Match(call.func, "AC205", "FSDP2 reduces with AVG, which Gaudi refuses.", replacement)


def reductions(tree: Tree) -> Iterator[Match]:
    for call in tree.calls("torch.distributed.all_reduce", "torch.distributed.reduce"):
        tensor = argument(call, "tensor", 0)
        made = values_of(tree, tensor) if isinstance(tensor, ast.Name) else [tensor]
        dtypes = {_device_dtype(tree, value) for value in made}
        if dtypes <= _INTEGERS and last_name(argument(call, "op", 1)) in ("", "SUM"):
            reason = "Gaudi sums integers as float32, so totals above 2**24 are silently rounded."
        elif dtypes <= _DOUBLES:
            reason = "Ascend refuses to reduce float64, and Gaudi rounds it to float32."
        else:
            continue
        yield Match(call.func, "AC208", reason, "Use `total = accel.all_reduce(value)`, which stays exact.")


def _device_dtype(tree: Tree, node: ast.expr | None) -> str | None:
    """The dtype that a tensor was made with, unless it was made for the host."""
    moved = False
    while isinstance(node, ast.Call):
        if dtype := argument(node, "dtype"):
            device = argument(node, "device")
            return tree.resolve(dtype) if moved or (device and not is_cpu(device)) else None
        if last_name(node) not in ("to", "cuda") or len(node.args) > 1:
            break
        node, moved = getattr(node.func, "value", None), True
    return None
