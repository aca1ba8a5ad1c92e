"""Packages, and options of other libraries, that need one vendor's hardware."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from accel.tools.check.findings import KEEP, Match
from accel.tools.check.guards import conditions, failure_is_caught
from accel.tools.check.rules.devices import HARDWARE, VENDOR_CODES
from accel.tools.check.tree import Tree, last_name, text_of

_ATTENTION = "Use `torch.nn.functional.scaled_dot_product_attention`"
_PLAIN_TORCH = "Write the op in plain torch"
_MONITOR = "Use `accel.memory_stats()` and `accel.hardware_name()`"
_CUDA_ONLY = {
    "apex": "Use `accel.autocast()`, `torch.optim.AdamW`, `torch.nn.LayerNorm` and torch's DDP",
    "amp_C": "Use torch's `_foreach` ops",
    **dict.fromkeys(("flash_attn", "flash_attn_interface", "flash_attn_2_cuda", "flashinfer", "xformers"), _ATTENTION),
    **dict.fromkeys(("triton", "cupy", "pycuda", "numba.cuda", "mamba_ssm", "causal_conv1d"), _PLAIN_TORCH),
    **dict.fromkeys(("pynvml", "nvidia_smi", "py3nvml", "GPUtil"), _MONITOR),
    "transformer_engine": "Use `torch.nn` layers under `accel.autocast()`",
    "nvidia.dali": "Use `torch.utils.data.DataLoader`",
    **dict.fromkeys(("tensorrt", "torch_tensorrt"), "Use `accel.compile(model)`"),
}
_VENDOR_PACKAGES = {"habana_frameworks": "hpu", "optimum.habana": "hpu", "torch_npu": "npu", "torchair": "npu"}
_SHIMS = ("transfer_to_npu", "gpu_migration")
_PROBE = re.compile(r"avail|^_?(has|have|is|use)_|installed|find_spec|TYPE_CHECKING", re.IGNORECASE)
_OPTIONS = {
    "attn_implementation": ("flash_attention", '"sdpa"'),
    "optim": ("adamw_apex", '"adamw_torch"'),
    "half_precision_backend": ("apex", '"auto"'),
}


def _is_optional(tree: Tree, statement: ast.stmt) -> bool:
    tests = (part for test, _ in conditions(tree, statement) for part in ast.walk(test))
    probed = any(_PROBE.search(last_name(part)) for part in tests)
    return probed or failure_is_caught(tree, statement, {"ImportError", "ModuleNotFoundError"})


def imports(tree: Tree) -> Iterator[Match]:
    for statement in [*tree.nodes[ast.Import], *tree.nodes[ast.ImportFrom]]:
        if getattr(statement, "level", 0):
            continue
        reported = set()
        for alias in statement.names:
            parts = (tree.imported(alias) if isinstance(statement, ast.ImportFrom) else alias.name).split(".")
            names = parts[0], ".".join(parts[:2])
            package = next((name for name in names if name in _CUDA_ONLY or name in _VENDOR_PACKAGES), None)
            shim = next((name for name in _SHIMS if name in parts), None)
            if package is None or package in reported or (not shim and _is_optional(tree, statement)):
                continue
            reported.add(package)
            node = statement if isinstance(statement, ast.ImportFrom) else alias
            if not (kind := _VENDOR_PACKAGES.get(package)):
                replacement = f"{_CUDA_ONLY[package]}, or {KEEP.format('cuda')}."
                yield Match(node, "AC303", f"`{package}` is built for CUDA.", replacement)
            elif shim:
                reason = f"`{shim}` passes {HARDWARE[kind]} off as CUDA, and exists there alone."
                yield Match(node, VENDOR_CODES[kind], reason, "Remove it, and port the script or use `accel run`.")
            else:
                replacement = f"Remove it, since accel loads the vendor's package, or {KEEP.format(kind)}."
                yield Match(node, VENDOR_CODES[kind], f"`{package}` exists on {HARDWARE[kind]} alone.", replacement)


def options(tree: Tree) -> Iterator[Match]:
    for keyword, (prefix, portable) in _OPTIONS.items():
        for item in tree.keywords.get(keyword, ()):
            if (value := text_of(item.value)).startswith(prefix):
                yield Match(
                    item.value, "AC303", f"`{value}` needs a package that is built for CUDA.", f"Use {portable}."
                )
    for call in tree.calls("torch.utils.cpp_extension.CUDAExtension"):
        yield Match(call.func, "AC303", "This builds CUDA kernels.", "Keep a plain torch path for other devices.")
