"""Devices that are named, moved to or tested for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from accel.tools.check.findings import (
    COLLECTIVES,
    DEVICE,
    DEVICE_TYPE,
    HOLE,
    KEEP,
    Argument,
    Fix,
    Match,
    Rename,
    Replace,
    SetArguments,
)
from accel.tools.check.guards import asks_accel
from accel.tools.check.tree import Tree, argument, last_name, text_of, unpacks
from accel.tools.check.usage import (
    Role,
    Usage,
    compared_with,
    names_device,
    serves_as_device,
    usage_of,
    why_not_replaceable,
    words,
)
from accel.tools.check.values import is_cpu, is_integer, is_integer_option, is_rank, may_be_device, values_of

HARDWARE = {"cuda": "CUDA", "hpu": "Gaudi", "npu": "Ascend"}
VENDOR_CODES = {"hpu": "AC301", "npu": "AC302"}
GUARD_ADVICE = f'For any accelerator, compare `{DEVICE_TYPE}` with "cpu"; if the code needs {{}}, {KEEP}.'
_KINDS = tuple(HARDWARE)
_NAME = re.compile(r"(cuda|hpu|npu)(?::(\d+|%[dsi]|\{\w*(?::d)?\}|))?")


class Spelling(NamedTuple):
    """An expression that spells a device's name, such as ``"cuda"``, ``"cuda:1"`` or ``"cuda:%d" % rank``."""

    node: ast.expr
    kind: str
    card: ast.expr | int | None = None
    understood: bool = True


def spelling_of(tree: Tree, string: ast.Constant) -> Spelling | None:
    if not (found := _NAME.fullmatch(text_of(string))):
        return None
    kind, rest = found.groups()
    parent = tree.parents[string]
    if isinstance(parent, ast.JoinedStr):
        if rest != "" or len(parent.values) != 2 or not isinstance(field := parent.values[1], ast.FormattedValue):
            return None
        return Spelling(parent, kind, field.value, field.conversion == -1 and not field.format_spec)
    if rest is None or rest.isdigit():
        return Spelling(string, kind, None if rest is None else int(rest))
    if isinstance(parent, ast.BinOp) and parent.left is string:
        if not isinstance(parent.op, ast.Mod if rest else ast.Add):
            return None
        index = parent.right
        if isinstance(index, ast.Tuple) and len(index.elts) == 1:
            index = index.elts[0]
        elif isinstance(index, ast.Call) and ast.unparse(index.func) == "str" and len(index.args) == 1:
            index = index.args[0]
        return Spelling(parent, kind, index, not isinstance(index, (ast.Tuple, ast.Starred)))
    if isinstance(parent, ast.Attribute) and parent.attr == "format" and (call := tree.call_of(parent)):
        values = [*call.args, *(item.value for item in call.keywords)]
        return Spelling(call, kind, values[0], len(values) == 1 and not unpacks(call)) if values else None
    return Spelling(string, kind, understood=False) if rest == "" else None


def _spellings(tree: Tree, within: ast.AST | None = None) -> Iterator[Spelling]:
    strings: list[Any] = tree.strings if within is None else [node for node in ast.walk(within) if text_of(node)]
    for string in strings:
        if string.value.startswith(_KINDS) and string not in tree.claimed and (found := spelling_of(tree, string)):
            yield found


def _spelled_by(tree: Tree, node: ast.expr | None) -> Spelling | None:
    return next((found for found in _spellings(tree, node) if found.node is node), None) if node else None


def _is_current_card(tree: Tree, node: object) -> bool:
    return isinstance(node, ast.Call) and tree.resolve(node.func) == "torch.cuda.current_device"


def _neutral(tree: Tree, spelling: Spelling, places: bool) -> tuple[str, ast.expr | None, str | None]:
    """The code for the same device on any backend, the part of the old code it keeps, and any reason not to use it."""
    index = spelling.card
    if not spelling.understood:
        return "accel.device_name(index)", None, "the index is not a plain value"
    if index is None:
        return DEVICE if places else DEVICE_TYPE, None, None
    if isinstance(index, int):
        unsure = index > 0 and not places
        return (
            f"accel.device_name({index})",
            None,
            "that raises at once where there is no such card" if unsure else None,
        )
    if _is_current_card(tree, index):
        tree.claim(index)
        return (DEVICE, None, None) if places else ("accel.device_name()", None, None)
    return f"accel.device_name({HOLE if is_integer(tree, index) else f'int({HOLE})'})", index, None


