"""Seeding, saving and restoring CUDA's generator alone."""

import ast
from collections.abc import Iterator

from accel.tools.check.findings import Fix, Match, Remove
from accel.tools.check.tree import Tree, argument

_SEED = "Use `torch.manual_seed(seed)`, which seeds every device, or `accel.set_seed(seed)` for Python and NumPy too."
ADVICE = {
    **dict.fromkeys(("manual_seed", "manual_seed_all"), _SEED),
    **dict.fromkeys(("seed", "seed_all"), "Use `torch.seed()`."),
    **dict.fromkeys(("get_rng_state", "get_rng_state_all"), "Use `accel.get_rng_state()`, on every rank."),
    **dict.fromkeys(("set_rng_state", "set_rng_state_all"), "Use `accel.set_rng_state(state)`, on every rank."),
    "initial_seed": "Use `torch.initial_seed()`.",
}
# The parts of an expression that has no side effects.
_PURE = (ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.BinOp, ast.operator, ast.expr_context)


def find_cuda_seeding(tree: Tree) -> Iterator[Match]:
    for dotted, node in tree.under("torch.cuda"):
        if advice := ADVICE.get(dotted.removeprefix("torch.cuda.").removeprefix("random.")):
            tree.claim(node)
            reason = f"`{dotted}` reaches CUDA's generator alone."
            fix = None
            if statement := _redundant_statement(tree, node):
                tree.claim(statement)
                fix = Fix((Remove(statement),), ignores_guard=True)
                advice = "Remove it: the `torch.manual_seed` beside it seeds every device."
            yield Match(node, "AC108", reason, advice, fix)


def _seed_of(statement: ast.stmt) -> tuple[ast.expr, str] | None:
    """The function and the argument of a statement such as ``np.random.seed(1)``."""
    if not isinstance(statement, ast.Expr) or not isinstance(call := statement.value, ast.Call):
        return None
    seed = argument(call, "seed", 0)
    if seed is None or len(call.args) + len(call.keywords) != 1:
        return None
    return (call.func, ast.dump(seed)) if all(isinstance(part, _PURE) for part in ast.walk(seed)) else None


def _redundant_statement(tree: Tree, node: ast.expr) -> ast.stmt | None:
    """The statement, or the whole ``if`` around it, that only repeats a ``torch.manual_seed`` beside it."""
    call = tree.call_of(node)
    if not call or not _seeds_cuda(tree, node):
        return None
    statement = tree.parents[call]
    if not (own := _seed_of(statement)):
        return None
    guard = tree.parents[statement]
    if isinstance(guard, ast.If) and not guard.orelse and _has_no_effects(tree, guard.test):
        seeds = list(map(_seed_of, guard.body))
        if all(other and other[1] == own[1] and _seeds_cuda(tree, other[0]) for other in seeds):
            statement = guard
    return statement if _seeded_beside(tree, statement, own[1]) else None


def _has_no_effects(tree: Tree, test: ast.expr) -> bool:
    """Such as ``torch.cuda.is_available()`` or ``args.n_gpu > 0``, which can go with the lines that they guard."""
    is_pure = all(isinstance(part, (*_PURE, ast.Compare, ast.cmpop)) for part in ast.walk(test))
    return is_pure or tree.is_call(test, "torch.cuda.is_available")


def _seeds_cuda(tree: Tree, function: ast.expr) -> bool:
    return (tree.resolve(function) or "").startswith(("torch.cuda.manual_seed", "torch.cuda.random.manual_seed"))


def _seeded_beside(tree: Tree, statement: ast.stmt, seed: str) -> bool:
    """Whether ``torch.manual_seed`` has this seed, with nothing between the two but more seeding of the same."""
    fields = ast.iter_fields(tree.parents[statement])
    block = next(value for _, value in fields if isinstance(value, list) and statement in value)
    index = block.index(statement)
    for neighbours in (reversed(block[:index]), block[index + 1 :]):
        for neighbour in neighbours:
            other = _seed_of(neighbour)
            if not other or other[1] != seed:
                break
            dotted = tree.resolve(other[0])
            if dotted in ("torch.manual_seed", "torch.random.manual_seed") and tree.is_certain(other[0]):
                return True
            if dotted not in ("random.seed", "numpy.random.seed") and not _seeds_cuda(tree, other[0]):
                break
    return False
