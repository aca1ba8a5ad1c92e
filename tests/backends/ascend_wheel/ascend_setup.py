"""Providing the real torch-npu wheel and stand-ins for CANN, out of sight of the environment that runs the tests."""

import os
import platform
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from support import finish, run, start

HERE = Path(__file__).parent
VERSION = "2.13.0"
_BOUND_AT_IMPORT = ("_C.*.so", "lib/libtorch_npu.so", "lib/libtensorpipe.so", "lib/libnpu_profiler.so")
_CANN_SYMBOL = re.compile(r"acl|Hccl|Msprof|rt[A-Z]")
# Looked up by name at run time, so not among the undefined symbols. Most such calls are optional; these are not.
_LOOKED_UP = (
    "aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut aclrtSetStreamOverflowSwitch aclrtSynchronizeDevice "
    "aclrtSetSysParamOpt aclrtCtxSetSysParamOpt aclSetCompileopt aclrtSetOpWaitTimeout aclrtSetStreamFailureMode "
    "aclrtSynchronizeStreamWithTimeout HcclSetConfig"
)
_OTHER_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "ascend_hal")


def why_not_here():
    if sys.platform != "linux":
        return "torch-npu exists only for Linux"
    torch = metadata.version("torch")
    if not re.fullmatch(rf"{re.escape(VERSION)}\+cpu", torch):
        return f"torch-npu {VERSION} needs the CPU build of torch {VERSION}, not {torch}"
    return None


def install_wheel():
    """The folder that holds the wheel, installed by the first run on this machine."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel-tests"
    folder = cache / f"torch-npu-{VERSION}-{sys.implementation.cache_tag}-{platform.machine()}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    # The folder appears by a rename, so an interrupted or concurrent run never sees half of it.
    with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as scratch:
        staged = Path(scratch) / "wheel"
        options = ["--quiet", "--no-deps", "--no-compile", "--only-binary", ":all:", "--target", staged]
        finish(start([sys.executable, "-m", "pip", "install", *options, f"torch-npu=={VERSION}", "pyyaml"]))
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return folder


def build_cann(wheel, home):
    """Lay out a CANN installation in ``home``. Returns the variables that CANN's own set-up script would export."""
    binaries = [path for pattern in _BOUND_AT_IMPORT for path in (wheel / "torch_npu").glob(pattern)]
    undefined = run(["nm", "--dynamic", "--undefined-only", *binaries]).stdout.split()
    names = {name for name in undefined if _CANN_SYMBOL.match(name)}
    assert "aclInit" in names, f"no CANN symbols in {binaries}"
    libraries, stubs = home / "lib64", home / "stubs.c"
    for folder in ("lib64", "opp", "runtime", "compiler"):
        (home / folder).mkdir()
    # Weak, so that the definitions in cann.c win.
    stub = "__attribute__((weak)) long {}(void) {{ return 0; }}\n"
    stubs.write_text("".join(map(stub.format, sorted({*names, *_LOOKED_UP.split()}))))
    compiler = ["cc", "-shared", "-fPIC", "-Wall", "-Werror"]
    run([*compiler, HERE / "cann.c", stubs, "-o", libraries / "libascendcl.so"])
    # Links, so that the loader finds one library, with one state, under every name.
    for name in _OTHER_LIBRARIES:
        (libraries / f"lib{name}.so").symlink_to("libascendcl.so")
    search = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": search, "ASCEND_HOME_PATH": home, "ASCEND_OPP_PATH": home / "opp"}
