"""Every on/off variable takes the same words, and a process with accel switched off is left alone."""

import json
import sys

import pytest

import accel
from accel_sim.config import is_strict
from support import install, python, run

ON = ("1", "true", "Yes", " ON ")
OFF = ("", "0", "False", "no", " off ")
LOADED = "import sys; print(sorted({'accel', 'accel_sim'} & set(sys.modules)))"


@pytest.mark.parametrize("value", OFF)
def test_switched_off_nothing_is_loaded_and_a_projects_own_accel_is_found(value, tmp_path):
    install(tmp_path, "project", {"accel.py": "print('theirs')"})
    result = python(f"{LOADED}; import accel", cwd=tmp_path, ACCEL_RUN=value, ACCEL_SIMULATE=value)
    assert (result.stdout, result.stderr) == ("[]\ntheirs\n", "")


def test_switched_off_torch_imports_and_is_not_redirected():
    code = "import torch, accel; print(torch.cuda.is_available(), accel.get_device().type)"
    result = python(code, ACCEL_RUN="off", ACCEL_SIMULATE="0")
    assert (result.stdout, result.stderr) == ("False cpu\n", "")


def test_a_run_flag_that_is_neither_on_nor_off_stops_only_the_import_of_torch():
    result = python("print('started'); import torch", check=False, ACCEL_RUN="maybe")
    assert (result.returncode, result.stdout) == (1, "started\n")
    assert "ArgumentError: ACCEL_RUN='maybe' is neither on (1, true, yes, on) nor off" in result.stderr


def test_doctor_names_each_bad_flag_and_does_not_blame_torch():
    flags = dict.fromkeys(("ACCEL_RUN", "ACCEL_CHECK_COLLECTIVES", "ACCEL_SIMULATE_STRICT"), "2")
    report = json.loads(run([sys.executable, "-m", "accel", "doctor", "--json"], check=False, **flags).stdout)
    assert [item["problem"].partition("=")[0] for item in report["problems"]] == list(flags)
    assert report["backend"] == "cpu"


def test_strict_mode_takes_the_same_words(monkeypatch):
    for value in (*ON, *OFF):
        monkeypatch.setenv("ACCEL_SIMULATE_STRICT", value)
        assert is_strict() == (value in ON)
    monkeypatch.setenv("ACCEL_SIMULATE_STRICT", "maybe")
    with pytest.raises(SystemExit, match="ACCEL_SIMULATE_STRICT='maybe' is neither on"):
        is_strict()


@pytest.mark.accel("cpu", ranks=2, timeout=60)
def test_checking_collectives_takes_the_same_words(monkeypatch):
    for value in (*ON, *OFF):
        monkeypatch.setenv("ACCEL_CHECK_COLLECTIVES", value)
        assert accel.all_reduce(1) == 2
    monkeypatch.setenv("ACCEL_CHECK_COLLECTIVES", "maybe")
    with pytest.raises(accel.ArgumentError, match="ACCEL_CHECK_COLLECTIVES='maybe' is neither on"):
        accel.barrier()
