"""The table of rules and the code that reports them agree."""

import ast
from pathlib import Path

from tilewright import sim
from tilewright.sim.rules import RULES

PACKAGE = Path(sim.__file__).parents[1]
TREES = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.name != "rules.py"]


def texts(node):
    return {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}


def test_every_rule_is_reported_somewhere():
    assert set(RULES) - set().union(*map(texts, TREES)) == set()


def test_every_report_names_a_rule():
    reporters = ("block.report", "block.halt", "findings.add", "Finding.of")
    named = {
        call.args[0].value
        for tree in TREES
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and call.args and isinstance(call.args[0], ast.Constant)
        if ast.unparse(call.func).endswith(reporters)
    }
    assert len(named) > 20
    assert named - set(RULES) == set()


def test_the_manual_has_every_warning():
    manual = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
    warnings = [rule.name for rule in RULES.values() if rule.severity == "warning"]
    assert [name for name in warnings if f"| `{name}` |" not in manual] == []
