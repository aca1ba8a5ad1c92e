"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import re

from support import ROOT

SOURCES = {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in (ROOT / "accel").rglob("*.py")}
VENDOR = re.compile(r"gaudi|habana|ascend(?!ing)|hccl|hls_|(?<![a-z])[hn]pu(?![a-z])", re.IGNORECASE)


def words_of(tree):
    """Every name and string of the code. Comments and docstrings may name a vendor, as the reason for a line."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if node not in docstrings:
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def files_with(pattern):
    return {name for name, tree in SOURCES.items() if any(re.search(pattern, word) for word in words_of(tree))}


def test_the_search_sees_code_and_passes_over_docstrings():
    tree = ast.parse('"""Gaudi"""\nimport torch_npu\nif name == "hpu": x.is_ascend(input)  # HCCL')
    assert sorted(filter(VENDOR.search, words_of(tree))) == ["hpu", "is_ascend", "torch_npu"]


def test_no_code_under_accel_names_a_vendor():
    assert files_with(VENDOR) == set()


def test_one_module_starts_child_processes():
    assert files_with(r"^(Popen|check_call|check_output|capture_output)$") == {"accel/children.py"}


def test_only_sharding_knows_how_parameters_are_sharded():
    found = files_with(r"^(ds_(id|tensor|shape|numel|status)|DTensor|full_tensor|to_local)$")
    assert found and [name for name in found if not name.startswith("accel/sharding/")] == []
