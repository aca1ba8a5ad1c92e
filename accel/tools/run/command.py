"""``accel run``: becoming the script, with the variables that have it redirected. Imports no torch."""

import argparse
import difflib
import os
import shutil
import signal
import site
import subprocess
import sys
from importlib.machinery import PathFinder
from typing import NoReturn

import accel
import accel_hooks
from accel.children import Child
from accel.errors import ArgumentError, DeviceError, require_int
from accel.launch.placement import read_placement
from accel.tools.run.callers import LIBRARIES
from accel.tools.run.startup import SWITCH

_HOOK = "accel_run.pth"
_BOOTSTRAP = os.path.join(os.path.dirname(accel_hooks.__file__), "bootstrap")
_PROBE = "import sys, accel_hooks.startup; sys.exit(not accel_hooks.startup.is_watching())"


def run(options: argparse.Namespace) -> NoReturn:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise ArgumentError("Name what to run: accel run train.py, or accel run -m package.module.")
    command = _command(words, options.module, options.nproc)
    environment = {**os.environ, **_variables(options)}
    ensure_hook(environment)
    if not options.module:
        _mention_own_accel(words[0])
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and a shell script would inherit that.
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        # The script takes this process's place, so its exit status, signals and tracebacks are its own.
        os.execve(command[0], command, environment)
    except OSError as error:
        raise ArgumentError(f"Cannot start {words[0]}: {error.strerror}. Try accel run bash {words[0]}.") from error


def _python() -> list[str]:
    return [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def ensure_hook(environment: dict[str, str]) -> None:
    """Python reads .pth files in site-packages, but not in a folder that is merely on its path."""
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    if not sys.flags.no_site and any(os.path.isfile(os.path.join(folder, _HOOK)) for folder in folders):
        return
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOTSTRAP, environment.get("PYTHONPATH")]))
    with Child([*_python()[1:], "-c", _PROBE], environment) as child:
        child.process.wait()
    if child.process.returncode:
        raise DeviceError(
            f"Python reads neither {_HOOK} nor its stand-in on PYTHONPATH, so nothing would be redirected. "
            "Start Python without -S, -E and -I, or install accel into site-packages with pip."
        )


def _mention_own_accel(script: str) -> None:
    found = PathFinder.find_spec("accel", [os.path.dirname(os.path.abspath(script))])
    if found and found.origin and not os.path.samefile(found.origin, accel.__file__):
        print(f"accel run: `import accel` will give accel itself, not {found.origin}. Rename that.", file=sys.stderr)


def _command(words: list[str], is_module: bool, ranks: int | None) -> list[str]:
    python = _python()
    if getattr(sys.stdout, "write_through", False):
        python.append("-u")
    program = None if is_module else _program(words[0])
    if program:
        _mention_other_python(program)
    if ranks is None:
        if program:
            return [program, *words[1:]]
        return [*python, "-m", *words] if is_module else [*python, *words]
    require_int("--nproc", ranks, 1)
    if (place := read_placement()).world_size not in (None, 1) and place.local_world_size != 1:
        raise ArgumentError(f"This is already one of {place.world_size} processes of a launcher. Leave --nproc out.")
    node = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    kind = ["--module"] if is_module else ["--no-python"] if program else []
    return [*python, "-m", "torch.distributed.run", *node, *kind, "--", program or words[0], *words[1:]]


def _program(name: str) -> str | None:
    """The executable that ``name`` means, or None if it is for Python to run."""
    if os.path.isfile(name):
        is_program = name.endswith(".sh") or (os.access(name, os.X_OK) and not name.endswith(".py"))
        return os.path.abspath(name) if is_program else None
    if os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    program = shutil.which(name, path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if program is None:
        raise ArgumentError(f"{name} is neither a file nor a command. For a module, write -m {name}.")
    return program


def _mention_other_python(program: str) -> None:
    other = shutil.which("python")
    if other and os.path.dirname(sys.executable) not in map(os.path.dirname, (program, other)):
        print(f"accel run: `python` here is {other}. It is redirected only if it has accel too.", file=sys.stderr)


def _variables(options: argparse.Namespace) -> dict[str, str]:
    from accel_sim.config import chip_names

    variables = {SWITCH: "1"}
    if options.simulate is not None:
        chip, chips = options.simulate.lower(), chip_names()
        if chip not in chips:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(chip, chips, 1))
            if chip == "cpu":
                hint = " For the real cpu, leave the option out and set ACCEL_BACKEND=cpu."
            raise ArgumentError(f"--simulate {options.simulate} is not a chip. Use {', '.join(chips)}.{hint}")
        variables["ACCEL_SIMULATE"] = chip
    # A package run with -m is the user's even if it is installed, unless it is a launcher.
    main = [options.words[0].partition(".")[0]] if options.module else []
    included = [*(name for name in main if name not in LIBRARIES), *options.include]
    for flag, names in (("include", included), ("exclude", options.exclude)):
        for name in names:
            if not all(map(str.isidentifier, name.split("."))):
                raise ArgumentError(f"{name!r} is not a package's name. Write it as you would import it.")
        variable = f"{SWITCH}_{flag.upper()}"
        if names:
            variables[variable] = ",".join([*filter(None, [os.environ.get(variable)]), *names])
    return variables
