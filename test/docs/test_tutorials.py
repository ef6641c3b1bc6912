"""Runs the Python of each tutorial, and compares its output with what the page shows."""

import doctest
import re
import runpy
import subprocess
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.runtime.kernel import observing

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [*sorted((DOCS / "tutorials").glob("[!R]*.md")), DOCS / "layouts.md"]
SESSIONS = [page for page in PAGES if "$ tilewright check" in page.read_text(encoding="utf-8")]
TUTORIALS = [page for page in PAGES if page not in SESSIONS]
STEP = re.compile(r"^```(python|console)\n[#$] (.*?)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
BLOCK = re.compile(r"^```(python|text)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
END = "--- end of an output ---"


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_tutorial(page, tmp_path, capsys, monkeypatch):
    if "import torch" in page.read_text(encoding="utf-8"):
        pytest.importorskip("torch")
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_90a")
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    script = tmp_path / "tutorial.py"
    code = (text if kind == "python" else f"print({END!r})\n" for kind, text in blocks)
    script.write_text("".join(code), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")

    *outputs, rest = capsys.readouterr().out.split(f"{END}\n")
    shown = [text for kind, text in blocks if kind == "text"]
    assert shown
    assert rest == ""
    for output, text in zip(outputs, shown, strict=True):
        assert_shows(text, output)


@pytest.mark.parametrize("page", SESSIONS, ids=lambda page: page.stem)
def test_tutorial_of_files_and_commands(page, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_90a")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / ".triton"))
    outputs = []
    for kind, first, rest in STEP.findall(page.read_text(encoding="utf-8")):
        if kind == "python":
            (tmp_path / first).write_text(f"# {first}\n{rest}", encoding="utf-8")
        else:
            done = subprocess.run(first.split(), cwd=tmp_path, capture_output=True, text=True)
            assert_shows(rest, done.stdout)
            assert done.returncode == ("error:" in rest)
            outputs.append(done.stdout)
    # The README quotes the first.
    (_, _, quoted), *_ = STEP.findall((DOCS.parent / "README.md").read_text(encoding="utf-8"))
    assert_shows(quoted, outputs[0])


def assert_shows(text, output):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(text, output, flags), output


@pytest.mark.parametrize("name", ["ops", "ops-attention"])
def test_the_examples_of_the_operators_run_and_are_clean(name, tmp_path):
    blocks = BLOCK.findall((DOCS / f"{name}.md").read_text(encoding="utf-8"))
    script = tmp_path / "examples.py"
    script.write_text("".join(text for kind, text in blocks if kind == "python"), encoding="utf-8")
    with tw.sim.recording() as reports, observing((kernels := []).append):
        runpy.run_path(str(script))
    assert kernels
    assert not tw.sim.Report.merge(reports).findings
