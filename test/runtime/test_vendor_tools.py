import shutil
import subprocess
import sys

import pytest

OUT_OF_BOUNDS = """\
import numpy as np, tilewright as tw, tilewright.language as T

@T.prim_func
def stray(at: T.int32, out: T.Tensor((32,), "int32")):
    with T.Kernel(1, threads=32):
        tile = T.alloc_shared((32,), "int32")
        T.clear(tile)
        tile[at] = 1
        T.copy(tile, out)

tw.compile(stray)(1 << 14, np.zeros(32, np.int32))
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_names_the_python_line(tmp_path):
    (script := tmp_path / "stray.py").write_text(OUT_OF_BOUNDS)
    command = ["compute-sanitizer", "--show-backtrace=no", sys.executable, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "Invalid __shared__ write" in done.stdout, done.stdout
    assert "stray.py:8" in done.stdout
    assert "LaunchError" in done.stderr
