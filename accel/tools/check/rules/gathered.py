"""Writes to gathered ZeRO-3 parameters that are thrown away when the block ends."""

import ast
from collections.abc import Iterator

from accel.tools.check.findings import Match
from accel.tools.check.tree import Tree, argument, is_constant, last_name, position

Chain = tuple[str, ...]  # A variable and the attributes that follow it.

# These give the same memory under another name.
_SHARING_METHODS = {
    "parameters",
    "named_parameters",
    "modules",
    "values",
    "detach",
    "view",
    "narrow",
    "t",
    "flatten",
    "reshape",
}
_WRAPPERS = {"list", "tuple", "enumerate", "reversed"}
_WRITERS = {"load_state_dict", "_load_from_state_dict", "reset_parameters"}
_NOT_WRITERS = {"requires_grad_", "share_memory_", "detach_", "clip_grad_norm_", "clip_grad_value_"}


def find_lost_writes(tree: Tree) -> Iterator[Match]:
    for item in tree.nodes[ast.withitem]:
        for call in tree.values_of(item.context_expr):
            if isinstance(call, ast.IfExp):
                call = call.body
            if not isinstance(call, ast.Call) or not (read_only := _read_only(tree, call)):
                continue
            parameters = [*call.args, *(one.value for one in call.keywords if one.arg == "params")]
            chains = {chain for node in parameters for chain in _chains_in(tree, node)}
            chains.update(_chains_in(tree, item.optional_vars, follow=False) if item.optional_vars else ())
            if write := _first_write(tree, tree.parents[item].body, chains):
                how, advice = read_only
                reason = f"This write is lost or differs between ranks: line {call.lineno} gathers {how}."
                yield Match(write, "AC207", reason, advice)


def _read_only(tree: Tree, call: ast.Call) -> tuple[str, str] | None:
    """If the call gathers for reading only, how it does so and the advice."""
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


def _chain(node: ast.AST | None) -> Chain:
    """``("model", "head")`` for ``model.head.data[0]``; empty for whatever may be a copy."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, (ast.Subscript, ast.Starred)):
        return _chain(node.value)
    if isinstance(node, ast.Attribute):
        owner = _chain(node.value)
        return owner if node.attr in ("data", "T") or not owner else (*owner, node.attr)
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in _SHARING_METHODS:
            return _chain(node.func.value)
        if last_name(node) in _WRAPPERS and node.args:
            return _chain(node.args[0])
    return ()


def _chains_in(tree: Tree, node: ast.AST, follow: bool = True) -> Iterator[Chain]:
    if not (chain := _chain(node)):
        for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
            yield from _chains_in(tree, child, follow)
        return
    yield chain
    if follow and isinstance(node, ast.Name):
        for value in filter(None, tree.values_of(node)):
            yield from _chains_in(tree, value, follow=False)


def _touches(node: ast.AST | None, chains: set[Chain], whole_module: bool = False) -> bool:
    """Whether the node is part of what was gathered or, with ``whole_module``, holds some of it."""
    chain = _chain(node)
    if not chain or "grad" in chain:
        return False
    return any(chain[: len(known)] == known or (whole_module and known[: len(chain)] == chain) for known in chains)


def _first_write(tree: Tree, block: list[ast.stmt], chains: set[Chain]) -> ast.AST | None:
    parts = [part for statement in block for part in ast.walk(statement) if hasattr(part, "lineno")]
    for node in sorted(parts, key=position):
        if any(_touches(target, chains) for target in _written(tree, node)):
            return node
        if isinstance(node, ast.Call) and last_name(node) in _WRITERS:
            if _touches(getattr(node.func, "value", None), chains, whole_module=True):
                return node
        elif isinstance(node, ast.For):
            _follow(node.target, node.iter, chains)
        elif isinstance(node, ast.Assign):
            _follow(node.targets[0], node.value, chains)
    return None


def _follow(target: ast.expr, value: ast.expr, chains: set[Chain]) -> None:
    """Note the names that a loop or an assignment gives to the gathered parameters."""
    if isinstance(value, ast.Call) and last_name(value) == "zip" and isinstance(target, ast.Tuple):
        for part, source in zip(target.elts, value.args, strict=False):
            _follow(part, source, chains)
    elif isinstance(target, ast.Tuple) and target.elts:
        _follow(target.elts[-1], value, chains)
    elif isinstance(target, ast.Name):
        shares = _touches(value, chains) and last_name(value) not in ("shape", "ndim", "dtype", "device")
        if shares and last_name(getattr(value, "value", None)) != "shape":
            chains.add((target.id,))
        else:
            chains.discard((target.id,))


def _written(tree: Tree, node: ast.AST) -> list[ast.expr]:
    """The expressions that a statement or call changes in place."""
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
    # `x.zero_()` writes to its object, and `torch.nn.init.zeros_(x)` to its first argument.
    return [node.func.value] if isinstance(node.func, ast.Attribute) and not tree.resolve(node.func) else node.args[:1]
