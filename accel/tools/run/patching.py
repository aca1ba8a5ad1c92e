"""The three ways in which torch is patched: a function, a module's attributes, and a C type."""

import ctypes
import functools
import importlib
import inspect
from collections.abc import Callable, Container, Mapping
from types import ModuleType, TracebackType
from typing import Any

import torch
from torch.jit import _builtins

from accel.errors import DeviceError
from accel.tools.run.callers import OWN_FOLDER, called_by_outsider, called_by_user

Function = Callable[..., Any]

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_NEW_SLOT = 65  # Py_tp_new


def replace(owner: Any, name: str, replacement: Function) -> None:
    """Make ``owner.name(...)`` call ``replacement(original, ...)``, for everyone. A missing name is passed over."""
    if (original := getattr(owner, name, None)) is None:
        return
    wrapper = functools.wraps(original)(_wrap(original, replacement))
    if isinstance(owner, ModuleType):  # Pickle saves a function as the place where it can be found.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)
    if operator := _builtins._find_builtin(original):
        _builtins._register_builtin(wrapper, operator)  # TorchScript knows torch's functions by identity.


def _wrap(original: Function, replacement: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return replacement(original, *args, **kwargs)
        except BaseException as error:
            if own := error.__traceback__:  # Python 3.10 puts this first entry back.
                error.__traceback__ = own.tb_next = _without_own_frames(own)
            raise

    return wrapper


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(OWN_FOLDER):
        entry = entry.tb_next
    return entry


def by_name(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, all as keywords."""
    if len(args) > len(names := _positional_names(function)) or not kwargs.keys().isdisjoint(names[: len(args)]):
        inspect.signature(function).bind(*args, **kwargs)  # Raises Python's own TypeError.
    return {**dict(zip(names, args, strict=False)), **kwargs}


@functools.cache
def _positional_names(function: Function) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def disguise(module: ModuleType, values: Mapping[str, Any], shared: Container[str] = ()) -> None:
    """Give the user's code other values for some attributes, and libraries those that are ``shared``.

    torch and the libraries that know every device keep the very objects that torch defined.
    """

    def attribute(name: str, real: Any, shown: Any) -> property:
        is_shown = called_by_outsider if name in shared else called_by_user

        def get(module: ModuleType) -> Any:
            value = vars(module)[name]  # If someone has patched it in turn, that is what everyone gets.
            return shown if value is real and is_shown() else value

        def assign(module: ModuleType, value: Any) -> None:
            vars(module)[name] = real if value is shown else value

        return property(get, assign)

    members: dict[str, Any] = {name: attribute(name, vars(module)[name], shown) for name, shown in values.items()}
    members["__reduce__"] = lambda module: (importlib.import_module, (module.__name__,))  # For dill and cloudpickle.
    module.__class__ = type("module", (type(module),), members)


def set_on_c_type(kind: type, name: str, value: Any) -> None:
    """Patch a C type in place. A stand-in class would fail ``type(x) is torch.device``, TorchScript and dynamo."""
    words = (ctypes.c_ulong * 28).from_address(id(kind))
    # tp_flags is word 21 in ordinary builds of CPython, and later in those with a larger object header.
    flags = next((index for index in range(21, len(words)) if words[index] == kind.__flags__), None)
    if flags is None:
        raise DeviceError(f"accel run cannot patch {kind.__name__} in this Python. Use a standard build of CPython.")
    immutable = words[flags] & _IMMUTABLE_TYPE
    words[flags] &= ~_IMMUTABLE_TYPE
    try:
        setattr(kind, name, value)
    finally:
        words[flags] |= immutable


def constructor_of(kind: type) -> Function:
    """A C type's own ``__new__``. The attribute would not do: it looks the slot up afresh, and finds a replacement."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    new = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 4)(get_slot(kind, _NEW_SLOT))
    return lambda cls, /, *args, **kwargs: new(cls, args, kwargs)


def replace_constructor(kind: type, replacement: Function) -> None:
    """Make ``kind(...)`` call ``replacement(original, kind, ...)``."""
    set_on_c_type(kind, "__new__", staticmethod(_wrap(constructor_of(kind), replacement)))


def hide_from_dynamo(*modules: ModuleType) -> None:
    """Keep dynamo from compiling these modules' functions by themselves. It still traces through them."""
    members = [member for module in modules for member in vars(module).values()]
    members += [member for kind in members if isinstance(kind, type) for member in vars(kind).values()]
    codes = [member.__code__ for member in members if inspect.isfunction(member)]
    for code in codes:
        if code.co_filename.startswith(OWN_FOLDER):
            torch._dynamo.eval_frame.skip_code(code)
            codes.extend(filter(inspect.iscode, code.co_consts))