def _shown(code: str, kept: ast.expr | None) -> str:
    return code.replace(HOLE, brief(kept, "index")) if kept else code


def brief(node: ast.AST, otherwise: str) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 60 and "\n" not in text else otherwise


def _device_match(
    tree: Tree, spelling: Spelling, node: ast.expr, usage: Usage, wrapper: str = "{}", reason: str = ""
) -> Match:
    """``node`` is what to replace: the spelling itself, or a whole idiom around it."""
    places = usage.role is Role.PLACES and node is spelling.node
    code, kept, held = _neutral(tree, spelling, places)
    own_card = code in (DEVICE, "accel.device_name()")
    code = wrapper.format(code)
    reason = reason or f"`{brief(spelling.node, spelling.kind)}` is a device that only {HARDWARE[spelling.kind]} has."
    replacement = f"Use `{_shown(code, kept)}`."
    if spelling.kind != "cuda":
        return Match(node, VENDOR_CODES[spelling.kind], reason, replacement)
    touched_cuda = usage.role is Role.PLACES or node is not spelling.node
    fix = Fix((Replace(node, code, kept),), assumes_one_card=own_card, looks_earlier=not touched_cuda)
    return Match(node, "AC102", reason, replacement, fix, held or why_not_replaceable(tree, node, usage))


def guard_match(node: ast.AST, what: str, kind: str = "cuda") -> Match:
    reason = f"`{what}` singles out {HARDWARE[kind]}, so other accelerators may be treated like the CPU."
    return Match(node, VENDOR_CODES.get(kind, "AC109"), reason, GUARD_ADVICE.format(HARDWARE[kind], kind))


def _unwrapped(tree: Tree, node: ast.expr) -> ast.expr:
    wrapped = isinstance(node, ast.Call) and tree.resolve(node.func) == "torch.device" and not node.keywords
    return node.args[0] if isinstance(node, ast.Call) and wrapped and len(node.args) == 1 else node


def fallbacks(tree: Tree) -> Iterator[Match]:
    """``"cuda" if torch.cuda.is_available() else "cpu"``, which is the one guard that protects nothing else."""
    for call in tree.calls("torch.cuda.is_available"):
        negated = isinstance(parent := tree.parents[call], ast.UnaryOp) and isinstance(parent.op, ast.Not)
        test = parent if negated else call
        if not isinstance(choice := tree.parents[test], ast.IfExp) or choice.test is not test:
            continue
        first, second = (choice.orelse, choice.body) if negated else (choice.body, choice.orelse)
        outer = tree.parents[choice]
        whole = outer if _unwrapped(tree, outer) is choice else choice
        if usage_of(tree, whole).role is Role.COMPARED or not tree.is_certain(call.func):
            continue
        if (text_of(first), text_of(second)) == ("nccl", "gloo"):
            tree.claim(choice)
            fix = Fix((Replace(choice, COLLECTIVES),))
            yield Match(choice, "AC201", "This picks gloo on Gaudi and Ascend.", f"Use `{COLLECTIVES}`.", fix)
            continue
        spelling = _spelled_by(tree, name := _unwrapped(tree, first))
        alike = (name is first) == (_unwrapped(tree, second) is second)
        if spelling and spelling.kind == "cuda" and alike and text_of(_unwrapped(tree, second)) == "cpu":
            wrapper = "{}" if name is first else f"{ast.unparse(getattr(first, 'func', first))}({{}})"
            tree.claim(call, *(part for part in ast.walk(choice) if text_of(part)))
            # The value is the device in use whatever it is called, so the checks for labels do not apply.
            reason = "This picks the CPU on Gaudi and Ascend."
            yield _device_match(tree, spelling, choice, Usage(Role.STORED), wrapper, reason)


def device_objects(tree: Tree) -> Iterator[Match]:
    """In ``torch.device(...)`` a string is a device for certain."""
    for call in tree.calls("torch.device"):
        name, index = argument(call, "type", 0) or argument(call, "device"), argument(call, "index", 1)
        usage = usage_of(tree, call)
        if usage.role is not Role.COMPARED:
            usage = usage._replace(role=Role.STORED)
        for spelling in list(_spellings(tree, name)) if name else ():
            inner = usage_of(tree, spelling.node)
            if inner.holder is not call and not names_device(inner.name):
                continue
            tree.claim(*(part for part in ast.walk(spelling.node) if text_of(part)))
            if usage.role is Role.COMPARED:
                yield guard_match(spelling.node, brief(usage.holder, "the comparison"), spelling.kind)
            elif index is None or isinstance(index, ast.Starred):
                yield _device_match(tree, spelling, spelling.node, usage)
            else:
                yield _indexed_object(tree, call, spelling, index, usage)


