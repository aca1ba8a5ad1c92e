"""What the code around a value does with it, which tells a device from a word that happens to be "cuda"."""

from __future__ import annotations

import ast
import enum
import re
from typing import Any, NamedTuple

from accel.tools.check.tree import FUNCTIONS, Tree, argument, last_name, text_of

_DEVICE_WORDS = {"device", "devices", "dev", "devs", "accelerator"}
_OTHER_WORDS = {"path", "dir", "folder", "file", "filename", "label", "key", "prefix", "suffix", "tag", "msg"}
_OTHER_WORDS |= {"message", "help", "title", "description"}
_FACTORIES = re.compile(
    r"torch\.(\w+_like|\w+_window|zeros|ones|empty|empty_strided|full|eye|tensor|as_tensor|asarray|scalar_tensor|"
    r"rand|randn|randint|randperm|normal|arange|linspace|logspace|tri[lu]_indices|sparse_\w+_tensor|nn\.[A-Z]\w+)"
)
_MOVERS = {"to", "to_empty", "new_tensor", "new_zeros", "new_ones", "new_empty", "new_full"}
# Functions that take a device, or a collective library, by position.
_POSITIONS = {
    "torch.load": (1, "map_location"),
    "torch.jit.load": (1, "map_location"),
    "torch.set_default_device": (0, "device"),
    "torch.Generator": (0, "device"),
    "torch.cuda.set_device": (0, "device"),
    "accel.set_device": (0, "device"),
    "torch.distributed.init_device_mesh": (0, "device"),
    "torch.distributed.device_mesh.init_device_mesh": (0, "device"),
    "torch.distributed.device_mesh.DeviceMesh": (0, "device"),
    "torch.distributed.DeviceMesh": (0, "device"),
    "torch.is_autocast_enabled": (0, "device_type"),
    "torch.get_autocast_dtype": (0, "device_type"),
    "torch.set_autocast_dtype": (0, "device_type"),
    "torch.get_device_module": (0, "device_type"),
    "torch.distributed.init_process_group": (0, "backend"),
    "torch.distributed.new_group": (2, "backend"),
    "deepspeed.init_distributed": (0, "backend"),
}
_LOOKUPS = {"get", "getenv", "pop", "setdefault", "getattr", "setattr"}
_ABOUT_A_VENDOR = {"register", "impl", "is", "has", "available", "supports", "supported", "requires", "check"}
_OPTIONS = {"add_argument", "add_option", "option", "DEFINE_string"}


class Role(enum.Enum):
    PLACES = enum.auto()  # A tensor or module goes there, at once.
    STORED = enum.auto()  # Assigned, returned or passed on.
    COMPARED = enum.auto()
    TEXT = enum.auto()  # A key, a message, a docstring, an annotation or part of a longer string.


class Usage(NamedTuple):
    role: Role
    name: str = ""  # What the value is called where it ends up.
    holder: Any = None  # The target, parameter, call or comparison that receives it.
    listed: bool = False  # It is one of several in a list, tuple or set.


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def names_device(name: str) -> bool:
    parts = words(name)
    return name == "map_location" or (not _DEVICE_WORDS.isdisjoint(parts) and parts[-1] not in _OTHER_WORDS)


def is_factory(tree: Tree, call: ast.Call) -> bool:
    return bool(_FACTORIES.fullmatch(tree.resolve(call.func) or ""))


def usage_of(tree: Tree, node: ast.expr) -> Usage:
    listed = False
    for child, parent in tree.ancestry(node):
        if isinstance(parent, (ast.List, ast.Tuple, ast.Set)):
            if target := _unpacked_target(tree, child, parent):
                return Usage(Role.STORED, last_name(target), target)
            listed = True
        elif isinstance(parent, (ast.ListComp, ast.SetComp)) and child is parent.elt:
            listed = True
        elif isinstance(parent, ast.Dict) and child in parent.values:
            key = text_of(parent.keys[parent.values.index(child)])
            if names_device(key) or "backend" in words(key):
                return Usage(Role.STORED, key, parent, listed)
            # Elsewhere a dictionary is a table of what goes with which vendor.
            outer = usage_of(tree, parent)
            return outer if outer.name in ("device_map", "map_location") else Usage(Role.TEXT)
        elif not isinstance(parent, ast.BoolOp) and not (isinstance(parent, ast.IfExp) and child is not parent.test):
            return _received(tree, child, parent)._replace(listed=listed)
    return Usage(Role.TEXT)


def _unpacked_target(tree: Tree, child: ast.expr, values: Any) -> ast.expr | None:
    statement = tree.parents[values]
    if isinstance(statement, ast.Assign) and isinstance(targets := statement.targets[0], ast.Tuple):
        return targets.elts[values.elts.index(child)] if len(targets.elts) == len(values.elts) else None
    return None


