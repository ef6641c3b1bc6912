"""Runs the tests and the benchmarks on a Blackwell GPU that has tcgen05, such as a B200.

It needs pytest, PyTorch, Triton and Matplotlib. Each step runs even if an earlier one fails, and
leaves its output in the folder of results.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tilewright.runtime import driver, machine
from tilewright_ir.targets import TARGETS

ROOT = Path(__file__).parents[1]
TESTS = ("test/blackwell", "test/kernels", "test/ops", "test/language/test_ptx.py")


def steps(target: str, out: Path) -> dict[str, list[str]]:
    fuzz = ["--target", target, "--backend", "cuda", "--seconds", "120", "--processes", "4"]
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
    targets = (name for name, target in TARGETS.items() if target.has_tcgen05)
    target = next((name for name in targets if device and machine.runs_on(name, device)), None)
    if target is None:
        found = driver.absence() if device is None else f"it found {device}"
        parser.exit(1, f"This needs a GPU with tcgen05, but {found}.\n")
    out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"TILEWRIGHT_TARGET": target, "PYTHONPATH": str(ROOT / "test")}
    failed = False
    for name, arguments in steps(target, out).items():
        with (log := out / f"{name}.log").open("wb") as file:
            command = [sys.executable, *arguments]
            code = subprocess.call(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
        print(f"{name}: {'FAILED' if code else 'passed'}; see {log}", flush=True)
        failed |= bool(code)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
