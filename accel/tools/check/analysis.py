"""Running the rules over one file."""

from __future__ import annotations

import ast
from dataclasses import replace

from accel.tools.check.findings import Finding, Match
from accel.tools.check.guards import chosen_through_accel, only_on_cuda
from accel.tools.check.rules import RULES
from accel.tools.check.safety import Safety
from accel.tools.check.suppression import Suppressions
from accel.tools.check.tree import Tree

_FAULTS_ANYWHERE = {"AC207"}
# What other vendors refuse does not matter in a branch that they never take.
_LIMITS = ("AC203", "AC204", "AC205", "AC206", "AC208", "AC303", "AC4", "AC5")


def analyse(tree: Tree, selected: frozenset[str]) -> list[Finding]:
    suppressions = Suppressions(tree.source)
    located = [
        (match, finding)
        for rule in RULES
        for match in rule(tree)
        if match.code in selected and _matters(tree, match)
        if not suppressions.silences(finding := _locate(tree, match))
    ]
    safety = Safety(tree, [match for match, _ in located])
    findings = [mistake for mistake in suppressions.mistakes if mistake.code in selected]
    for match, finding in located:
        held = match.held or safety.objection(match)
        findings.append(replace(finding, fix=None if held else match.fix, held=held))
    unique = {(finding.line, finding.column, finding.code): finding for finding in reversed(findings)}
    return [unique[key] for key in sorted(unique)]


def _matters(tree: Tree, match: Match) -> bool:
    if match.code in _FAULTS_ANYWHERE:
        return True
    if tree.in_annotation(match.node) or chosen_through_accel(tree, match.node):
        return False
    return not (match.code.startswith(_LIMITS) and only_on_cuda(tree, match.node))


def _locate(tree: Tree, match: Match) -> Finding:
    line, column, end_line, end_column = tree.source.span(match.node)
    if isinstance(match.node, ast.Attribute) and not tree.resolve(match.node):
        # Point at the method, not at the start of a chain that may begin lines above.
        line, column = end_line, max(end_column - len(match.node.attr), 0)
    place = line, column + 1, end_line, end_column + 1
    return Finding(tree.source.path, *place, match.code, match.reason, match.replacement)
