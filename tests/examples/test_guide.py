"""docs/guide.md, followed on Gaudi, where its script goes wrong."""

import re
import shutil
import sys

import pytest

from accel.cli import main
from support import ROOT, run, skip_unless_torch_can_simulate

GUIDE = (ROOT / "docs" / "guide.md").read_text()


def test_the_script_is_ported_and_mended_as_the_guide_says(tmp_path, monkeypatch, capsys):
    skip_unless_torch_can_simulate("hpu")
    pytest.importorskip("transformers", minversion="4.53")
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "guide", tmp_path / "port"))
    finding = re.compile(r"^train.py:\d+:\d+: AC\d+", re.MULTILINE)
    assert main(["check", "train.py"]) == 1
    assert finding.findall(capsys.readouterr().out) == finding.findall(GUIDE)
    assert main(["check", "--fix", "."]) == 0

    comparison = run([sys.executable, "compare_model.py"], ACCEL_SIMULATE="hpu").stdout
    assert comparison.startswith("First out of tolerance: model.rotary_emb")

    script = tmp_path / "port" / "train.py"
    before, added, after = re.search(r"```diff\n (.*\n)\+(.*\n) (.*\n)```", GUIDE).groups()
    script.write_text(script.read_text().replace(before + after, before + added + after))
    assert "1 passed" in run([sys.executable, "-m", "pytest", "-k", "gaudi2"]).stdout
