"""Packages, and options of other libraries, that need one vendor's hardware."""

import ast
import re
from collections.abc import Iterator
from itertools import accumulate

from accel.tools.check.findings import Match, or_guard_it
from accel.tools.check.guards import conditions, failure_is_caught
from accel.tools.check.tree import Tree, names_in, text_of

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
_PROBE = re.compile(r"avail|^_?(has|have|is|use)_|installed|find_spec|TYPE_CHECKING", re.IGNORECASE)
# Keywords of transformers, each with the start of the values that need CUDA, and a portable value.
_OPTIONS = {
    "attn_implementation": ("flash_attention", '"sdpa"'),
    "optim": ("adamw_apex", '"adamw_torch"'),
    "half_precision_backend": ("apex", '"auto"'),
}


def _is_optional(tree: Tree, statement: ast.stmt) -> bool:
    tests = [test for test, _ in conditions(tree, statement)]
    probed = any(map(_PROBE.search, names_in(*tests)))
    return probed or failure_is_caught(tree, statement, {"ImportError", "ModuleNotFoundError"})


def find_imports(tree: Tree) -> Iterator[Match]:
    """Imports of one vendor's packages. An optional import is fine, unless it is of a shim that patches torch."""
    owners = {module: backend for module, backend in tree.vendors.modules.items() if not module.startswith("torch.")}
    owners |= {
        name: backend for backend in tree.vendors.others for name in (*backend.related_packages, *backend.cuda_shims)
    }
    for statement in [*tree.nodes[ast.Import], *tree.nodes[ast.ImportFrom]]:
        for alias in statement.names:
            is_from = isinstance(statement, ast.ImportFrom)
            node = statement if is_from else alias
            parts = (tree.imported(alias) if is_from else alias.name).split(".")
            prefixes = accumulate(parts, "{}.{}".format)
            package = next((name for name in prefixes if name in owners or name in _CUDA_ONLY), None)
            if package is None:
                continue
            backend = owners.get(package)
            if backend and (shims := set(backend.cuda_shims).intersection(parts)):
                reason = f"`{min(shims)}` passes {backend.title} off as CUDA, and exists there alone."
                yield Match(node, backend.finding_code, reason, "Remove it, and port the script or use `accel run`.")
            elif _is_optional(tree, statement):
                continue
            elif backend:
                advice = or_guard_it("Remove it, since accel loads the vendor's package", backend.name)
                yield Match(node, backend.finding_code, f"`{package}` exists on {backend.title} alone.", advice)
            else:
                yield Match(node, "AC303", f"`{package}` is built for CUDA.", or_guard_it(_CUDA_ONLY[package]))


def find_options(tree: Tree) -> Iterator[Match]:
    for keyword, (prefix, portable) in _OPTIONS.items():
        for item in tree.keywords.get(keyword, ()):
            if text_of(item.value).startswith(prefix):
                reason = f"`{text_of(item.value)}` needs a package that is built for CUDA."
                yield Match(item.value, "AC303", reason, f"Use {portable}.")
    for call in tree.calls("torch.utils.cpp_extension.CUDAExtension"):
        yield Match(call.func, "AC303", "This builds CUDA kernels.", "Keep a plain torch path for other devices.")
