from importlib import resources
from pathlib import Path


def test_reference_page_is_what_tablegen_generates():
    generated = (resources.files("tilewright_ir.dialects") / "dialect.md").read_text()
    page = Path(__file__).parents[2] / "docs" / "dialect.md"
    assert page.read_text() == generated, "run ./dev docs"
