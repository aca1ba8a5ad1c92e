"""`make lint` enforces the layers. Each rule is broken here in a copy of the source, to show that it can fail."""

import shutil
import sys

import pytest

from support import ROOT, run

# A new file, what it imports, and a part of the name of the contract that it breaks.
BROKEN_CONTRACTS = [
    ("accel/device/planted_upward.py", "accel.sharding", "Each layer"),
    ("accel/nn/planted_sibling.py", "accel.data", "Each layer"),
    ("accel/testing/planted_tool.py", "accel.tools", "Each layer"),
    ("accel/planted_unplaced.py", "os", "Each layer"),
    ("accel/device/planted_lazy_name.py", "accel", "lazy names"),
    ("backends/accel_backends/planted_library.py", "accel.errors", "The backends"),
    ("backends/accel_backends/planted_simulator.py", "accel_sim", "The backends"),
    ("backends/accel_sim/planted_library.py", "accel.errors", "The simulator imports"),
    ("backends/accel_sim/planted_backends.py", "accel_backends", "The simulator imports"),
    ("backends/accel_sim/core/planted_vendor.py", "accel_sim.vendors.gaudi", "core imports no vendor"),
    ("backends/accel_sim/core/planted_stand_in.py", "torch_npu", "core imports no vendor"),
    ("accel/launch/planted_torch.py", "torch", "no torch"),
    ("accel/tools/check/planted_indirect.py", "accel.nn", "no torch"),
    ("accel/ema/planted_engine.py", "deepspeed.runtime.zero", "DeepSpeed"),
]
RUFF_CASES = [
    ("accel/ema/planted.py", "def f():\n    from torch.distributed.tensor import DTensor", "TID251"),
    ("accel/nn/planted.py", "import torch.distributed as dist\ndist.tensor.DTensor", "TID251"),
    ("accel/sharding/planted.py", "from torch.distributed.tensor import DTensor", None),
    ("backends/accel_hooks/planted.py", "from accel.errors import AccelError", "TID253"),
    ("backends/accel_hooks/planted.py", "def f():\n    import accel", None),
]


@pytest.fixture
def copy(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


@pytest.mark.skipif(sys.version_info < (3, 11), reason="import-linter needs Python 3.11")
def test_import_linter_reports_each_violation_under_its_contract(copy):
    for folder in ("accel", "backends"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path, module, _ in BROKEN_CONTRACTS:
        (copy / path).write_text(f"def function():\n    import {module}\n")

    result = run(["lint-imports", "--no-cache"], check=False, cwd=copy, PYTHONPATH=copy / "backends", COLUMNS=300)

    assert result.returncode == 1 and "Broken contracts" in result.stdout, result.stdout
    reports = {}  # A contract's name is underlined with dashes, and its violations follow.
    lines = result.stdout.partition("Broken contracts")[2].splitlines()
    for line, below in zip(lines, [*lines[1:], ""], strict=True):
        if line and below == "-" * len(line):
            report = reports[line] = []
        elif reports:
            report.append(line)
    for path, _, contract in BROKEN_CONTRACTS:
        planted = path.removeprefix("backends/").removesuffix(".py").replace("/", ".")
        assert any(contract in name and planted in "".join(report) for name, report in reports.items()), path


@pytest.mark.parametrize(("path", "source", "code"), RUFF_CASES)
def test_ruff_keeps_dtensor_in_sharding_and_the_hooks_imports_lazy(path, source, code, copy):
    (copy / path).parent.mkdir(parents=True)
    (copy / path).write_text(source)
    output = run(["ruff", "check", "--output-format", "concise", path], check=False, cwd=copy).stdout
    assert [word for word in output.split() if word.startswith("TID")] == ([code] if code else [])
