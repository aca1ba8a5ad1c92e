"""Devices that are named, moved to or tested for."""

import ast
from collections.abc import Iterator

from accel.tools.check import device_strings, values
from accel.tools.check.device_strings import BY_NUMBER, UNCHANGED, DeviceString, for_message
from accel.tools.check.findings import COLLECTIVES, DEVICE, Argument, Fix, Match, Rename, Replace, SetArguments
from accel.tools.check.guards import asks_accel, guard_match
from accel.tools.check.limits import because
from accel.tools.check.tree import Tree, argument, is_constant, last_name, names_in, short_source, text_of, unpacks
from accel.tools.check.usage import Role, Usage, label_reason, names_device, operands, serves_as_device, usage_of, words
from accel.tools.check.vendors import code_for, titles
from accel_backends import Limit


def _device_match(
    tree: Tree, device: DeviceString, usage: Usage, idiom: ast.expr | None = None, template: str = "{}"
) -> Match:
    """The match for a device string, or for an ``idiom`` around it that becomes ``template`` around the new code."""
    node, backend = idiom or device.node, device.backend
    places_tensor = usage.role is Role.PLACEMENT
    code, kept, blocker = device_strings.portable(tree, device, places_tensor)
    own_card = code in (DEVICE, "accel.device_name()")
    code = template.format(code)
    reason = f"`{short_source(device.node, backend.name)}` is a device that only {backend.title} has."
    advice = f"Use `{for_message(code, kept)}`."
    if backend.name != "cuda":
        return Match(node, backend.finding_code, reason, advice)
    fix = Fix((Replace(node, code, kept),), assumes_one_card=own_card, detects_devices=not (places_tensor or idiom))
    return Match(node, "AC102", reason, advice, fix, blocker or label_reason(tree, node, usage))


def _unwrapped(tree: Tree, node: ast.expr) -> ast.expr:
    """``x`` for ``torch.device(x)``, and otherwise the node itself."""
    return node.args[0] if tree.is_call(node, "torch.device") and len(node.args) == 1 and not node.keywords else node


def find_cpu_fallbacks(tree: Tree) -> Iterator[Match]:
    """``"cuda" if torch.cuda.is_available() else "cpu"``, whose test guards nothing else and so can go."""
    others = titles(tree.vendors.others)
    for call in tree.calls("torch.cuda.is_available"):
        parent = tree.parents[call]
        negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
        test = parent if negated else call
        choice = tree.parents[test]
        if not isinstance(choice, ast.IfExp) or choice.test is not test:
            continue
        on_cuda, on_cpu = (choice.orelse, choice.body) if negated else (choice.body, choice.orelse)
        outer = tree.parents[choice]
        whole = outer if _unwrapped(tree, outer) is choice else choice
        if usage_of(tree, whole).role is Role.COMPARED or not tree.is_certain(call.func):
            continue
        if (text_of(on_cuda), text_of(on_cpu)) == ("nccl", "gloo"):
            tree.claim(choice)
            fix = Fix((Replace(choice, COLLECTIVES),))
            yield Match(choice, "AC201", f"This picks gloo on {others}.", f"Use `{COLLECTIVES}`.", fix)
            continue
        cuda_name, cpu_name = _unwrapped(tree, on_cuda), _unwrapped(tree, on_cpu)
        device = next((found for found in device_strings.find(tree, cuda_name) if found.node is cuda_name), None)
        same_type = (cuda_name is on_cuda) == (cpu_name is on_cpu)
        if device and device.backend.name == "cuda" and same_type and text_of(cpu_name) == "cpu":
            template = f"{ast.unparse(on_cuda.func)}({{}})" if tree.is_call(on_cuda, "torch.device") else "{}"
            tree.claim(call, *filter(text_of, ast.walk(choice)))
            # The usage has no name, since the value is the device in use whatever its variable is called.
            match = _device_match(tree, device, Usage(Role.STORED), choice, template)
            yield match._replace(reason=f"This picks the CPU on {others}.")


def find_device_objects(tree: Tree) -> Iterator[Match]:
    """In ``torch.device(...)`` a string is a device for certain."""
    for call in tree.calls("torch.device"):
        name = argument(call, "type", 0) or argument(call, "device")
        index = argument(call, "index", 1)
        usage = usage_of(tree, call)
        stored = usage._replace(role=Role.STORED)
        for device in list(device_strings.find(tree, name)) if name else ():
            inner = usage_of(tree, device.node)
            if inner.holder is not call and not names_device(inner.name):
                continue
            tree.claim(*filter(text_of, ast.walk(device.node)))
            if usage.role is Role.COMPARED:
                yield guard_match(device.node, short_source(usage.holder, "the comparison"), device.backend)
            elif index is None or isinstance(index, ast.Starred):
                yield _device_match(tree, device, stored)
            else:
                yield _indexed_object(tree, call, device, index, stored)


