"""``torch.cuda`` and the vendors' modules that mirror it."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator

from accel.tools.check.findings import DEVICE, DEVICE_TYPE, KEEP, Argument, Fix, Match, Replace, SetArguments
from accel.tools.check.rules.devices import HARDWARE, VENDOR_CODES, guard_match
from accel.tools.check.tree import Tree, last_name, text_of, unpacks
from accel.tools.check.usage import Role, usage_of

_MODULES = {
    "torch.cuda": "cuda",
    "torch.hpu": "hpu",
    "habana_frameworks": "hpu",
    "torch.npu": "npu",
    "torch_npu": "npu",
}
# What, called with no arguments, gives the same on CUDA.
_SAME = {
    "synchronize": "accel.synchronize()",
    "empty_cache": "accel.empty_cache()",
    "get_device_name": "accel.hardware_name()",
    "memory_allocated": 'accel.memory_stats()["allocated"]',
    "max_memory_allocated": 'accel.memory_stats()["peak"]',
    "memory_reserved": 'accel.memory_stats()["reserved"]',
}
_MEMORY = "Use `accel.memory_stats()`, which has `allocated`, `peak`, `reserved` and `total`"
_ADVICE = {
    **{name: f"Use `{code}`" for name, code in _SAME.items()},
    **dict.fromkeys(("memory_stats", "memory_summary", "mem_get_info", "memory_cached"), _MEMORY),
    **dict.fromkeys(("max_memory_reserved", "max_memory_cached"), _MEMORY),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), "Use `accel.set_seed(seed)`"),
    **dict.fromkeys(("get_rng_state", "get_rng_state_all"), "Use `accel.get_rng_state()`"),
    **dict.fromkeys(("set_rng_state", "set_rng_state_all"), "Use `accel.set_rng_state(state)`"),
    **dict.fromkeys(("range_push", "range_pop", "range"), "Use `torch.profiler.record_function(name)`"),
    "set_device": "Use `accel.set_device(device)`",
    "current_device": f"Use `{DEVICE}` for the device, or `accel.local_rank()` for a number",
    "device": "Call `accel.set_device(device)` once, with one process for each card",
    "device_count": "Use `accel.device_count()`, which is 1 on the CPU",
    "init": f"Use `{DEVICE}`",
    "is_available": 'Use `accel.get_backend().name != "cpu"`',
    "is_bf16_supported": "Use `accel.supports(torch.bfloat16)`, or `accel.preferred_dtype()`",
    "get_device_capability": "Ask `accel.supports(dtype)`, or {keep}",
    "get_device_properties": 'Use `accel.memory_stats()["total"]` and `accel.hardware_name()`, or {keep}',
    "Event": "For timing, call `accel.synchronize()` and read `time.perf_counter()`; otherwise {keep}",
    "OutOfMemoryError": "Use `torch.OutOfMemoryError`; Gaudi raises a plain RuntimeError",
    "autocast": "Use `accel.autocast(dtype)`",
    "GradScaler": "Use `accel.grad_scaler(dtype)`",
    "custom_fwd": "Use `torch.amp.custom_fwd(device_type=accel.get_backend().name)`",
    "custom_bwd": "Use `torch.amp.custom_bwd(device_type=accel.get_backend().name)`",
    "mark_step": "Use `accel.mark_step()`",
    "add_step_closure": "Call the function yourself after `accel.mark_step()`: eager mode never runs it",
    "initialize_distributed_hpu": "Use `accel.init_distributed()`",
    **dict.fromkeys(("FusedSDPA", "npu_fusion_attention"), "Use `F.scaled_dot_product_attention`, or {keep}"),
    **dict.fromkeys(("FusedRMSNorm", "npu_rms_norm"), "Use `F.rms_norm`, or {keep}"),
    **dict.fromkeys(("FusedAdamW", "NpuFusedAdamW"), "Use `torch.optim.AdamW`, or {keep}"),
    "FusedClipNorm": "Use `torch.nn.utils.clip_grad_norm_`, or {keep}",
}
_GUARDS = ("torch.cuda.is_available", "torch.distributed.is_nccl_available")
_TENSOR_TYPE = re.compile(r"torch\.cuda\.(?:sparse\.)?(\w+)Tensor")
_DTYPES = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Double": "float64", "Bool": "bool"}
_DTYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_MASKS = {"CUDA_VISIBLE_DEVICES": "cuda", "HABANA_VISIBLE_MODULES": "hpu", "ASCEND_RT_VISIBLE_DEVICES": "npu"}


def tensor_types(tree: Tree) -> Iterator[Match]:
    named = [*tree.under("torch.cuda")]
    for string in tree.strings:
        if string.value.startswith("torch.cuda.") and usage_of(tree, string).role is not Role.TEXT:
            named.append((string.value, string))
    for dotted, node in named:
        if not (found := _TENSOR_TYPE.fullmatch(dotted)) or found[1] not in _DTYPES:
            continue
        tree.claim(node)
        dtype, call, fix = f"torch.{_DTYPES[found[1]]}", tree.call_of(node), None
        replacement = f"Give or test the dtype, `{dtype}`, and the device, `{DEVICE}`, separately."
        if last_name(tree.parents[node]) == "set_default_tensor_type":
            replacement = f"Use `torch.set_default_dtype({dtype})` and `torch.set_default_device({DEVICE})`."
        elif call:
            replacement = f"Use `torch.tensor(data, dtype={dtype}, device={DEVICE})`, or `torch.empty` for a shape."
            if (
                len(call.args) == 1
                and isinstance(call.args[0], ast.List)
                and not call.keywords
                and "sparse" not in dotted
            ):
                arguments = Argument(call.args[0]), Argument(dtype, "dtype"), Argument(DEVICE, "device")
                fix = Fix((Replace(node, "torch.tensor"), SetArguments(call, arguments)), assumes_one_card=True)
        yield Match(node, "AC105", f"`{dotted}` is a type that only CUDA has.", replacement, fix)


def vendor_calls(tree: Tree) -> Iterator[Match]:
    for node in tree.uses(*_GUARDS):
        if node not in tree.claimed:
            tree.claim(node)
            match = guard_match(node, f"{tree.resolve(node)}{'()' if tree.call_of(node) else ''}")
            yield dataclasses.replace(match, fix=_widened_guard(tree, node))
    for dotted, node in tree.under("torch.version.cuda"):
        if dotted != "torch.version.cuda":
            reason = "`torch.version.cuda` is None on other builds of torch."
            yield Match(node, "AC104", reason, f"Remove it, or {KEEP.format('cuda')}.")
        elif _is_tested(tree, node):
            yield guard_match(node, dotted)
    for module, kind in _MODULES.items():
        for dotted, node in tree.under(module):
            if node in tree.claimed or (last_name(tree.parents[node]) == "hasattr" and not tree.call_of(node)):
                continue
            advice = next((_ADVICE[part] for part in reversed(dotted.split(".")) if part in _ADVICE), None)
            advice = (advice or "It has no portable form: remove it, or {keep}").format(keep=KEEP.format(kind))
            fix = _fix(tree, dotted, node) if kind == "cuda" else None
            reason = f"`{dotted}` is for {HARDWARE[kind]} alone."
            yield Match(node, VENDOR_CODES.get(kind, "AC104"), reason, f"{advice}.", fix)
    if alias := tree.starred.get("torch.cuda"):
        reason = "What comes from this star import is for CUDA alone, and cannot be followed."
        yield Match(alias, "AC104", reason, "Import the names that you use, and check again.")


def _widened_guard(tree: Tree, node: ast.expr) -> Fix | None:
    """``if torch.cuda.is_available():`` may admit every accelerator when all that it guards will be rewritten."""
    call = tree.call_of(node)
    if not call or tree.resolve(node) != "torch.cuda.is_available":
        return None
    guard = tree.parents[call]
    if isinstance(guard, ast.If) and guard.test is call and not guard.orelse:
        guarded = [one.value if isinstance(one, (ast.Assign, ast.Expr, ast.Return)) else None for one in guard.body]
    elif isinstance(guard, ast.IfExp) and guard.test is call:
        guarded = [guard.body]
    else:
        return None
    if not all(_is_portable(tree, part) for value in guarded for part in getattr(value, "elts", [value])):
        return None
    return Fix((Replace(call, f'{DEVICE_TYPE} != "cpu"'),), assumes_one_card=True, looks_earlier=True)


def _is_portable(tree: Tree, value: ast.expr | None) -> bool:
    if not isinstance(value, ast.Call) or value.args or {word.arg for word in value.keywords} - {"non_blocking"}:
        return False
    moves = isinstance(value.func, ast.Attribute) and value.func.attr == "cuda"
    return moves or tree.resolve(value.func) in ("torch.cuda.synchronize", "torch.cuda.empty_cache")


def _is_tested(tree: Tree, node: ast.expr) -> bool:
    return any(child is getattr(parent, "test", None) for child, parent in tree.ancestry(node))


def _fix(tree: Tree, dotted: str, node: ast.expr) -> Fix | None:
    name = dotted.removeprefix("torch.cuda.").removeprefix("memory.")
    if name == "OutOfMemoryError" and not isinstance(getattr(node, "ctx", None), ast.Store):
        return Fix((Replace(node, "torch.OutOfMemoryError"),), despite_guard=True)
    if not (call := tree.call_of(node)) or unpacks(call):
        return None
    if name == "set_device":  # Also under a guard, so that accel.get_device() elsewhere follows it.
        return Fix((Replace(node, "accel.set_device"),), despite_guard=True)
    if call.args or call.keywords:
        return None
    if name == "device_count":
        return None if _looks_for_cuda(tree, call) else Fix((Replace(node, "accel.device_count"),), looks_earlier=True)
    if name == "current_device" and usage_of(tree, call).role is Role.PLACES:
        return Fix((Replace(call, DEVICE),), assumes_one_card=True)
    if name not in _SAME:
        return None
    string = tree.outermost_fstring(call)
    code = _SAME[name].replace('"', "'") if string and '"' in tree.source.segment(string) else _SAME[name]
    return Fix((Replace(call, code),), assumes_one_card=True, looks_earlier=name != "synchronize")


def _looks_for_cuda(tree: Tree, count: ast.Call) -> bool:
    """Whether a count, or the name that holds it, is tested for being 0. accel's never is."""
    uses: list[ast.AST] = [count]
    for target in getattr(tree.parents[count], "targets", ()):
        uses += [
            use for use in [*tree.nodes[ast.Name], *tree.nodes[ast.Attribute]] if last_name(use) == last_name(target)
        ]
    for use in uses:
        parent = tree.parents[use]
        if isinstance(parent, ast.Compare):
            if ast.unparse(parent) not in (f"{ast.unparse(use)} {test}" for test in ("> 1", ">= 2", "<= 1", "< 2")):
                return True
        elif use is getattr(parent, "test", None) or isinstance(parent, (ast.BoolOp, ast.UnaryOp)):
            return True
    return False


def mask_writes(tree: Tree) -> Iterator[ast.AST]:
    """Wherever ``CUDA_VISIBLE_DEVICES`` may be set."""
    yield from tree.keywords.get("CUDA_VISIBLE_DEVICES", ())
    for string in tree.strings:
        if string.value == "CUDA_VISIBLE_DEVICES":
            parent = tree.parents[string]
            read = isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Load)
            if not read and not isinstance(parent, ast.Compare) and last_name(parent) not in ("get", "getenv"):
                yield string


def masks(tree: Tree) -> Iterator[Match]:
    for string in tree.strings:
        if kind := _MASKS.get(text_of(string)):
            parent = tree.parents[string]
            owner = parent.value if isinstance(parent, ast.Subscript) else getattr(parent, "func", parent)
            if {"environ", "getenv", "putenv"}.intersection(map(last_name, ast.walk(owner))):
                reason = f"`{string.value}` chooses cards on {HARDWARE[kind]} alone."
                replacement = "Set it where the job is launched, or pick a card with `accel.set_device(index)`."
                yield Match(string, VENDOR_CODES.get(kind, "AC110"), reason, replacement)
