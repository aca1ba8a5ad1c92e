"""Writes to gathered ZeRO-3 parameters that are thrown away when the block ends."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from accel.tools.check.findings import Match
from accel.tools.check.tree import Tree, argument, is_constant, last_name, position
from accel.tools.check.values import values_of

Path = tuple[str, ...]

# These give the same memory under another name.
_VIEWS = {"parameters", "named_parameters", "modules", "values", "detach", "view", "narrow", "t", "flatten", "reshape"}
_WRAPPERS = {"list", "tuple", "enumerate", "reversed"}
_WRITERS = {"load_state_dict", "_load_from_state_dict", "reset_parameters"}
_NOT_WRITERS = {"requires_grad_", "share_memory_", "detach_", "clip_grad_norm_", "clip_grad_value_"}


def lost_writes(tree: Tree) -> Iterator[Match]:
    for item in tree.nodes[ast.withitem]:
        manager = item.context_expr
        for call in values_of(tree, manager) if isinstance(manager, ast.Name) else [manager]:
            if isinstance(call, ast.IfExp):
                call = call.body
            if not isinstance(call, ast.Call) or not (problem := _read_only(tree, call)):
                continue
            parameters = [*call.args, *(one.value for one in call.keywords if one.arg == "params")]
            paths = {path for node in parameters for path in _paths_in(tree, node)}
            paths.update(_paths_in(tree, item.optional_vars, follow=False) if item.optional_vars else ())
            if write := _first_write(tree, tree.parents[item].body, paths):
                reason = f"This write is lost or differs between ranks: line {call.lineno} gathers {problem[0]}."
                yield Match(write, "AC207", reason, problem[1])


def _read_only(tree: Tree, call: ast.Call) -> tuple[str, str] | None:
    dotted = tree.resolve(call.func) or last_name(call)
    if any(item.arg is None for item in call.keywords):
        return None
    if dotted.endswith("GatheredParameters"):
        rank = argument(call, "modifier_rank", 1)
        if rank is None or is_constant(rank, None):
            return "with no `modifier_rank`", "Pass `modifier_rank=0`, or use `accel.gathered(..., write=True)`."
    elif dotted == "accel.gathered" and ((write := argument(call, "write")) is None or is_constant(write, False)):
        return "for reading only", "Pass `write=True`."
    return None


def _path(node: ast.AST | None) -> Path:
    """``("model", "head")`` for ``model.head.data[0]``; empty for whatever may be a copy."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, (ast.Subscript, ast.Starred)):
        return _path(node.value)
    if isinstance(node, ast.Attribute):
        owner = _path(node.value)
        return owner if node.attr in ("data", "T") or not owner else (*owner, node.attr)
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in _VIEWS:
            return _path(node.func.value)
        if last_name(node) in _WRAPPERS and node.args:
            return _path(node.args[0])
    return ()


def _paths_in(tree: Tree, node: ast.AST, follow: bool = True) -> Iterator[Path]:
    if not (path := _path(node)):
        for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
            yield from _paths_in(tree, child, follow)
        return
    yield path
    if follow and isinstance(node, ast.Name):
        for value in filter(None, values_of(tree, node)):
            yield from _paths_in(tree, value, follow=False)


def _touches(node: ast.AST | None, paths: set[Path], whole_module: bool = False) -> bool:
    path = _path(node)
    if not path or "grad" in path:
        return False
    return any(path[: len(known)] == known or (whole_module and known[: len(path)] == path) for known in paths)


def _first_write(tree: Tree, block: list[ast.stmt], paths: set[Path]) -> ast.AST | None:
    parts = [part for statement in block for part in ast.walk(statement) if hasattr(part, "lineno")]
    for node in sorted(parts, key=position):
        if any(_touches(target, paths) for target in _written(tree, node)):
            return node
        if isinstance(node, ast.Call) and last_name(node) in _WRITERS:
            if _touches(getattr(node.func, "value", None), paths, whole_module=True):
                return node
        elif isinstance(node, ast.For):
            _follow(node.target, node.iter, paths)
        elif isinstance(node, ast.Assign):
            _follow(node.targets[0], node.value, paths)
    return None


def _follow(target: ast.expr, value: ast.expr, paths: set[Path]) -> None:
    """Note the names that a loop or an assignment gives to the gathered parameters."""
    if isinstance(value, ast.Call) and last_name(value) == "zip" and isinstance(target, ast.Tuple):
        for part, source in zip(target.elts, value.args, strict=False):
            _follow(part, source, paths)
    elif isinstance(target, ast.Tuple) and target.elts:
        _follow(target.elts[-1], value, paths)
    elif isinstance(target, ast.Name):
        shares = _touches(value, paths) and last_name(value) not in ("shape", "ndim", "dtype", "device")
        if shares and last_name(getattr(value, "value", None)) != "shape":
            paths.add((target.id,))
        else:
            paths.discard((target.id,))


def _written(tree: Tree, node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.AugAssign):
        return [node.target]
    if isinstance(node, ast.Assign):
        return [one for one in node.targets if isinstance(one, ast.Subscript) or getattr(one, "attr", "") == "data"]
    if not isinstance(node, ast.Call):
        return []
    name, out = last_name(node), argument(node, "out")
    if out:
        return [out]
    if name == "broadcast" or name.endswith("init_method") or name == "_init_weights":
        return node.args[:1]
    if not name.endswith("_") or name.endswith("__") or name in _NOT_WRITERS:
        return []
    is_method = isinstance(node.func, ast.Attribute) and not tree.resolve(node.func)
    return [node.func.value] if is_method and isinstance(node.func, ast.Attribute) else node.args[:1]