def _indexed_object(tree: Tree, call: ast.Call, device: DeviceString, index: ast.expr, usage: Usage) -> Match:
    """``torch.device("cuda", index)``."""
    own_card = tree.is_call(index, "torch.cuda.current_device")
    if own_card or (isinstance(index, ast.Constant) and isinstance(index.value, int)):
        code, kept, blocker = device_strings.portable(tree, device._replace(card=getattr(index, "value", index)), False)
    else:
        code, kept, blocker = BY_NUMBER, index, None
    code, backend = f"{ast.unparse(call.func)}({code})", device.backend
    reason = f"`{short_source(call, backend.name)}` is a device that only {backend.title} has."
    match = Match(device.node, code_for(backend, "AC102"), reason, f"Use `{for_message(code, kept)}`.")
    if backend.name != "cuda" or tree.receiving_call(device.node) is not call:
        return match
    fix = Fix((Replace(call, code, kept),), assumes_one_card=own_card, detects_devices=True)
    return match._replace(fix=fix, blocker=blocker or label_reason(tree, call, usage))


def find_named_devices(tree: Tree) -> Iterator[Match]:
    """Any other device string, if what the code does with it shows that it is a device."""
    found = [(device, usage_of(tree, device.node)) for device in device_strings.find(tree)]
    for device, usage in found:  # Comparisons go first, since one may claim the string that it chooses.
        if usage.role is Role.COMPARED:
            yield from _comparison(tree, device, usage)
    for device, usage in found:
        if usage.role in (Role.COMPARED, Role.TEXT) or device.node in tree.claimed or _is_label(tree, device):
            continue
        if device.card is not None or (serves_as_device(tree, usage) and not usage.listed):
            yield _device_match(tree, device, usage)
        elif usage.listed and serves_as_device(tree, usage) and not _lists_every_type(tree, device):
            yield from _listed_device(tree, device, usage)


def _listed_device(tree: Tree, device: DeviceString, usage: Usage) -> Iterator[Match]:
    """A list of names usually records what is supported. It matters only as an option's choices or in a loop."""
    holder = tree.parents[tree.parents[device.node]]
    if isinstance(holder, ast.keyword) and holder.arg == "choices" and _represents_list(tree, device):
        names = ", ".join(f'"{name}"' for name in tree.vendors.accelerators)
        advice = f'List all of {names} and "cpu", or leave `choices` out.'
        yield Match(
            device.node, code_for(device.backend, "AC102"), "These choices shut other accelerators out.", advice
        )
    elif isinstance(holder, (ast.For, ast.comprehension)):
        yield _device_match(tree, device, usage)


def _represents_list(tree: Tree, device: DeviceString) -> bool:
    """A list of device types gives one finding, on CUDA's if it is there."""
    listed = [name for name in tree.vendors.accelerators if name in tree.texts_listed_with(device.node)]
    return not listed or text_of(device.node) == listed[0]


def _is_label(tree: Tree, device: DeviceString) -> bool:
    """A bare "cuda:" is a prefix, and the value of an enum's member is a name."""
    if isinstance(device.node, ast.Constant) and not device.is_plain:
        return True
    scope = next(tree.scopes(device.node))
    return isinstance(scope, ast.ClassDef) and any("Enum" in last_name(base) for base in scope.bases)


def _lists_every_type(tree: Tree, device: DeviceString) -> bool:
    return tree.texts_listed_with(device.node).issuperset(tree.vendors.accelerators)


def _comparison(tree: Tree, device: DeviceString, usage: Usage) -> Iterator[Match]:
    compared = operands(tree, usage.holder)
    is_portable = _lists_every_type(tree, device) or any(asks_accel(tree, operand) for operand in compared)
    about_device = device.card is not None or any(_holds_device(tree, operand) for operand in compared)
    if is_portable or not about_device or not _represents_list(tree, device):
        return
    is_case = isinstance(usage.holder, ast.MatchValue)
    test = f"case {ast.unparse(device.node)}" if is_case else short_source(usage.holder, "the comparison")
    match = guard_match(device.node, test, device.backend)
    choice = tree.parents[usage.holder]
    # `"cuda" if "cuda" in device else "cpu"` only asks for the device's type.
    if isinstance(choice, ast.IfExp) and text_of(choice.body) == device.backend.name and values.is_cpu(choice.orelse):
        tree.claim(choice.body)
        other = next((operand for operand in compared if operand is not device.node), device.node)
        match = match._replace(advice=f"Use `torch.device({short_source(other, 'device')}).type`.")
    yield match