def _received(tree: Tree, child: Any, parent: Any) -> Usage:
    if isinstance(parent, (ast.Compare, ast.MatchValue)):
        return Usage(Role.COMPARED, holder=parent)
    if isinstance(parent, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and child is parent.value:
        target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
        return Usage(Role.STORED, last_name(target), target)
    if isinstance(parent, (ast.For, ast.comprehension)) and child is parent.iter:
        return Usage(Role.STORED, last_name(parent.target), parent.target)
    if isinstance(parent, ast.arguments):
        positional = [*parent.posonlyargs, *parent.args]
        parameters = [*positional[len(positional) - len(parent.defaults) :], *parent.kwonlyargs]
        parameter = parameters[[*parent.defaults, *parent.kw_defaults].index(child)]
        return Usage(Role.STORED, parameter.arg, parameter)
    if isinstance(parent, ast.Return):
        function = tree.function_of(parent)
        return Usage(Role.STORED, getattr(function, "name", ""), function)
    if isinstance(parent, ast.keyword) and isinstance(call := tree.parents[parent], ast.Call):
        return _passed_by_name(tree, parent.arg or "", call)
    if isinstance(parent, ast.Call) and child is not parent.func:
        return _passed_by_position(tree, parent.args.index(child), parent)
    if isinstance(parent, ast.withitem):
        return Usage(Role.STORED, holder=parent)
    return Usage(Role.TEXT)


def _passed_by_name(tree: Tree, keyword: str, call: ast.Call) -> Usage:
    if keyword == "device" and (last_name(call) in _MOVERS or is_factory(tree, call)):
        return Usage(Role.PLACES, keyword, call)
    if keyword in ("default", "choices", "const"):
        flags = " ".join(map(text_of, [*call.args, argument(call, "dest")])).strip()
        return Usage(Role.STORED, flags or usage_of(tree, call).name, call)
    return Usage(Role.STORED, keyword, call)


def _passed_by_position(tree: Tree, index: int, call: ast.Call) -> Usage:
    function = last_name(call)
    if index == 0 and function in ("to", "to_empty") and isinstance(call.func, ast.Attribute):
        return Usage(Role.PLACES, "device", call)
    if function == "startswith":
        return Usage(Role.COMPARED, holder=call)
    place, name = _POSITIONS.get(tree.resolve(call.func) or "", (None, ""))
    if index == place:
        return Usage(Role.STORED, name, call)
    if index and function in _LOOKUPS | _OPTIONS:
        return Usage(Role.STORED, text_of(call.args[index - 1]), call)
    if isinstance(call.func, ast.Name):
        for definition in tree.bindings(function, call):
            if isinstance(definition, FUNCTIONS):
                parameters = [*definition.args.posonlyargs, *definition.args.args]
                if index < len(parameters):
                    return Usage(Role.STORED, parameters[index].arg, parameters[index])
    speaks = re.search(r"print|^log|^(info|debug|warn|warning|error|write|format|join|open|Path)$|Error$", function)
    return Usage(Role.TEXT) if speaks else Usage(Role.STORED, holder=call)


def later_uses(tree: Tree, usage: Usage) -> list[ast.expr]:
    """Where the variable or attribute that received a value is read."""
    if isinstance(usage.holder, (ast.Name, ast.arg)):
        return [*tree.loads(usage.holder, usage.name)]
    if isinstance(usage.holder, ast.Attribute):
        return [node for node in tree.attributes[usage.name] if isinstance(node.ctx, ast.Load)]
    return []


def serves_as_device(tree: Tree, usage: Usage) -> bool:
    if usage.role is Role.PLACES or names_device(usage.name):
        return True
    for node in later_uses(tree, usage):
        later = usage_of(tree, node)
        if later.role is Role.PLACES or later.name in ("device", "map_location"):
            return True
        if isinstance(later.holder, ast.Call) and tree.resolve(later.holder.func) == "torch.device":
            return True
    return False


def compared_with(tree: Tree, comparison: Any) -> list[ast.expr]:
    """The operands of a comparison, of ``startswith`` or of a ``case``."""
    if isinstance(comparison, ast.Compare):
        return [comparison.left, *comparison.comparators]
    if isinstance(comparison, ast.Call):
        return [getattr(comparison.func, "value", comparison.func), *comparison.args]
    match = next(parent for _, parent in tree.ancestry(comparison) if isinstance(parent, ast.Match))
    return [match.subject, comparison.value]


def _asks_or_registers(tree: Tree, node: ast.expr, usage: Usage) -> bool:
    if isinstance(usage.holder, ast.Call) and usage.name in ("device_type", "device_types"):
        return True
    return any(
        child is getattr(parent, "test", None)
        or (isinstance(parent, ast.Call) and not _ABOUT_A_VENDOR.isdisjoint(words(last_name(parent))))
        for child, parent in tree.ancestry(node)
    )


def why_not_replaceable(tree: Tree, node: ast.expr, usage: Usage) -> str | None:
    """Why a vendor's name here may be a label for that vendor, rather than a choice of what to run on."""
    if usage.listed:
        return "it is one of a list"
    if usage.role is Role.PLACES:
        return None
    if {"cuda", "gpu", "nccl", "nvidia"}.intersection(words(usage.name)):
        return f"`{usage.name}` may be meant to name CUDA itself"
    for scope in tree.scopes(node):
        if {"cuda", "nccl", "nvidia"}.intersection(words(getattr(scope, "name", ""))):
            return f"`{scope.name}` may be meant for CUDA alone"
    if _asks_or_registers(tree, node, usage):
        return "the function may register or ask something for CUDA alone"
    statement = next(parent for _, parent in tree.ancestry(node) if isinstance(parent, (ast.stmt, ast.arguments)))
    declaration = usage.holder if isinstance(usage.holder, ast.arg) else statement
    if not isinstance(declaration, FUNCTIONS):
        for part in ast.walk(declaration):
            if (getattr(part, "arg", "") or text_of(part) or last_name(part)) in ("choices", "Choice", "Literal"):
                return "the value must be one of a list of choices"
    for later in later_uses(tree, usage):
        if isinstance(parent := tree.parents[later], ast.Attribute) and parent.attr == "type":
            later = parent
        found = usage_of(tree, later)
        if found.role is Role.COMPARED:
            others = [other for other in compared_with(tree, found.holder) if other is not later]
            if not all(isinstance(other, (ast.Constant, ast.Tuple, ast.List, ast.Set)) for other in others):
                return f"`{usage.name}` is compared with another value"
    return None
