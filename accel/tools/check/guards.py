"""Branches that only one vendor takes."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator

from accel.tools.check.tree import Tree, last_name, text_of

_CUDA = re.compile(r"cuda(:\d*)?|nccl")
_VENDORS = re.compile(r"cuda|hpu|npu|nccl|hccl")
_PROBES = ("torch.cuda.is_available", "torch.cuda.is_initialized", "torch.cuda.device_count", "torch.version.cuda")


def conditions(tree: Tree, node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The tests that lead to a node, each with the outcome it must have had."""
    for child, parent in tree.ancestry(node):
        if isinstance(parent, ast.If) and child is not parent.test:
            yield from _facts(parent.test, child in parent.body)
        elif isinstance(parent, ast.IfExp) and child is not parent.test:
            yield from _facts(parent.test, child is parent.body)
        elif isinstance(parent, ast.BoolOp):
            for earlier in parent.values[: parent.values.index(child)]:
                yield from _facts(earlier, isinstance(parent.op, ast.And))
        if isinstance(child, ast.stmt) and child in (block := getattr(parent, "body", ())):
            for statement in block[: block.index(child)]:
                if isinstance(statement, ast.If) and isinstance(statement.body[-1], (ast.Return, ast.Continue)):
                    yield from _facts(statement.test, False)


def _facts(test: ast.expr, outcome: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _facts(test.operand, not outcome)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == outcome:
        for value in test.values:
            yield from _facts(value, outcome)
    else:
        yield test, outcome


def _equals(test: ast.expr, outcome: bool, wanted: Callable[[str], object]) -> bool:
    if not isinstance(test, ast.Compare) or len(test.ops) != 1:
        return False
    sides = [part for side in (test.left, *test.comparators) for part in getattr(side, "elts", [side])]
    texts = [text for text in map(text_of, sides) if text]
    holds = isinstance(test.ops[0], (ast.Eq, ast.In) if outcome else (ast.NotEq, ast.NotIn))
    return holds and bool(texts) and all(map(wanted, texts))


def only_on_cuda(tree: Tree, node: ast.AST) -> bool:
    for test, outcome in conditions(tree, node):
        if _equals(test, outcome, _CUDA.fullmatch):
            return True
        probe = test.func if isinstance(test, ast.Call) else test
        if outcome and (last_name(probe) in ("is_cuda", "is_torch_cuda_available") or tree.resolve(probe) in _PROBES):
            return True
        prefix = isinstance(test, ast.Call) and last_name(test) == "startswith" and test.args
        if outcome and prefix and _CUDA.fullmatch(text_of(prefix[0])):
            return True
    return False


def asks_accel(tree: Tree, node: ast.AST) -> bool:
    """Whether this is ``accel.get_backend().name`` or ``.collectives``, directly or by way of ``backend = ...``."""
    if not isinstance(node, ast.Attribute) or node.attr not in ("name", "collectives"):
        return False
    owner = node.value
    values = map(tree.assigned, tree.bindings(owner.id, owner)) if isinstance(owner, ast.Name) else [owner]
    return {isinstance(value, ast.Call) and tree.resolve(value.func) for value in values} == {"accel.get_backend"}


def chosen_through_accel(tree: Tree, node: ast.AST) -> bool:
    """Under ``if accel.get_backend().name == "cuda":`` a vendor's own code is what the author wants."""
    return any(
        isinstance(test, ast.Compare)
        and _equals(test, outcome, _VENDORS.fullmatch)
        and any(asks_accel(tree, side) for side in (test.left, *test.comparators))
        for test, outcome in conditions(tree, node)
    )


def failure_is_caught(tree: Tree, node: ast.AST, errors: set[str]) -> bool:
    """Whether a ``try`` or ``suppress`` of the same function swallows one of ``errors`` raised at ``node``."""
    errors = errors | {"Exception", "BaseException"}
    for child, parent in tree.ancestry(node):
        if isinstance(parent, (ast.FunctionDef, ast.AsyncFunctionDef)):
            break
        caught: list[ast.expr] = []
        if hasattr(parent, "handlers") and child in parent.body:
            for handler in parent.handlers:
                if not isinstance(handler.body[-1], ast.Raise):
                    caught += getattr(handler.type, "elts", [handler.type or ast.Name("BaseException")])
        elif isinstance(parent, ast.With) and child in parent.body:
            managers = [item.context_expr for item in parent.items if last_name(item.context_expr) == "suppress"]
            caught += [error for manager in managers for error in getattr(manager, "args", ())]
        if errors.intersection(map(last_name, caught)):
            return True
    return False
