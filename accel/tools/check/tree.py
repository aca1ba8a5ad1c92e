"""A parsed file, indexed in one walk, and what its names refer to."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from accel.tools.check.source import Source

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FIELDS_WITHOUT_NODES = {"ctx", "op", "ops", "id", "attr", "arg", "kind", "type_comment", "conversion", "level"}
_BINDING_FIELDS = {
    "FunctionDef": "name",
    "AsyncFunctionDef": "name",
    "ClassDef": "name",
    "ExceptHandler": "name",
    "MatchAs": "name",
    "MatchStar": "name",
    "MatchMapping": "rest",
    "arg": "arg",
}
# `amp = torch.cuda.amp` is followed like an import.
MODULES = {"torch", "torch.cuda", "torch.cuda.amp", "torch.amp", "torch.distributed", "torch.npu", "torch.hpu"}
_ROOTS = {"torch", "torch_npu", "habana_frameworks", "deepspeed", "accel"}
_STARRED = {"torch": {"cuda", "device", "autocast"}, "torch.cuda.amp": {"autocast", "GradScaler"}}
_fields: dict[type, tuple[str, ...]] = {}


class Tree:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.module = source.parse()
        self.parents: dict[ast.AST, Any] = {}
        self.nodes: dict[type, list[Any]] = defaultdict(list)
        self._walk()
        self.attributes: dict[str, list[ast.Attribute]] = _grouped(self.nodes[ast.Attribute], "attr")
        self.keywords: dict[str, list[ast.keyword]] = _grouped(self.nodes[ast.keyword], "arg")
        self.names: dict[str, list[ast.Name]] = _grouped(self.nodes[ast.Name], "id")
        self.strings: list[Any] = [node for node in self.nodes[ast.Constant] if type(node.value) is str]
        self.claimed: set[ast.AST] = set()  # Nodes that are part of a larger finding.
        self._definitions = self._collect_definitions()
        self._scoped: dict[str, dict[ast.AST, list[Any]]] = {}

    def _walk(self) -> None:
        """This loop is most of the command's own time; ``ast.walk`` takes twice as long."""
        parents, nodes, node_type = self.parents, self.nodes, ast.AST
        leaves = (ast.Name, ast.Constant)
        queue: list[Any] = [self.module]
        for node in queue:
            kind = type(node)
            nodes[kind].append(node)
            if kind in leaves:
                continue
            if (fields := _fields.get(kind)) is None:
                fields = _fields[kind] = tuple(name for name in kind._fields if name not in _FIELDS_WITHOUT_NODES)
            for field in fields:
                value = getattr(node, field)
                if type(value) is list:
                    for child in value:
                        if isinstance(child, node_type):
                            parents[child] = node
                            queue.append(child)
                elif isinstance(value, node_type):
                    parents[value] = node
                    queue.append(value)

    def _collect_definitions(self) -> dict[str, list[Any]]:
        found = defaultdict(list)
        for kind, field in _BINDING_FIELDS.items():
            for node in self.nodes[getattr(ast, kind)]:
                found[getattr(node, field)].append(node)
        for alias in self.nodes[ast.alias]:
            found[bound_name(alias)].append(alias)
        return found

    # Structure.

    def ancestry(self, node: ast.AST) -> Iterator[tuple[Any, Any]]:
        """Pairs of child and parent, from ``node`` up to the module."""
        while (parent := self.parents.get(node)) is not None:
            yield node, parent
            node = parent

    def call_of(self, node: ast.AST) -> ast.Call | None:
        parent = self.parents.get(node)
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def method_calls(self, *names: str) -> Iterator[tuple[ast.Attribute, ast.Call]]:
        for name in names:
            for attribute in self.attributes.get(name, ()):
                if call := self.call_of(attribute):
                    yield attribute, call

    def function_of(self, node: ast.AST) -> Any:
        """The function whose call runs ``node``, or None if importing the file runs it."""
        return next((scope for scope in self.scopes(node) if isinstance(scope, FUNCTIONS)), None)

    def in_annotation(self, node: ast.AST) -> bool:
        return any(
            child is getattr(parent, "annotation", None) or child is getattr(parent, "returns", None)
            for child, parent in self.ancestry(node)
        )

    def texts_listed_with(self, node: ast.AST) -> set[str]:
        """The strings of the list, tuple or set that holds ``node``."""
        return set(map(text_of, getattr(self.parents[node], "elts", ())))

    def outermost_fstring(self, node: ast.AST) -> ast.JoinedStr | None:
        strings = [parent for _, parent in self.ancestry(node) if isinstance(parent, ast.JoinedStr)]
        return strings[-1] if strings else None

    def claim(self, *nodes: ast.AST) -> None:
        self.claimed.update(part for node in nodes for part in ast.walk(node))

    # Names.

    def scopes(self, node: ast.AST) -> Iterator[Any]:
        """The scopes around a node, innermost first. Defaults and decorators belong to the scope outside."""
        walrus = isinstance(owner := self.parents.get(node), ast.NamedExpr) and owner.target is node
        outermost_iterable = None
        for child, parent in self.ancestry(node):
            if isinstance(parent, ast.comprehension) and child is parent.iter:
                outermost_iterable = parent
            elif isinstance(parent, _COMPREHENSIONS):
                if not walrus and parent.generators[0] is not outermost_iterable:
                    yield parent
            elif isinstance(parent, (*FUNCTIONS, ast.ClassDef)):
                parameter = isinstance(node, ast.arg) and child is self.parents[node]
                if parameter or isinstance(child, ast.stmt) or child is parent.body:
                    yield parent
        yield self.module

    def _declared(self, kind: type, name: str, scope: ast.AST) -> bool:
        return any(name in node.names and next(self.scopes(node)) is scope for node in self.nodes[kind])

    def _bindings_by_scope(self, name: str) -> dict[ast.AST, list[Any]]:
        if name not in self._scoped:
            stores = [node for node in self.names.get(name, ()) if not isinstance(node.ctx, ast.Load)]
            found = self._scoped[name] = defaultdict(list)
            for node in sorted([*self._definitions.get(name, ()), *stores], key=position):
                scopes = self.scopes(node)
                scope = next(scopes)
                while self._declared(ast.Nonlocal, name, scope):
                    scope = next((outer for outer in scopes if isinstance(outer, FUNCTIONS)), None)
                found[self.module if self._declared(ast.Global, name, scope) else scope].append(node)
        return self._scoped[name]

    def bindings(self, name: str, node: ast.AST) -> list[Any]:
        """Whatever binds the variable that ``name`` means at ``node``, in source order."""
        found = self._bindings_by_scope(name)
        for depth, scope in enumerate(self.scopes(node) if found else ()):
            if self._declared(ast.Global, name, scope):
                return found.get(self.module, [])
            if scope in found and not (depth and isinstance(scope, ast.ClassDef)):
                return found[scope]
        return []

    def loads(self, binding: ast.AST, name: str) -> list[ast.Name]:
        nodes = self.names.get(name, ())
        return [node for node in nodes if isinstance(node.ctx, ast.Load) and binding in self.bindings(name, node)]

    def assigned(self, target: ast.AST) -> ast.expr | None:
        """The value of the plain assignment whose target this is."""
        parent = self.parents[target]
        return parent.value if isinstance(parent, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) else None

    def imported(self, alias: ast.alias) -> str:
        """The dotted name of what an import binds. Relative ones start with a dot."""
        statement = self.parents[alias]
        if isinstance(statement, ast.ImportFrom):
            return f"{'.' * statement.level}{statement.module or ''}.{alias.name}"
        return alias.name if alias.asname else bound_name(alias)

    def _meaning(self, binding: ast.AST, depth: int) -> str | None:
        if isinstance(binding, ast.alias):
            return self.imported(binding)
        value = self.assigned(binding) if isinstance(binding, ast.Name) and depth < 3 else None
        dotted = self.resolve(value, depth + 1) if value else None
        return dotted if dotted in MODULES else None

    def _real_bindings(self, name: ast.Name) -> list[Any]:
        """Without the `torch = None` that follows a failed import."""
        return [node for node in self.bindings(name.id, name) if not is_constant(self.assigned(node), None)]

    def resolve(self, node: ast.AST, depth: int = 0) -> str | None:
        """The dotted name that an expression such as ``c.amp.autocast`` stands for, if it comes from an import."""
        tail = ""
        while isinstance(node, ast.Attribute):
            tail = f".{node.attr}{tail}"
            node = node.value
        if not isinstance(node, ast.Name):
            return None
        if root := self._unambiguous.get(node.id):
            return root + tail
        bindings = self._real_bindings(node)
        if not bindings:
            root = self._unbound_meaning(node.id)
        else:
            same_scope = next(self.scopes(node)) is next(self.scopes(bindings[0]))
            earlier = [other for other in bindings if not same_scope or self._bound_before(other, node)]
            root = self._meaning((earlier or bindings)[-1], depth)
        return root and root + tail

    def _bound_before(self, binding: ast.AST, node: ast.Name) -> bool:
        value = self.assigned(binding)
        return position(binding) < position(node) and not (value and node in ast.walk(value))

    def is_certain(self, node: ast.AST) -> bool:
        """Whether the name at the root of an expression has one meaning, whichever way the program went."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return not isinstance(node, ast.Name) or len({self._meaning(one, 0) for one in self._real_bindings(node)}) < 2

    def _unbound_meaning(self, name: str) -> str | None:
        if name == "torch":  # From a star import.
            return name
        return next((f"{module}.{name}" for module in self.starred if name in _STARRED.get(module, ())), None)

    @cached_property
    def starred(self) -> dict[str, ast.alias]:
        return {self.imported(alias).removesuffix(".*"): alias for alias in self._definitions.get("*", ())}

    @cached_property
    def _unambiguous(self) -> dict[str, str]:
        """Names that mean one import throughout the file, and so need no search of scopes."""
        found = {}
        for name in {bound_name(alias) for alias in self.nodes[ast.alias]}:
            bindings = self._bindings_by_scope(name)
            meanings = {isinstance(node, ast.alias) and self.imported(node) for node in bindings.get(self.module, ())}
            if len(bindings) == len(meanings) == 1 and (meaning := meanings.pop()):
                found[name] = meaning
        return found

    @cached_property
    def references(self) -> dict[str, list[ast.expr]]:
        """Each whole dotted expression that leads into torch, a vendor's package, DeepSpeed or accel, by its name."""
        aliases = [alias for alias in self.nodes[ast.alias] if self.imported(alias).partition(".")[0] in _ROOTS]
        starred = [name for module in self.starred for name in _STARRED.get(module, ())]
        pending = list({"torch", *map(bound_name, aliases), *starred})
        found = defaultdict(list)
        for name in pending:
            node: Any
            for node in self.names.get(name, ()):
                while isinstance(parent := self.parents[node], ast.Attribute):
                    node = parent
                if not (dotted := self.resolve(node)) or (
                    isinstance(node, ast.Name) and type(node.ctx) is not ast.Load
                ):
                    continue
                targets = parent.targets if dotted in MODULES and isinstance(parent, ast.Assign) else []
                if len(targets) == 1 and isinstance(targets[0], ast.Name):
                    pending += {targets[0].id}.difference(pending)
                else:
                    found[dotted].append(node)
        return dict(found)

    def uses(self, *names: str) -> Iterator[ast.expr]:
        for name in names:
            yield from self.references.get(name, ())

    def calls(self, *names: str) -> Iterator[ast.Call]:
        return filter(None, map(self.call_of, self.uses(*names)))

    def under(self, *modules: str) -> Iterator[tuple[str, ast.expr]]:
        """References to these modules and to what is in them."""
        prefixes = tuple(f"{module}." for module in modules)
        for dotted, nodes in self.references.items():
            if dotted in modules or dotted.startswith(prefixes):
                yield from ((dotted, node) for node in nodes)


def _grouped(nodes: list[Any], field: str) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[getattr(node, field)].append(node)
    return groups


def position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def last_name(node: ast.AST | None) -> str:
    """``c`` for ``a.b.c``, ``c()`` and ``a["c"]``."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Subscript):
        return text_of(node.slice) or last_name(node.value)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def text_of(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def is_constant(node: ast.AST | None, value: bool | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def argument(call: ast.Call, keyword: str, index: int | None = None) -> ast.expr | None:
    if index is not None and index < len(call.args):
        return call.args[index]
    return next((item.value for item in call.keywords if item.arg == keyword), None)


def unpacks(call: ast.Call) -> bool:
    return any(isinstance(item, ast.Starred) for item in call.args) or any(not item.arg for item in call.keywords)
