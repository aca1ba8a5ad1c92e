"""`make quick` stays broad as tests are added and moved."""

import re
import sys

from support import ROOT, RUN_FOLDER_VARIABLE, run


def test_the_tier_touches_every_layer_and_tool_and_both_simulators():
    command = [sys.executable, "-m", "pytest", "--quick", "--collect-only", "-q", "-p", "no:cacheprovider"]
    output = run(command, cwd=ROOT, **{RUN_FOLDER_VARIABLE: None}).stdout
    chosen = [line for line in output.splitlines() if "::" in line]

    packages = [*(ROOT / "accel").glob("*/__init__.py"), *(ROOT / "accel" / "tools").glob("*/__init__.py")]
    mirrors = [f"tests/{path.parent.relative_to(ROOT / 'accel')}/" for path in packages]
    # The marker's own tests all start a pytest, but every marked test runs its code.
    mirrors = [folder for folder in mirrors if (ROOT / folder).is_dir() and folder != "tests/testing/"]
    assert len(mirrors) > 10
    assert [folder for folder in mirrors if not any(test.startswith(folder) for test in chosen)] == []
    for chip in ("hpu", "npu"):
        assert any(re.match(rf"tests/backends/sim/.*\[{chip}\b", test) for test in chosen)
    assert not any(
        test.startswith(("tests/test_quick_tier.py", "tests/launch/test_ranks.py::test_real")) for test in chosen
    )
