"""`tilewright run` and `tw.replace_tilelang()`, from a wheel in an environment of its own."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PACKAGE = """
import importlib.metadata, importlib.util
assert importlib.util.find_spec("tilelang") and importlib.metadata.version("tilelang") == "0.1.16"

import numpy as np
import tilelang
import tilelang.language as T
from tilelang.cuda import language
from tilelang.jit.adapter.base import BaseKernelAdapter
from tilelang.profiler.bench import do_bench
from tvm import DataType, tirx
from tvm.tirx.stmt_functor import ir_transform

assert tilelang.__version__ == "0.1.16" and language is T and DataType("float16").bits == 16

@tilelang.jit(out_idx=[1])
def make(size):
    @T.prim_func
    def main(x: T.Tensor(size, "int32"), y: T.Tensor(size, "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(size):
                y[i] = tirx.max(x[i], tirx.const(2, "int32"))
    return main

print(make(4)(np.arange(4, dtype=np.int32)).tolist(), tilelang.compile.__module__)
"""
RESULT = "[2, 2, 2, 3] tilewright.runtime.jit\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It has the wheel, our dependencies, and a TileLang that must not be imported."""
    if not (ROOT / "build" / "native").is_dir():
        pytest.skip("needs the build folder of `./dev setup`")
    home = tmp_path_factory.mktemp("switch")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index"]
    build = ["--no-build-isolation", "--config-settings=build-dir=build/native"]
    subprocess.run([*pip, "wheel", *offline, *build, "-w", home, ROOT], check=True)
    venv.create(home)
    target = ["--python", home / "bin" / "python"]
    wheel = next(home.glob("*.whl"))
    subprocess.run([*pip, *target, "install", *offline, "--no-compile", wheel], check=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    for name in ("mlir", "llvm"):
        (packages / name).symlink_to(Path(site.getsitepackages()[0], name))
    (packages / "tilelang").mkdir()
    (packages / "tilelang" / "__init__.py").write_text("print('the real one')")
    (home / "package.py").write_text(PACKAGE)
    yield home
    shutil.rmtree(home)


def run(home, *command):
    variables = os.environ | {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    variables.pop("PYTHONPATH", None)
    return subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True)


def test_an_installed_wheel(home):
    """One test, so that one process builds the wheel."""
    assert run(home, "python", "-c", "import tilewright, tilelang").stdout == "the real one\n"

    child = "import os, subprocess; del os.environ['PYTHONPATH']; subprocess.run(['python', 'package.py'])"  # noqa: E501
    done = run(home, "tilewright", "run", "python", "-c", child)
    assert done.stdout == RESULT, done.stderr

    in_process = "import tilewright as tw; tw.replace_tilelang(); import package"
    assert run(home, "python", "-c", in_process).stdout == RESULT

    too_late = run(home, "python", "-c", f"import tilelang; {in_process}")
    assert "TileLang has been imported already" in too_late.stderr

    assert run(home, "tilewright", "run", "python", "-c", "raise SystemExit(7)").returncode == 7
    missing = run(home, "tilewright", "run", "no-such-program")
    assert missing.returncode == 1 and "cannot start no-such-program" in missing.stderr


def test_the_core_runs_without_loading_the_compatibility_layer():
    code = (
        "import runpy, sys; runpy.run_path('examples/quickstart.py', run_name='__main__')\n"
        "assert not [name for name in sys.modules if name.startswith('tilewright.compat')]"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True)
