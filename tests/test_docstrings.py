"""The API reference is built from docstrings, so those of public names must match the code, in Google's style."""

import ast
import enum
import inspect
import sys
import textwrap

import docstring_parser
import pytest

import accel
import accel_backends
from accel.errors import require_int

MODULES = (accel, accel.nn, accel.data, accel.hf, accel_backends)
ERRORS = {name for name in accel.__all__ if name.endswith("Error")}


def is_ours(value):
    return value.__module__.startswith(("accel", __name__))


def public_methods(cls):
    """Those that a user calls. A hook of another library's base class, such as on_save(), is that library's to call."""
    foreign = {name for base in cls.__mro__ if not is_ours(base) for name in vars(base)}
    for name, member in inspect.getmembers(cls, inspect.isfunction):
        is_public = name in ("__call__", "forward") or not (name.startswith("_") or name in foreign)
        if is_public and is_ours(member):
            yield member


def faults_of(value):
    """What the docstring of a function, or of a class and its methods, leaves out or gets wrong."""
    if not inspect.isclass(value):
        return function_faults(value, value.__doc__)
    faults = [f"{method.__name__}(): {fault}" for method in public_methods(value) for fault in faults_of(method)]
    if hasattr(value, "_fields"):
        return faults + name_faults(value._fields, parse(value.__doc__), "attribute")
    builder = next(base for base in value.__mro__ if "__init__" in vars(base))
    if is_ours(builder) and not issubclass(value, enum.Enum):
        return faults + function_faults(builder.__init__, builder.__doc__)
    return faults


def parse(text):
    return docstring_parser.parse(text or "", docstring_parser.Style.GOOGLE)


def function_faults(function, text):
    if not text:
        return ["there is no docstring"]
    docstring, signature = parse(text), inspect.signature(function)
    faults = name_faults([name for name in signature.parameters if name != "self"], docstring, "param")
    has_result = signature.return_annotation not in (None, "None")
    if has_result and not docstring.many_returns and not text.startswith(("Return", "Yield")):
        faults.append("Returns is missing")
    if not function.__module__.startswith("accel_backends"):
        documented = " ".join(entry.type_name for entry in docstring.raises)
        raised, validates = errors_of(function)
        faults += [f"Raises lacks {name}" for name in sorted(raised) if name not in documented]
        if validates and not raised and not documented:
            faults.append("Raises is missing")
    return faults


def name_faults(names, docstring, kind):
    section = {"param": "Args", "attribute": "Attributes"}[kind]
    entries = [entry for entry in docstring.params if entry.args[0] == kind and entry.description]
    described = [name.strip(" *\\") for entry in entries for name in entry.arg_name.split(",")]
    missing = [f"{section} lacks {name}" for name in names if name not in described]
    return missing + [f"{section} has {name}, which does not exist" for name in described if name not in names]


def errors_of(function):
    """The public errors that a function raises, and whether it calls a validator such as require_int.

    The private functions of its own module count as a part of it.
    """
    function = inspect.unwrap(function)
    raised, validates = set(), False
    functions = [function]
    for current in functions:
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(current)))):
            if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
                raised |= {ast.unparse(node.exc.func).rpartition(".")[2]} & ERRORS
            elif isinstance(node, ast.Call):
                name = ast.unparse(node.func)
                validates |= name.rpartition(".")[2].lstrip("_").startswith("require_")
                helper = vars(sys.modules[function.__module__]).get(name)
                if name.startswith("_") and inspect.isfunction(helper) and helper not in functions:
                    functions.append(helper)
    return raised, validates


@pytest.mark.parametrize(
    ("module", "name"), [pytest.param(each, name, id=name) for each in MODULES for name in each.__all__]
)
def test_docstring_covers_the_arguments_the_result_and_the_errors(module, name):
    faults = faults_of(getattr(module, name))
    assert not faults, "\n".join(faults)


def _refuse():
    raise accel.StateError("no")


def test_each_kind_of_fault_would_be_noticed():
    class Careless:
        """Holds a size.

        Args:
            length: Its former name.
        """

        def __init__(self, size: int) -> None:
            require_int("size", size)

        def load(self) -> int:
            """Load it."""
            return _refuse()

        def save(self) -> None:
            pass

    assert faults_of(Careless) == [
        "load(): Returns is missing",
        "load(): Raises lacks StateError",
        "save(): there is no docstring",
        "Args lacks size",
        "Args has length, which does not exist",
        "Raises is missing",
    ]