def _indexed_object(tree: Tree, call: ast.Call, spelling: Spelling, index: ast.expr, usage: Usage) -> Match:
    """``torch.device("cuda", index)``."""
    if isinstance(index, ast.Constant) and isinstance(index.value, int):
        code, kept, held = _neutral(tree, spelling._replace(card=index.value), False)
    elif _is_current_card(tree, index):
        code, kept, held = _neutral(tree, spelling._replace(card=index), False)
    else:
        code, kept, held = f"accel.device_name({HOLE})", index, None
    code = f"{ast.unparse(call.func)}({code})"
    reason = f"`{brief(call, spelling.kind)}` is a device that only {HARDWARE[spelling.kind]} has."
    replacement = f"Use `{_shown(code, kept)}`."
    if spelling.kind != "cuda" or tree.parents[spelling.node] not in (call, *call.keywords):
        return Match(spelling.node, VENDOR_CODES.get(spelling.kind, "AC102"), reason, replacement)
    fix = Fix((Replace(call, code, kept),), assumes_one_card=_is_current_card(tree, index), looks_earlier=True)
    return Match(spelling.node, "AC102", reason, replacement, fix, held or why_not_replaceable(tree, call, usage))


def device_strings(tree: Tree) -> Iterator[Match]:
    spellings = [(found, usage_of(tree, found.node)) for found in _spellings(tree)]
    for spelling, usage in spellings:
        if usage.role is Role.COMPARED:
            yield from _comparison(tree, spelling, usage)
    for spelling, usage in spellings:
        if (
            usage.role in (Role.COMPARED, Role.TEXT)
            or spelling.node in tree.claimed
            or not _stands_alone(tree, spelling)
        ):
            continue
        if spelling.card is not None or (serves_as_device(tree, usage) and not usage.listed):
            yield _device_match(tree, spelling, spelling.node, usage)
        elif usage.listed and serves_as_device(tree, usage) and not _lists_every_kind(tree, spelling):
            yield from _listed_device(tree, spelling, usage)


def _listed_device(tree: Tree, spelling: Spelling, usage: Usage) -> Iterator[Match]:
    """A list of names is as a rule a record of what is supported, unless it limits an option or drives a loop."""
    holder = tree.parents[tree.parents[spelling.node]]
    if isinstance(holder, ast.keyword) and holder.arg == "choices":
        if _leads_list(tree, spelling):
            code = VENDOR_CODES.get(spelling.kind, "AC102")
            replacement = 'List all of "cpu", "cuda", "hpu" and "npu", or leave `choices` out.'
            yield Match(spelling.node, code, "These choices shut other accelerators out.", replacement)
    elif isinstance(holder, (ast.For, ast.comprehension)):
        yield _device_match(tree, spelling, spelling.node, usage)


def _leads_list(tree: Tree, spelling: Spelling) -> bool:
    """A list of vendors gives one finding."""
    kinds = tree.texts_listed_with(spelling.node).intersection(_KINDS)
    return not kinds or text_of(spelling.node) == min(kinds)


def _stands_alone(tree: Tree, spelling: Spelling) -> bool:
    """A bare "cuda:" is a prefix, and the member of an enum is a label."""
    if isinstance(spelling.node, ast.Constant) and not spelling.understood:
        return False
    scope = next(tree.scopes(spelling.node))
    return not (isinstance(scope, ast.ClassDef) and any("Enum" in last_name(base) for base in scope.bases))


def _lists_every_kind(tree: Tree, spelling: Spelling) -> bool:
    return set(_KINDS) <= tree.texts_listed_with(spelling.node)