def _holds_device(tree: Tree, node: ast.expr) -> bool:
    """Whether the expression, or a value that is assigned to one of its variables, mentions a device."""
    assigned = [value for part in ast.walk(node) if isinstance(part, ast.Name) for value in tree.values_of(part)]
    return any(map(names_device, names_in(node, *filter(None, assigned))))


def find_moves(tree: Tree) -> Iterator[Match]:
    """``x.cuda()``, and the same method for any other device type."""
    for method, call in tree.method_calls(*tree.vendors.accelerators):
        backend = tree.vendors.accelerators[method.attr]
        index = argument(call, "device", 0)
        remark = ""
        if index is None or is_constant(index, None) or tree.is_call(index, "torch.cuda.current_device"):
            code = DEVICE
        elif values.is_card_number(tree, index) or values.is_integer_option(tree, index):
            code = BY_NUMBER
        else:
            code, remark = UNCHANGED, ", with `accel.device_name(index)` in place of a card's number"
        reason = f"`.{method.attr}()` works on {backend.title} alone."
        advice = f"Use `.to({for_message(code, index)})`{remark}."
        if backend.name == "cuda":
            yield Match(method, "AC101", reason, advice, *_move_fix(tree, method, call, code))
        else:
            yield Match(method, backend.finding_code, reason, advice)


def _move_fix(tree: Tree, method: ast.Attribute, call: ast.Call, code: str) -> tuple[Fix, str | None]:
    """The fix that turns ``.cuda(...)`` into ``.to(code)``, and any reason not to make it."""
    own_card = code == DEVICE
    edit: Replace | SetArguments
    if index := argument(call, "device", 0):
        edit = Replace(index, code, None if own_card else index)
        if own_card:
            tree.claim(index)
    else:
        edit = SetArguments(call, (Argument(code), *(Argument(item.value, item.arg) for item in call.keywords)))
    fix = Fix((Rename(method, "to"), edit), assumes_one_card=own_card)
    if code == UNCHANGED or unpacks(call) or len(call.args) > 1:
        return fix, "`.to()` may read these arguments in another way"
    defines_cuda = any(function.name == "cuda" for function in tree.nodes[ast.FunctionDef])
    if defines_cuda or "storage" in words(last_name(method.value)):
        return fix, "the object may have no `.to()` that does the same"
    return fix, None


def find_card_numbers(tree: Tree) -> Iterator[Match]:
    """``x.to(rank)``: torch takes a number for a card of the default accelerator."""
    candidates = [call.args[0] for _, call in tree.method_calls("to") if call.args]
    candidates += [item.value for item in tree.keywords.get("device", ())]
    objects = [call.args[0] for call in tree.calls("torch.device") if len(call.args) == 1]
    for node in [*candidates, *objects]:
        certain = values.is_card_number(tree, node)
        named_as_id = words(last_name(node))[-2:] in (["gpu", "id"], ["device", "id"], ["gpu"])
        likely = certain or (named_as_id and not values.may_be_device(tree, node))
        if likely and (node in objects or usage_of(tree, node).role is Role.PLACEMENT):
            reason = because(tree, Limit.CARD_NUMBER, Limit.SECOND_INDEX)
            fix = Fix((Replace(node, BY_NUMBER, node),), detects_devices=node in objects)
            blocker = None if certain else "the value may not be a number"
            yield Match(node, "AC103", reason, f"Use `{for_message(BY_NUMBER, node)}`.", fix, blocker)


def find_tensor_tests(tree: Tree) -> Iterator[Match]:
    """``x.is_cuda`` and its like, unless that is a flag of the script's own."""
    for name, backend in tree.vendors.accelerators.items():
        for node in tree.attributes.get(f"is_{name}", ()):
            own_flag = tree.stores_to(node.attr) or last_name(node.value) in ("args", "config", "opt")
            if not own_flag and not tree.call_of(node):
                yield guard_match(node, f".is_{name}", backend, "use `not tensor.is_cpu`")
