"""The conditions and ``try`` blocks that code runs under."""

import ast
import re
from collections.abc import Iterator

from accel.tools.check.findings import DEVICE_TYPE, Match
from accel.tools.check.tree import Tree, elements, last_name, text_of
from accel.tools.check.vendors import code_for
from accel_backends import Backend

_CUDA_PROBES = ("torch.cuda.is_available", "torch.cuda.is_initialized", "torch.cuda.device_count", "torch.version.cuda")


def conditions(tree: Tree, node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The tests that lead to a node, each with the outcome it must have had."""
    for child, parent in tree.ancestry(node):
        if isinstance(parent, ast.If) and child is not parent.test:
            yield from _implied(parent.test, child in parent.body)
        elif isinstance(parent, ast.IfExp) and child is not parent.test:
            yield from _implied(parent.test, child is parent.body)
        elif isinstance(parent, ast.BoolOp):
            for earlier in parent.values[: parent.values.index(child)]:
                yield from _implied(earlier, isinstance(parent.op, ast.And))
        if isinstance(child, ast.stmt) and child in (block := getattr(parent, "body", ())):
            for statement in block[: block.index(child)]:
                if isinstance(statement, ast.If) and isinstance(statement.body[-1], (ast.Return, ast.Continue)):
                    yield from _implied(statement.test, False)


def _implied(test: ast.expr, outcome: bool) -> Iterator[tuple[ast.expr, bool]]:
    """Split a test at ``not``, at an ``and`` that held and at an ``or`` that failed."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _implied(test.operand, not outcome)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == outcome:
        for value in test.values:
            yield from _implied(value, outcome)
    else:
        yield test, outcome


def _matched_strings(test: ast.expr, outcome: bool) -> set[str]:
    """The strings of which a value must have matched one, for the test to have had this outcome."""
    if outcome and isinstance(test, ast.Call) and last_name(test) == "startswith":
        return set(map(text_of, test.args[:1])) - {""}
    equality = (ast.Eq, ast.In) if outcome else (ast.NotEq, ast.NotIn)
    if not isinstance(test, ast.Compare) or len(test.ops) != 1 or not isinstance(test.ops[0], equality):
        return set()
    return {text_of(part) for side in (test.left, *test.comparators) for part in elements(side)} - {""}


def only_on_cuda(tree: Tree, node: ast.AST) -> bool:
    """Whether the code is in a branch that no other backend takes."""
    shares_nccl = len(tree.vendors.libraries.get("nccl", ())) > 1
    pattern = r"cuda(:\d*)?" if shares_nccl else r"cuda(:\d*)?|nccl"
    for test, outcome in conditions(tree, node):
        strings = _matched_strings(test, outcome)
        if strings and all(re.fullmatch(pattern, string) for string in strings):
            return True
        probe = test.func if isinstance(test, ast.Call) else test
        asks = last_name(probe) in ("is_cuda", "is_torch_cuda_available") or tree.resolve(probe) in _CUDA_PROBES
        if outcome and asks:
            return True
    return False


def asks_accel(tree: Tree, node: ast.AST) -> bool:
    """Whether this is ``accel.get_backend().name`` or ``.collectives``, directly or by way of ``backend = ...``."""
    if not isinstance(node, ast.Attribute) or node.attr not in ("name", "collectives"):
        return False
    return all(tree.is_call(value, "accel.get_backend") for value in tree.values_of(node.value))


def guarded_by_accel(tree: Tree, node: ast.AST) -> bool:
    """Under ``if accel.get_backend().name == "cuda":`` a vendor's own code is what the author wants."""
    vendor_names = {*tree.vendors.accelerators, *tree.vendors.libraries}
    for test, outcome in conditions(tree, node):
        strings = _matched_strings(test, outcome)
        operands = [test.left, *test.comparators] if isinstance(test, ast.Compare) else []
        if strings and strings <= vendor_names and any(asks_accel(tree, operand) for operand in operands):
            return True
    return False


def guard_match(node: ast.AST, test: str, backend: Backend, use: str = f'compare `{DEVICE_TYPE}` with "cpu"') -> Match:
    """The match for a ``test`` that singles out one backend, with what to ``use`` instead."""
    reason = f"`{test}` singles out {backend.title}, so other accelerators may be treated like the CPU."
    guard = f'if {DEVICE_TYPE} == "{backend.name}":'
    advice = f"For any accelerator, {use}; if the code needs {backend.title}, keep it under `{guard}`."
    return Match(node, code_for(backend, "AC109"), reason, advice)


def failure_is_caught(tree: Tree, node: ast.AST, errors: set[str]) -> bool:
    """Whether a ``try`` or ``suppress`` of the same function swallows one of ``errors`` raised at ``node``."""
    caught: list[ast.expr] = []
    for child, parent in tree.ancestry(node):
        if isinstance(parent, (ast.FunctionDef, ast.AsyncFunctionDef)):
            break
        if hasattr(parent, "handlers") and child in parent.body:
            for handler in parent.handlers:
                if not isinstance(handler.body[-1], ast.Raise):
                    caught += elements(handler.type or ast.Name("BaseException"))
        elif isinstance(parent, ast.With) and child in parent.body:
            managers = [item.context_expr for item in parent.items if last_name(item.context_expr) == "suppress"]
            caught += [error for manager in managers for error in getattr(manager, "args", ())]
    return not {*errors, "Exception", "BaseException"}.isdisjoint(map(last_name, caught))
