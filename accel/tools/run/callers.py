"""Telling the user's code from libraries, by the frame that made a call."""

import os
import site
import sys
import sysconfig
from types import FrameType

from accel_backends.registry import BUILT_IN

OWN_FOLDER = os.path.join(os.path.dirname(__file__), "")
# These must see the true device even when they are installed from a checkout, outside site-packages.
LIBRARIES = {
    *("torch", "transformers", "accelerate", "deepspeed", "accel", "accel_backends", "accel_hooks", "accel_sim"),
    *(kind.package.partition(".")[0] for kind in BUILT_IN if kind.package),
}
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)


def _listed(variable: str) -> dict[str, bool]:
    names = os.environ.get(variable, "").replace(",", " ").split()
    return dict.fromkeys(names, variable.endswith("INCLUDE"))


_is_user_package = {
    **dict.fromkeys(LIBRARIES, False),
    **_listed("ACCEL_RUN_INCLUDE"),
    **_listed("ACCEL_RUN_EXCLUDE"),
}
_is_user_file: dict[str, bool] = {}


def add_library(module: str) -> None:
    package = module.partition(".")[0]
    LIBRARIES.add(package)
    _is_user_package.setdefault(package, False)


def module_of(frame: FrameType) -> str:
    spec = frame.f_globals.get("__spec__")  # Under -m, __name__ says only "__main__".
    return str(getattr(spec, "name", None) or frame.f_globals.get("__name__", ""))


def is_user_frame(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    verdict = _is_user_file.get(path)
    if verdict is None:
        verdict = _is_user_code(frame, path)
        if not path.startswith("<"):  # Anyone's exec() may be called "<string>".
            _is_user_file[path] = verdict
    return verdict


def _is_user_code(frame: FrameType, path: str) -> bool:
    module = module_of(frame)
    while module:
        if module in _is_user_package:
            return _is_user_package[module]
        module = module.rpartition(".")[0]
    if path == "<string>" and "__file__" not in frame.f_globals and frame.f_back:
        return is_user_frame(frame.f_back)  # exec() with globals of its own, as for a configuration file.
    if path.startswith("<"):
        if "__file__" not in frame.f_globals:
            return frame.f_globals.get("__name__") in ("__main__", "__mp_main__")
        path = str(frame.f_globals["__file__"])
    return not (path.startswith(_INSTALLED) or {"site-packages", "dist-packages"} & set(path.split(os.sep)))


def caller() -> FrameType:
    """The nearest frame outside this package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(OWN_FOLDER):
        frame = frame.f_back
    return frame


def called_by_user() -> bool:
    return is_user_frame(caller())


def called_by_outsider() -> bool:
    """Whether the caller is the user's code, or a library that is not known to have its own paths for each device."""
    frame = caller()
    is_generated = frame.f_code.co_filename.startswith("<")  # As dynamo's guards are.
    return is_user_frame(frame) or not (is_generated or module_of(frame).partition(".")[0] in LIBRARIES)


def called_by_torch(*, through: tuple[str, ...] = ()) -> bool:
    """Whether torch is acting on its own account. Modules named in ``through`` only pass a call on."""
    frame = caller()
    while frame.f_back and module_of(frame).startswith(through):
        frame = frame.f_back
    return module_of(frame).partition(".")[0] == "torch"


def user_line() -> tuple[str, int]:
    """The user's line that led to this call, or the caller's if a library acts in a thread of its own."""
    frame: FrameType | None = caller()
    while frame is not None and not is_user_frame(frame):
        frame = frame.f_back
    frame = frame or caller()
    return frame.f_code.co_filename, frame.f_lineno
