"""The examples and names in docs/language.md are real."""

import re
import runpy
from pathlib import Path

import tilewright.language as T

DOCS = Path(__file__).parents[2] / "docs"
TEXT = (DOCS / "language.md").read_text(encoding="utf-8")


def test_examples_pass_their_own_assertions(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)
    assert sum("assert" in example for example in examples) >= 4
    (path := tmp_path / "examples.py").write_text("\n".join(["import numpy as np", *examples]))
    runpy.run_path(str(path))


def test_every_name_exists():
    assert [name for name in re.findall(r"\bT\.(\w+)", TEXT) if not hasattr(T, name)] == []


def test_every_name_is_documented():
    pages = ("language.md", "tilelang.md", "blackwell.md")
    text = " ".join((DOCS / page).read_text(encoding="utf-8") for page in pages)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text))))
    assert [name for name in T.__all__ if name not in words] == []
