"""Runs the tests and the benchmarks on a Blackwell GPU (sm_100, such as a B200).

It needs pytest, PyTorch, Triton and Matplotlib. Each step runs even if an earlier one fails, and
leaves its output in the folder of results.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tilewright.runtime import driver, machine

ROOT = Path(__file__).parents[1]
TARGET = "sm_100a"
TESTS = ("test/blackwell", "test/kernels", "test/ops", "test/language/test_ptx.py")


def steps(out: Path) -> dict[str, list[str]]:
    fuzz = ["--target", TARGET, "--backend", "cuda", "--seconds", "120", "--processes", "4"]
    return {
        "tests": ["-m", "pytest", "--quiet", "--numprocesses=4", *TESTS],
        "random-kernels": ["-m", "fuzz", "0:2000", *fuzz, "--keep", str(out / "fuzz")],
        "gemm": ["benchmarks/gemm.py"],
        "library": ["benchmarks/library.py", "--out", str(out)],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "blackwell")
    out = parser.parse_args().out.resolve()
    device = driver.default_device()
    if device is None or not machine.runs_on(TARGET, device):
        found = driver.absence() if device is None else f"it found {device}"
        parser.exit(1, f"This needs a GPU that runs {TARGET}, but {found}.\n")
    out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"TILEWRIGHT_TARGET": TARGET, "PYTHONPATH": str(ROOT / "test")}
    failed = False
    for name, arguments in steps(out).items():
        with (log := out / f"{name}.log").open("wb") as file:
            command = [sys.executable, *arguments]
            code = subprocess.call(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
        print(f"{name}: {'FAILED' if code else 'passed'}; see {log}", flush=True)
        failed |= bool(code)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