def _comparison(tree: Tree, spelling: Spelling, usage: Usage) -> Iterator[Match]:
    operands = compared_with(tree, usage.holder)
    if _lists_every_kind(tree, spelling) or any(asks_accel(tree, operand) for operand in operands):
        return
    if not _leads_list(tree, spelling):
        return
    if spelling.card is None and not any(_holds_device(tree, operand) for operand in operands):
        return
    what = f"case {ast.unparse(spelling.node)}" if isinstance(usage.holder, ast.MatchValue) else None
    match = guard_match(spelling.node, what or brief(usage.holder, "the comparison"), spelling.kind)
    choice = tree.parents[usage.holder]
    if isinstance(choice, ast.IfExp) and text_of(choice.body) == spelling.kind and is_cpu(choice.orelse):
        tree.claim(choice.body)
        device = next((operand for operand in operands if operand is not spelling.node), spelling.node)
        match = Match(match.node, match.code, match.reason, f"Use `torch.device({brief(device, 'device')}).type`.")
    yield match


def _holds_device(tree: Tree, node: ast.expr) -> bool:
    for part in ast.walk(node):
        if names_device(last_name(part)):
            return True
        values = values_of(tree, part) if isinstance(part, ast.Name) else []
        if any(names_device(last_name(inner)) for value in values if value for inner in ast.walk(value)):
            return True
    return False


def moves(tree: Tree) -> Iterator[Match]:
    for method, call in tree.method_calls(*_KINDS):
        index = argument(call, "device", 0)
        own_card = index is None or _is_current_card(tree, index) or getattr(index, "value", 0) is None
        numbered = index is not None and (
            is_integer(tree, index) or is_rank(tree, index) or is_integer_option(tree, index)
        )
        code = DEVICE if own_card else f"accel.device_name({HOLE})" if numbered else HOLE
        reason = f"`.{method.attr}()` works on {HARDWARE[method.attr]} alone."
        replacement = f"Use `.to({_shown(code, index)})`."
        if code == HOLE:
            replacement = replacement[:-1] + ", with `accel.device_name(index)` in place of a card's number."
        if method.attr != "cuda":
            yield Match(method, VENDOR_CODES[method.attr], reason, replacement)
            continue
        edits: list[Rename | Replace | SetArguments] = [Rename(method, "to")]
        if index is None:
            others = tuple(Argument(item.value, item.arg) for item in call.keywords)
            edits.append(SetArguments(call, (Argument(code), *others)))
        else:
            edits.append(Replace(index, code, None if own_card else index))
            if own_card:
                tree.claim(index)
        held = None
        if code == HOLE or unpacks(call) or len(call.args) > 1:
            held = "`.to()` may read these arguments in another way"
        elif "storage" in words(last_name(method.value)) or any(
            one.name == "cuda" for one in tree.nodes[ast.FunctionDef]
        ):
            held = "the object may have no `.to()` that does the same"
        yield Match(method, "AC101", reason, replacement, Fix(tuple(edits), assumes_one_card=own_card), held)


def card_numbers(tree: Tree) -> Iterator[Match]:
    """``x.to(rank)``: torch takes a number for a card of the default accelerator."""
    candidates = [call.args[0] for _, call in tree.method_calls("to") if call.args]
    candidates += [item.value for item in tree.keywords.get("device", ())]
    objects = [call.args[0] for call in tree.calls("torch.device") if len(call.args) == 1]
    for node in [*candidates, *objects]:
        certain = is_integer(tree, node) or is_rank(tree, node)
        likely = words(last_name(node))[-2:] in (["gpu", "id"], ["device", "id"], ["gpu"]) and not may_be_device(
            tree, node
        )
        if not (certain or likely) or (node not in objects and usage_of(tree, node).role is not Role.PLACES):
            continue
        code = f"accel.device_name({HOLE})"
        reason = "A card's number is no device on the CPU, and Gaudi refuses any but 0."
        fix = Fix((Replace(node, code, node),), looks_earlier=node in objects)
        held = None if certain else "the value may not be a number"
        yield Match(node, "AC103", reason, f"Use `{_shown(code, node)}`.", fix, held)


def tensor_tests(tree: Tree) -> Iterator[Match]:
    for kind in _KINDS:
        for node in tree.attributes.get(f"is_{kind}", ()):
            own_flag = any(isinstance(other.ctx, ast.Store) for other in tree.attributes[node.attr])
            if not own_flag and not tree.call_of(node) and last_name(node.value) not in ("args", "config", "opt"):
                match = guard_match(node, f".is_{kind}", kind)
                advice = f"For any accelerator, use `not tensor.is_cpu`; if the code needs {HARDWARE[kind]}, "
                yield Match(node, match.code, match.reason, f"{advice}{KEEP.format(kind)}.")
