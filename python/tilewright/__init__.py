"""Tilewright: a tile compiler for NVIDIA Hopper and Blackwell, with a CPU race checker.

Names load on first use, so that importing the simulator does not load MLIR.
"""

import importlib
import sys
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from tilewright import collector, fallback, forks
from tilewright.errors import CompileError, Error, LaunchError

if TYPE_CHECKING:
    from tilewright import autotuner, language, layout, math, ops, profiler, sim, testing
    from tilewright.autotuner import autotune
    from tilewright.math import cdiv, next_power_of_2
    from tilewright.profiler import Profiler, TensorSupplyType
    from tilewright.runtime.cache import clear_cache, disable_cache, enable_cache
    from tilewright.runtime.jit import JitFunction, check, compile, jit
    from tilewright.runtime.kernel import Kernel
    from tilewright.runtime.options import PassConfigKey
    from tilewright.runtime.permission import allow_compiling, forbid_compiling
    from tilewright.runtime.torch_op import torch_op
    from tilewright.serving.exporting import export
    from tilewright.serving.warming import warm_up
    from tilewright.sim import TensorMap
    from tilewright.timeline.recording import trace

__all__ = [
    "CompileError",
    "Error",
    "JitFunction",
    "Kernel",
    "LaunchError",
    "PassConfigKey",
    "Profiler",
    "TensorMap",
    "TensorSupplyType",
    "allow_compiling",
    "autotune",
    "autotuner",
    "cdiv",
    "check",
    "clear_cache",
    "compile",
    "disable_cache",
    "enable_cache",
    "export",
    "forbid_compiling",
    "jit",
    "language",
    "layout",
    "math",
    "next_power_of_2",
    "ops",
    "profiler",
    "replace_tilelang",
    "sim",
    "testing",
    "torch_op",
    "trace",
    "warm_up",
]

sys.meta_path.append(fallback.Finder)
forks.protect()

_HOMES = {
    "autotuner": ("autotune",),
    "layout": ("Fragment", "Layout"),
    "math": ("cdiv", "next_power_of_2"),
    "profiler": ("Profiler", "TensorSupplyType"),
    "runtime.cache": ("clear_cache", "disable_cache", "enable_cache"),
    "runtime.jit": ("JitFunction", "check", "compile", "jit"),
    "runtime.kernel": ("Kernel",),
    "runtime.permission": ("allow_compiling", "forbid_compiling"),
    "serving.exporting": ("export",),
    "serving.warming": ("warm_up",),
    "runtime.options": ("PassConfigKey",),
    "runtime.torch_op": ("torch_op",),
    "timeline.recording": ("trace",),
    "sim": ("TensorMap",),
}


def replace_tilelang() -> None:
    """From now on, `import tilelang` gives Tilewright in this process."""
    fallback.compat("switch").replace_tilelang()


@collector.paused()
def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name.isidentifier() and PathFinder.find_spec(f"{__name__}.{name}", __path__):
        return importlib.import_module(f"{__name__}.{name}")
    return fallback.compat("modules").attribute("", name)


def __dir__() -> list[str]:
    return __all__
