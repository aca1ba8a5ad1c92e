"""Wording a finding from what the backends declare about a limit."""

import re
from collections.abc import Callable, Iterator
from string import Template

from accel.tools.check.tree import Tree
from accel.tools.check.vendors import titles
from accel_backends import Backend, Limit, Refused, Silent
from accel_backends.limits import Declaration


def because(tree: Tree, *limits: Limit, subject: str = "", context: str = "", only_if: Callable = bool) -> str:
    """The reason for a match: who has these limits, what happens, and on which chips, releases and modes.

    Args:
        subject: What the code does, in place of the limit's ``action``.
        context: A sentence to go first, where it is not plain that the code meets the limit.
        only_if: A test that at least one ``Declaration`` must pass. The message still gives all of them.

    Returns:
        An empty string if no installed backend declares any of the limits. Such a match is not reported.
    """
    backends = tree.vendors.backends
    declarations = [one for backend in backends for limit in limits for one in backend.declarations(limit)]
    if not any(map(only_if, declarations)):
        return ""
    sentences = [sentence for limit in limits for sentence in _sentences(backends, limit, subject)]
    return " ".join([context, *sentences]).strip()


def everywhere(declaration: Declaration) -> bool:
    """For ``only_if``, where the code is too common to report for the sake of some chips or modes."""
    return not declaration.chips and not declaration.modes


def fails_everywhere(declaration: Declaration) -> bool:
    """For ``only_if``, where in addition a silent difference would seldom matter."""
    return everywhere(declaration) and not isinstance(declaration, Silent)


def _sentences(backends: list[Backend], limit: Limit, subject: str) -> Iterator[str]:
    """One sentence for each group of backends that behave alike."""
    groups: dict[str, list[Backend]] = {}
    for backend in backends:
        for index, declaration in enumerate(backend.declarations(limit)):
            groups.setdefault(_template(declaration, is_fallback=index > 0), []).append(backend)
    # Lower the first word, unless it is a name such as TorchScript.
    subject = subject or re.sub(r"^[A-Z][a-z]*\b", lambda word: word[0].lower(), limit.action)
    for template, group in groups.items():
        s, does = ("s", "does") if len(group) == 1 else ("", "do")
        yield re.sub("^the ", "The ", titles(group)) + Template(template).safe_substitute(s=s, does=does, it=subject)
        subject = "it"


def _template(declaration: Declaration, is_fallback: bool) -> str:
    """The sentence without its start, such as ``" refuse$s $it before 1.24."``."""
    where = declaration.conditions() or ("in other cases" if is_fallback else "")
    where = where and f" {where}"
    doubt = f" (unconfirmed: {declaration.unconfirmed})" if declaration.unconfirmed else ""
    if isinstance(declaration, Silent):
        return f" silently treat$s $it differently{where} ({declaration.effect}){doubt}."
    verb = "refuse$s" if isinstance(declaration, Refused) else "$does not support"
    return f" {verb} $it{where}{doubt}."
