import os
import re
import sys
import time
from pathlib import Path

import pytest

from support import CUDA, ROOT, RUN_FOLDER_VARIABLE, install, run, skip_unless_torch_can_simulate

CACHE = os.path.expanduser("~/.cache/accel")
SUITE = """
    import os, subprocess, time
    import pytest
    import accel

    two = pytest.mark.accel("cpu", ranks=2)

    @pytest.fixture
    def seven():
        return 7

    @two
    @pytest.mark.parametrize("n", [1, 2])
    def test_passes(n, seven):
        assert accel.all_reduce(n * seven) == 14 * n

    @two
    def test_skips():
        pytest.skip("not today")

    @two
    def test_one_rank_fails_while_the_other_waits():
        print("said by", accel.rank())
        assert accel.rank() != 1
        accel.barrier()

    @pytest.mark.accel("cpu", timeout=1)
    def test_hangs():
        with open("pids", "w") as file:
            print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid, file=file)
        time.sleep(100)

    @pytest.mark.accel("cpu")
    def test_crashes():
        os.abort()

    @pytest.mark.accel("cpu", "ascend910a")
    def test_hazard():
        import torch
        torch.ones(1, device=accel.get_device()).double()

    def test_parent_is_not_simulated():
        assert not accel.get_backend().simulated
"""


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


def test_outcomes_are_reported_and_no_process_is_left(pytester, monkeypatch):
    skip_unless_torch_can_simulate("ascend910a")
    monkeypatch.delenv("ACCEL_SIMULATE", raising=False)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide output that a rank loses.
    monkeypatch.setenv("ACCEL_CACHE_DIR", os.environ.get("ACCEL_CACHE_DIR", CACHE))  # pytester moves HOME.
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess(timeout=200)
    result.assert_outcomes(passed=4, skipped=1, failed=4)
    result.stdout.fnmatch_lines_random(
        [
            "*assert 1 != 1*",
            "said by 1",
            "Rank 0 on cpu timed out after 1 s",
            "*line * in test_hangs",
            "Rank 0 on cpu was killed by SIGABRT",
            "*strict mode*float64*",
        ]
    )
    time.sleep(0.2)
    assert not any(map(is_running, (pytester.path / "pids").read_text().split()))


def test_every_file_that_a_pool_serves_sees_the_fixtures_of_conftest(pytester):
    test = "import pytest\n@pytest.mark.accel('cpu')\ndef test_it(seven): assert seven == 7"
    conftest = "import pytest\n@pytest.fixture\ndef seven(): return 7"
    pytester.makepyfile(**{"tests/conftest": conftest, "tests/test_first": test, "tests/test_second": test})
    pytester.runpytest_subprocess(timeout=200).assert_outcomes(passed=2)


OLD_PYTEST = Path(sys.prefix) / "old-pytest"
DECLARED = "[pytest]\nmarkers =\n    accel(kind): needs our FPGA\n"
OWN_MARKERS = """
    import pytest

    @pytest.mark.accel
    def test_bare(): pass
    @pytest.mark.accel("cuda", ranks=2, fresh=True)
    def test_with_words_of_ours(): pass
    def test_unmarked(): pass
"""
OWN_FIXTURE = """
    import pytest

    @pytest.fixture(scope="session", name="shared_tmp_path")
    def folder(): return "theirs"
"""
UNRELATED = {
    "plain": {
        "test_it.py": "import sys\ndef test_it(): assert not {'accel', 'accel_sim', 'torch'} & set(sys.modules)",
    },
    "own module": {
        "accel.py": "def check(x): assert x > 0, 'negative'",
        "test_it.py": """
            import pytest, accel

            @pytest.mark.accel
            def test_it():
                with pytest.raises(AssertionError, match="^negative$"):
                    accel.check(-1)
        """,
        "pytest.ini": "[pytest]\nfilterwarnings = ignore:Unknown pytest.mark",
    },
    "own marker": {"pytest.ini": DECLARED, "test_it.py": OWN_MARKERS},
    "own marker in a conftest below": {
        "unit/conftest.py": "def pytest_configure(config): config.addinivalue_line('markers', 'accel: ours')",
        "unit/test_it.py": OWN_MARKERS,
    },
    "own fixture in a plugin": {
        "pytest.ini": "[pytest]\naddopts = -p helpers",
        "helpers.py": OWN_FIXTURE,
        "test_it.py": "def test_it(shared_tmp_path): assert shared_tmp_path == 'theirs'",
    },
}


def run_pytest(project, *arguments, **variables):
    """With accel's plugin alone, and only if ``arguments`` name it."""
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTHONDONTWRITEBYTECODE": 1, **variables}
    return run(command, check=False, cwd=project, **variables)


def assert_untouched(project, **variables):
    def transcript(*arguments):
        result = run_pytest(project, "-v", "--no-header", *arguments, **variables)
        return result.returncode, re.sub(r" in [\d.]+s|=+", "", result.stdout), result.stderr

    without_plugin = transcript()
    assert without_plugin[0] == 0, without_plugin
    assert transcript("-p", "accel") == without_plugin


