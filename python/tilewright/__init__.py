"""Tilewright: a tile compiler for NVIDIA Hopper and Blackwell, with a CPU race checker.

Names load on first use, so that importing the simulator does not load MLIR.
"""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from tilewright import forks
from tilewright.errors import CompileError, Error, LaunchError
from tilewright.lacking import LackingModules, lacking_name

if TYPE_CHECKING:
    from tilewright import autotuner, language, layout, math, ops, profiler, sim, testing
    from tilewright.autotuner import autotune
    from tilewright.math import cdiv, next_power_of_2
    from tilewright.profiler import Profiler, TensorSupplyType
    from tilewright.runtime.cache import clear_cache, disable_cache, enable_cache
    from tilewright.runtime.jit import JitFunction, check, compile, jit
    from tilewright.runtime.kernel import Kernel
    from tilewright.runtime.options import PassConfigKey
    from tilewright.runtime.torch_op import torch_op
    from tilewright.sim import TensorMap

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
    "autotune",
    "autotuner",
    "cdiv",
    "check",
    "clear_cache",
    "compile",
    "disable_cache",
    "enable_cache",
    "jit",
    "language",
    "layout",
    "math",
    "next_power_of_2",
    "ops",
    "profiler",
    "sim",
    "testing",
    "torch_op",
]

sys.meta_path.append(LackingModules())
forks.protect()

_HOMES = {
    "autotuner": ("autotune",),
    "layout": ("Fragment", "Layout"),
    "math": ("cdiv", "next_power_of_2"),
    "profiler": ("Profiler", "TensorSupplyType"),
    "runtime.cache": ("clear_cache", "disable_cache", "enable_cache"),
    "runtime.jit": ("JitFunction", "check", "compile", "jit"),
    "runtime.kernel": ("JITKernel", "Kernel"),
    "runtime.options": ("PassConfigKey",),
    "runtime.torch_op": ("torch_op",),
    "sim": ("TensorMap",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise lacking_name(name)


def __dir__() -> list[str]:
    return __all__
