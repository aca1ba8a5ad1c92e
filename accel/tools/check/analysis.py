"""Running the rules over one file."""

import ast

from accel.tools.check.codes import IGNORE_GUARDS, MOOT_ON_CUDA
from accel.tools.check.findings import Finding, Match
from accel.tools.check.guards import guarded_by_accel, only_on_cuda
from accel.tools.check.rules import RULES
from accel.tools.check.safety import Safety
from accel.tools.check.suppression import Suppressions
from accel.tools.check.tree import Tree


def analyse(tree: Tree, selected: frozenset[str]) -> list[Finding]:
    """The findings with the selected codes, in source order."""
    suppressions = Suppressions(tree.source)
    reported = []
    for match in (match for rule in RULES for match in rule(tree)):
        if match.code in selected and match.reason and _matters(tree, match):
            finding = Finding(tree.source.path, *_place(tree, match.node), match.code, match.reason, match.advice)
            if not suppressions.silences(finding):
                reported.append((match, finding))

    safety = Safety(tree, [match for match, _ in reported])
    findings = [mistake for mistake in suppressions.mistakes if mistake.code in selected]
    for match, finding in reported:
        blocker = match.blocker or safety.blocker(match)
        findings.append(finding._replace(fix=None if blocker else match.fix, blocker=blocker))
    # Where two rules give one code in one place, the earlier rule wins.
    unique = {(finding.line, finding.column, finding.code): finding for finding in reversed(findings)}
    return [unique[key] for key in sorted(unique)]


def _matters(tree: Tree, match: Match) -> bool:
    if match.code in IGNORE_GUARDS:
        return True
    if tree.is_within(match.node, "annotation", "returns") or guarded_by_accel(tree, match.node):
        return False
    return not (match.code.startswith(MOOT_ON_CUDA) and only_on_cuda(tree, match.node))


def _place(tree: Tree, node: ast.AST) -> tuple[int, int, int, int]:
    line, column, end_line, end_column = tree.source.span(node)
    if isinstance(node, ast.Attribute) and not tree.resolve(node):
        # Point at the method, not at the start of a chain that may begin lines above.
        line, column = end_line, max(end_column - len(node.attr), 0)
    return line, column + 1, end_line, end_column + 1
