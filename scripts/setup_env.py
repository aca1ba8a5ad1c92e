"""Make a virtual environment with accel and its development tools, around whatever torch the machine has.

Usage: python scripts/setup_env.py FOLDER EXTRAS. TORCH_INDEX_URL says where to get torch if there is none.
"""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

TORCH = "torch==2.13.0"
# Older ones, such as Debian 12's, reject typing_extensions from an index that serves PEP 658 metadata.
# https://github.com/pypa/pip/issues/12038
PIP = "pip>=23.2"


def install_pip(python: Path) -> None:
    """Give the environment a recent pip of its own."""
    if subprocess.run([python, "-m", "ensurepip", "--default-pip"], capture_output=True).returncode == 0:
        subprocess.run([python, "-m", "pip", "install", "--quiet", PIP], check=True)
        return
    # Debian and Ubuntu ship ensurepip separately, and Intel's Gaudi images leave it out.
    outer_pip = importlib.util.find_spec("pip")
    if outer_pip is None or outer_pip.origin is None:
        sys.exit(f"{sys.executable} has neither ensurepip nor pip. On Debian or Ubuntu, install python3-venv.")
    # pip installs for the Python that runs it. It sees itself too, and must not take that for an installed pip.
    command = [python, Path(outer_pip.origin).parent, "install", "--quiet", "--ignore-installed", PIP]
    subprocess.run(command, check=True)


def borrow_packages(python: Path, folders: list[str]) -> None:
    """--system-site-packages would miss a vendor's stack that is itself in a virtual environment."""
    where = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    own = Path(subprocess.check_output(where, text=True).strip())
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders if Path(folder) != own]
    (own / "zz_outer_torch.pth").write_text("".join(lines))


def borrow_commands(python: Path, folders: list[str]) -> None:
    """Copy the borrowed packages' commands. The outer torchrun or pytest would start a Python that lacks accel."""
    for distribution in metadata.distributions(path=folders):
        for file in distribution.files or ():
            if file.parts[0] != ".." or file.parent.name != "bin":
                continue
            command, copy = Path(file.locate()), python.parent / file.name
            if command.is_file() and not copy.exists():
                first_line, _, rest = command.read_bytes().partition(b"\n")
                shutil.copy(command, copy)
                if re.match(rb"#!.*python", first_line):
                    copy.write_bytes(b"#!" + bytes(python) + b"\n" + rest)


def main(folder: Path, extras: str) -> None:
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    install_pip(python)
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        pin, index = TORCH, os.environ.get("TORCH_INDEX_URL")
        subprocess.run([*install, pin, *(["--index-url", index] if index else [])], check=True)
        borrowed = []
    else:
        pin = f"torch=={torch.version}"
        borrowed = list(dict.fromkeys([str(torch.locate_file("")), *site.getsitepackages()]))
        borrow_packages(python, borrowed)
    # With the pin, a package that wants another torch makes pip fail instead of replacing this one.
    subprocess.run([*install, pin, "--editable", f".[{extras}]"], check=True, cwd=Path(__file__).parent.parent)
    borrow_commands(python, borrowed)
    # pip would do this on one core. Some packages ship files that are not meant to compile.
    subprocess.run([python, "-m", "compileall", "-qq", "-j0", folder / "lib"], check=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2])
