"""A skip that the table does not expect fails a strict run, wherever it happens."""

import sys

import pytest

from skip_guard import LOG_VARIABLE, is_older
from support import ROOT, install, run

EVERYWHERE = {
    "test_collection.py": "import pytest\npytest.importorskip('missing_package')",
    "test_running.py": """
        import os
        import pytest

        @pytest.mark.skipif(True, reason="by a mark")
        def test_mark(): pass

        @pytest.fixture
        def absent(): pytest.skip("in a fixture")

        def test_fixture(absent): pass

        def test_body(): pytest.skip("in the body")

        @pytest.mark.parametrize("case", [])
        def test_no_cases(case): pass

        @pytest.mark.accel("cpu", ranks=2, timeout=60)
        def test_one_rank():
            if os.environ["RANK"] == "1":
                pytest.skip("on the second rank only")

        @pytest.mark.xfail(reason="no skip")
        def test_expected_failure(): assert False

        def test_expected_skip(): pytest.skip("mpirun.mpich is not installed")
    """,
}
WITHOUT_MPI = {"test_mpi.py": "import pytest\ndef test_mpi(): pytest.skip('mpirun.mpich is not installed')"}


def run_guarded(folder, files, *options, ci=None):
    """The exit status of a pytest run over ``files``, and the unexpected skips that it lists."""
    install(folder, "project", {**files, "conftest.py": "pytest_plugins = ['skip_guard']"})
    variables = {"PYTHONPATH": ROOT / "tests", LOG_VARIABLE: None, "CI": ci}
    result = run([sys.executable, "-m", "pytest", *options], check=False, cwd=folder, **variables)
    assert "failed" not in result.stdout.replace("xfailed", "") and "error" not in result.stdout, result.stdout
    listed = result.stdout.partition("unexpected skips")[2].splitlines()
    return result.returncode, dict(line.split(": ", 1) for line in listed if line.startswith("test_"))


def test_an_expected_skip_passes(tmp_path):
    assert run_guarded(tmp_path, WITHOUT_MPI, "--strict-skips") == (0, {})


@pytest.mark.parametrize(("options", "status"), [(["--strict-skips"], 1), ([], 0)])
def test_a_skip_whose_condition_does_not_hold_is_listed_and_fails_only_a_strict_run(options, status, tmp_path):
    listed = {"test_mpi.py::test_mpi": "mpirun.mpich is not installed"}
    assert run_guarded(tmp_path, WITHOUT_MPI, *options, ci="true") == (status, listed)


def test_every_kind_of_skip_is_found_under_xdist_and_in_the_markers_ranks(tmp_path):
    status, listed = run_guarded(tmp_path, EVERYWHERE, "--strict-skips", "-n", "1", "--dist", "loadgroup")
    assert status == 1
    assert listed.pop("test_collection.py").startswith("could not import 'missing_package'")
    assert [reason for test, reason in listed.items() if "test_no_cases" not in test] == [
        "in the body",
        "in a fixture",
        "by a mark",
        "on the second rank only",
    ]
    assert len(listed) == 5


def test_only_an_installed_older_release_excuses_a_skip():
    assert is_older("pytest", "999")
    assert not is_older("pytest", pytest.__version__)
    assert not is_older("missing-package", "999")


def test_ci_is_strict_about_skips():
    assert "--strict-skips" in (ROOT / ".ci" / "run").read_text()