@pytest.mark.parametrize("case", UNRELATED)
def test_an_unrelated_project_runs_as_it_does_without_accel(case, tmp_path):
    # pytest reads the RECORD of an installed plugin, and an editable installation's lists no package.
    record = {"shipped-1.0.dist-info/RECORD": "accel/__init__.py,,\n"}
    installed = install(tmp_path / "installed", "shipped", record, "[pytest11]\nshipped = json\n")
    path = os.pathsep.join([str(installed), *filter(None, [os.environ.get("PYTHONPATH")])])
    assert_untouched(install(tmp_path / "project", "project", UNRELATED[case]), PYTHONPATH=path)


@pytest.mark.skipif(not OLD_PYTEST.is_dir(), reason="needs the old pytest that `make setup` installs")
def test_under_pluggy_1_0_other_projects_are_untouched_and_the_marker_works(tmp_path):
    path = os.pathsep.join([str(OLD_PYTEST), *filter(None, [os.environ.get("PYTHONPATH")])])
    check = "import pluggy\ndef test_version(): assert pluggy.__version__ == '1.0.0'"
    project = install(tmp_path / "theirs", "theirs", {**UNRELATED["own fixture in a plugin"], "test_version.py": check})
    assert_untouched(project, PYTHONPATH=path)
    marked = "import pytest, os\n@pytest.mark.accel('cpu')\ndef test_it(): assert os.environ['ACCEL_BACKEND'] == 'cpu'"
    project = install(tmp_path / "ours", "ours", {"test_it.py": marked})
    assert "1 passed" in run_pytest(project, "-p", "accel", PYTHONPATH=path).stdout


@pytest.mark.parametrize(
    ("marker", "body", "files", "expected"),
    [
        ("accel", "pass", {}, "test_it[npu]"),
        ("accel(timeout=5)", "pass", {}, "test_it[npu]"),
        ("accel('gaudi3-lazy')", "pass", {}, "test_it[gaudi3-lazy]"),
        ("accel('cpu', rank=2)", "pass", {}, "has no option 'rank'"),
        ("accel('abacus')", "import accel", {}, "test_it[abacus]"),
        ("accel('fpga', reason='slow')", "pass", {}, "Unknown pytest.mark.accel"),
        ("accel('npu')", "import accel", {"pytest.ini": DECLARED}, "test_it[npu]"),
        ("accel('npu')", "pass", {"pytest.ini": DECLARED, "conftest.py": "import accel"}, "test_it[npu]"),
        ("accel('npu')", "pass", {"pytest.ini": f"{DECLARED}accel_marker = true"}, "test_it[npu]"),
        ("accel('npu')", "import accel", {"pytest.ini": f"{DECLARED}accel_marker = false"}, "test_it\n"),
        ("accel", "pass", {"pytest.ini": "[pytest]\naccel_marker = ours"}, "must be true, false or auto"),
        ("accel('cpu', ranks=2)", "pass", {"accel.py": ""}, "`import accel` finds"),
    ],
)
def test_whose_marker_it_is(marker, body, files, expected, tmp_path):
    test = f"import pytest\n@pytest.mark.{marker}\ndef test_it():\n    {body}"
    result = run_pytest(install(tmp_path, "project", {**files, "test_it.py": test}), "-p", "accel", "--co", "-q")
    assert expected in result.stdout + result.stderr


def test_a_marked_test_that_cannot_run_in_children_is_refused(tmp_path):
    test = """
        import pytest, unittest

        @pytest.mark.accel("npu")
        class Case(unittest.TestCase):
            def test_it(self): pass
    """
    result = run_pytest(install(tmp_path, "project", {"test_it.py": test}), "-p", "accel.testing.plugin")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and "on a pytest function" in result.stderr


def test_the_fixture_and_the_option_need_no_marker(tmp_path):
    test = "def test_it(shared_tmp_path): assert list(shared_tmp_path.iterdir()) == []"
    project = install(tmp_path, "project", {"test_it.py": test})
    assert "1 passed" in run_pytest(project, "-p", "accel", "--accel-hardware").stdout


def test_simulated_tests_are_skipped_beside_a_real_stack(tmp_path):
    test = "import pytest\n@pytest.mark.accel('npu')\ndef test_it(): pass"
    project = install(tmp_path, "torch_npu", {"torch_npu/__init__.py": "", "test_it.py": test})
    output = run_pytest(project, "-p", "accel", "-rs").stdout
    assert "1 skipped" in output and "the real torch_npu is installed" in output


def test_this_suites_unmarked_tests_stay_on_the_cpu_of_a_machine_with_a_card(tmp_path):
    test = "import accel, torch\ndef test_it(): assert torch.npu.is_available() and accel.get_device().type == 'cpu'"
    project = install(tmp_path, "project", {"test_it.py": test})
    variables = {"PYTHONPATH": ROOT / "tests", "ACCEL_SIMULATE": "npu", RUN_FOLDER_VARIABLE: None}
    result = run_pytest(project, "-p", "conftest", **variables)
    assert "1 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.accel(CUDA)
def test_this_suite_computes_float32_without_tf32():
    import torch

    # TF32 keeps 10 bits of the mantissa, and would round these to 1.
    ones = torch.full((8, 64, 16, 16), 1 + 2**-12, device="cuda")
    weight = torch.eye(64, device="cuda")
    torch.testing.assert_close(torch.conv2d(ones, weight[..., None, None]), ones, rtol=1e-5, atol=0)
    torch.testing.assert_close(ones.view(-1, 64) @ weight, ones.view(-1, 64), rtol=1e-5, atol=0)
