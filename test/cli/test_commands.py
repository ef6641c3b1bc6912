"""`tilewright explain`, `info` and `cache`."""

import subprocess

import pytest

from tilewright.cli.main import main

KERNEL = """\
import sys
import numpy as np
import tilewright as tw
import tilewright.language as T

@T.prim_func
def größe(x: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=32):
        values = T.alloc_fragment((64,), "float32")
        T.fill(values, 1)  # Eins.
        T.copy(values, x)
"""
LAUNCHES = """
print("arguments:", *sys.argv[1:])
kernel = tw.compile(größe)
print("compiled")
kernel(np.zeros(65, np.float32)[1:])
"""


@pytest.fixture
def command(capsys):
    def run(*argv):
        return main(list(map(str, argv))), *capsys.readouterr()

    return run


@pytest.fixture
def script(tmp_path):
    def write(text):
        (path := tmp_path / "my script.py").write_bytes(text.encode())
        return path

    return write


def test_explain_covers_each_variant_that_a_script_compiles(command, script):
    status, out, err = command("explain", script(KERNEL + LAUNCHES), "--args", "--size", "3")
    assert status == 0
    assert "aligned to 16 bytes: x;" in out
    assert "aligned to 16 bytes: nothing;" in out
    assert "arguments: --size 3\ncompiled" in err


def test_explain_can_stop_before_the_first_launch(command, script):
    status, out, err = command("explain", script(KERNEL + LAUNCHES), "--first")
    assert (status, out.count("occupancy"), "compiled" in err) == (0, 1, False)


def test_explain_escapes_what_the_terminal_cannot_show(script, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    path = script(KERNEL.replace("Eins", "Größe"))
    done = subprocess.run(["tilewright", "explain", path], capture_output=True, check=True)
    assert rb"T.fill(values, 1)  # Gr\xf6\xdfe." in done.stdout


def test_explain_compiles_what_a_script_only_defines(command, script):
    status, out, _ = command("explain", script(KERNEL))
    assert status == 0
    assert "my script.py:10: T.fill(values, 1)  # Eins.\n  layout:     `values` has 2 elem" in out
    saved = "\ufeff" + KERNEL.replace("    ", "\t").replace("\n", "\r\n")
    assert command("explain", script(saved))[1] == out


def test_explain_writes_a_page(command, script, tmp_path):
    page = tmp_path / "page.html"
    assert command("explain", script(KERNEL), "--html", page)[:2] == (0, "")
    assert "<h1>größe <small>" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "compiled no kernel"),
        ("raise SystemExit(3)", "exited with 3"),
        ("def (", "SyntaxError"),
        ("1 / 0", "ZeroDivisionError"),
        (KERNEL.replace("(values, x)", "(values, y)"), "my script.py:11:24: error:"),
    ],
)
def test_explain_on_a_script_that_fails(command, script, tmp_path, text, message):
    page = tmp_path / "page.html"
    status, out, err = command("explain", script(text), "--html", page)
    assert (status, out, page.exists()) == (1, "", False)
    assert message in err


def test_explain_on_paths_that_do_not_exist(command, script, tmp_path):
    assert "there is no file" in command("explain", tmp_path / "absent.py")[2]
    status, _, err = command("explain", script(KERNEL), "--html", tmp_path / "absent" / "page.html")
    assert (status, "No such file or directory" in err) == (1, True)


def test_cache_shows_and_clears(command, script, tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
    assert command("cache")[1] == f"{folder}\n  empty\n"
    command("explain", script(KERNEL))
    assert [line.split()[:2] for line in command("cache")[1].splitlines()[1:]] == [
        ["cubin", "1"],
        ["ptx", "1"],
    ]
    assert command("cache", "clear")[1] == f"removed 2 entries from {folder}\n"
    assert not list(folder.iterdir())


def test_info(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_100a")
    done = subprocess.run(["tilewright", "info"], capture_output=True, text=True, check=True)
    rows = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert {"tilewright", "GPU", "cache"} <= rows.keys()
    assert rows["ptxas"].startswith("13.")
    assert rows["target"] == rows["TILEWRIGHT_TARGET"] == "sm_100a"
