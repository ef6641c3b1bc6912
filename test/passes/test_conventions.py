"""Rules that hold for the compiler's source as a whole."""

import ast
import re
from pathlib import Path

from tilewright_ir import attributes, tile

ROOT = Path(__file__).parents[2]
TABLE = ROOT / "dialects/tilewright_ir/attributes.py"
SOURCES = {
    path: path.read_text()
    for package in ("dialects/tilewright_ir", "passes", "python")
    for path in (ROOT / package).rglob("*.py")
    if not path.name.endswith("_gen.py")
}


def lines_with(pattern, but):
    return [
        f"{path.name}: {found[0].strip()}"
        for path, text in SOURCES.items()
        if path.name != but
        for found in re.finditer(rf"^.*(?:{pattern}).*$", text, re.M)
    ]


def test_every_declined_remark_has_a_way_out_and_a_cost():
    declined = [
        (f"{path.name}:{node.lineno}", {keyword.arg for keyword in node.keywords})
        for path, text in SOURCES.items()
        if "taken=" in text
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "remark"
        and any(keyword.arg == "taken" for keyword in node.keywords)
    ]
    assert declined
    assert [place for place, given in declined if not {"help", "cost"} <= given] == []


def test_types_and_attributes_are_text_only_where_upstream_offers_nothing_else():
    as_text = r"(?:Type|Attribute)\.parse\(|str\([\w.]+\.(?:type|encoding|kind)\)|str\(element_of\("
    assert lines_with(as_text, but="upstream.py") == []


def test_no_pass_compares_locations():
    assert lines_with(r"\blocation [!=]= |[!=]= [\w.]*\blocation\b", but=None) == []


def test_attributes_go_by_the_names_that_their_table_gives_them():
    ops = {tile.NameOp.OPERATION_NAME, tile.RoleOp.OPERATION_NAME}
    spelt = "|".join(re.escape(f'"{row.name}"') for row in attributes.TABLE if row.name not in ops)
    assert lines_with(spelt, but=TABLE.name) == []


def test_every_declared_attribute_is_used():
    names = re.findall(r"^([A-Z_]+) = (?:_declare|\{)", SOURCES[TABLE], re.M)
    others = " ".join(text for path, text in SOURCES.items() if path != TABLE)
    assert set(names) - set(re.findall(r"\b[A-Z_]+\b", others)) == set()


def test_the_page_of_attributes_is_what_the_table_generates():
    assert (ROOT / "docs/attributes.md").read_text() == attributes.reference(), "run ./dev docs"
