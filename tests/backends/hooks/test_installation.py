"""Ways of installing accel other than into site-packages, and the script that makes the development environment."""

import io
import os
import runpy
import shutil
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import lazy_loader
import pytest
import torch

from support import ROOT, install, run

SETUP = ROOT / "scripts" / "setup_env.py"


def bare_python(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def site_packages(python):
    return next(python.parent.parent.glob("lib/python*/site-packages"))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A Python that lacks accel, and a PYTHONPATH with accel as ``pip install --target`` lays it out."""
    folder = tmp_path_factory.mktemp("target")
    dependency = Path(lazy_loader.__file__).parent  # The one that `import accel` needs.
    for source in (ROOT / "accel", dependency, *(ROOT / "backends").iterdir()):
        (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / source.name)
    install(folder, "accel_portable", {}, metadata.distribution("accel-portable").read_text("entry_points.txt"))
    python = bare_python(tmp_path_factory.mktemp("python"))
    # A plain line adds torch's folder without running the .pth files in it.
    (site_packages(python) / "torch.pth").write_text(f"{Path(torch.__file__).parent.parent}\n")
    return python, folder


def test_accel_run_redirects_a_target_installation_and_its_children(target, tmp_path):
    python, folder = target
    script = """
        import subprocess, sys, sitecustomize
        print(sitecustomize.WHOSE, [path for path in sys.path if path.endswith("bootstrap")], flush=True)
        subprocess.run([sys.executable, "-c", "import torch_npu, torch; print(torch.ones(1).cuda().device)"])
    """
    install(tmp_path, "project", {"script.py": script, "own/sitecustomize.py": "WHOSE = 'theirs'"})
    path = os.pathsep.join([str(folder), str(tmp_path / "own")])
    command = [python, "-m", "accel", "run", "script.py"]
    result = run(command, cwd=tmp_path, PYTHONPATH=path, ACCEL_SIMULATE="npu")
    assert result.stdout == "theirs []\nnpu:0\n", result.stderr


@pytest.mark.parametrize("flag", ["-S", "-E"])
def test_accel_run_refuses_a_python_that_would_not_be_redirected(flag, target, tmp_path):
    python, folder = target
    (tmp_path / "script.py").write_text("print('ran')")
    result = run([python, flag, "-m", "accel", "run", tmp_path / "script.py"], check=False, cwd=folder)
    assert (result.returncode, result.stdout) == (2, "") and "nothing would be redirected" in result.stderr


def test_the_variable_alone_says_that_it_cannot_redirect_a_target_installation(target):
    python, folder = target
    result = run([python, "-c", "import torch"], PYTHONPATH=folder, ACCEL_RUN=1)
    assert "ACCEL_RUN is set, but this process is not redirected" in result.stderr


def wheel_of(name, version):
    info, contents = f"{name}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", f"{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")
    return contents.getvalue()


def pips_after_setup(python, path):
    """Run the setup's first step with ``path`` on PYTHONPATH, where the only pip to be had is version 99."""
    (path / "pip-99-py3-none-any.whl").write_bytes(wheel_of("pip", 99))
    code = f"import runpy, pathlib; runpy.run_path({str(SETUP)!r})['install_pip'](pathlib.Path({str(python)!r}))"
    run([sys.executable, "-c", code], PYTHONPATH=path, PIP_NO_INDEX=1, PIP_FIND_LINKS=path)
    return [found.version for found in metadata.distributions(name="pip", path=[str(site_packages(python))])]


def test_setup_needs_no_ensurepip(tmp_path):
    path = install(tmp_path / "path", "debian", {"ensurepip.py": "raise ModuleNotFoundError('ensurepip')"})
    assert pips_after_setup(bare_python(tmp_path / "environment"), path) == ["99"]


def test_setup_replaces_the_pip_of_debian_12(tmp_path):
    """The environment runs our pip, which its records say is 23.0.1."""
    python = bare_python(tmp_path / "environment")
    zipfile.ZipFile(io.BytesIO(wheel_of("pip", "23.0.1"))).extractall(site_packages(python))
    path = install(tmp_path / "path", "debian", {"ensurepip.py": ""})
    (path / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
    assert pips_after_setup(python, path) == ["99"]


def test_the_cpu_image_has_both_mpis_and_upgrades_pip_before_installing_torch():
    steps = (ROOT / "docker" / "cpu.Dockerfile").read_text()
    assert {"mpich", "openmpi-bin"} <= set(steps.split())
    assert steps.index(runpy.run_path(str(SETUP))["PIP"]) < steps.index("pip install torch")


def test_borrowed_commands_start_the_environments_own_python(tmp_path):
    files = {
        "../bin/launch": "#!/outer/bin/python3\nimport sys; print(sys.prefix)",
        "../bin/wrapper": "#!/bin/sh\necho unchanged",
        "tool-1.0.dist-info/RECORD": "../bin/launch,,\n../bin/wrapper,,\n../bin/removed,,\n",
    }
    (tmp_path / "outer" / "packages").mkdir(parents=True)
    outer = install(tmp_path / "outer" / "packages", "tool", files)
    for command in (tmp_path / "outer" / "bin").iterdir():
        command.chmod(0o755)
    python = bare_python(tmp_path / "environment")
    runpy.run_path(str(SETUP))["borrow_commands"](python, [str(outer)])
    assert run([python.parent / "launch"]).stdout == f"{tmp_path / 'environment'}\n"
    assert run([python.parent / "wrapper"]).stdout == "unchanged\n"


def test_a_missing_mpi_is_named(tmp_path):
    (tmp_path / "mpirun.mpich").touch(0o755)
    assert "not installed: mpirun.openmpi \n" in run([ROOT / "scripts" / "mpi.sh"], PATH=tmp_path).stderr
    (tmp_path / "mpirun.openmpi").touch(0o755)
    assert run([ROOT / "scripts" / "mpi.sh"], PATH=tmp_path).stderr == ""
