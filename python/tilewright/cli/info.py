"""`tilewright info`: prints what a bug report should say about the machine."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata

_PACKAGES = (
    "tilewright",
    "xtc-mlir-python-bindings",
    "cuda-bindings",
    "numpy",
    "torch",
    "cupy-cuda13x",
    "jax",
)
_VARIABLES = {
    "TILEWRIGHT_TARGET": "the target of `auto`",
    "TILEWRIGHT_BACKEND": "cuda or sim",
    "TILEWRIGHT_CACHE_DIR": "the cache's folder",
    "TILEWRIGHT_VERIFY": "1 verifies the IR after each pass",
    "TILEWRIGHT_SIM_SMS": "the SMs to simulate and to plan for",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    for name, value in _rows():
        print(f"{name:<26}{value}")
    return 0


def _rows() -> Iterator[tuple[str, object]]:
    from tilewright.runtime import cache, driver, machine, ptxas

    for package in _PACKAGES:
        yield from (
            (package, found.version) for found in list(metadata.distributions(name=package))[:1]
        )
    yield "Python", platform.python_version()
    yield "ptxas", f"{ptxas.version()} ({ptxas.executable()})"
    if absence := driver.absence():
        yield "GPU", f"none: {absence}"
    else:
        major, minor = divmod(driver.call("cuDriverGetVersion") // 10, 100)
        yield "driver", f"CUDA {major}.{minor}"
    for gpu in driver.devices():
        yield f"GPU {gpu.ordinal}", f"{gpu.name}, {gpu.architecture}, {gpu.sm_count} SMs"
    yield "target", machine.choose("auto", machine.default_device()).target
    yield "cache", cache.directory()
    for name, meaning in _VARIABLES.items():
        yield name, os.environ.get(name) or f"unset ({meaning})"
