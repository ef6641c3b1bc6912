"""What stands in for a GPU, so that `tilewright check` sees the launches of an unmodified program.

Each stand-in is a module with `install(library)`, which runs as soon as the program has imported
that library. The program's other imports cost nothing.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilewright.standins import cuda

_STAND_INS = {
    "cuda.bindings._bindings.cynvrtc": "cuda",
    "cuda.bindings._bindings.cyruntime": "cuda",
    "cuda.bindings._internal.nvrtc": "cuda",
    "cuda.bindings._internal.runtime": "cuda",
    "cutlass.base_dsl.compiler": "cute",
    "torch": "pytorch",
    "triton": "triton",
    "triton.knobs": "triton.knobs",
    "tvm_ffi": "tvm_ffi",
}
"""For a module of a library, the module of this package that is installed in it."""


def install() -> None:
    """From now on this process has a simulated GPU, whether or not the machine has a real one."""
    if _AfterImport not in sys.meta_path:
        cuda.library()
        sys.meta_path.insert(0, _AfterImport)
        for name in [name for name in _STAND_INS if name in sys.modules]:
            _install_in(sys.modules[name])


def _install_in(library: ModuleType) -> None:
    importlib.import_module(f"{__name__}.{_STAND_INS[library.__name__]}").install(library)


class _AfterImport:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _STAND_INS:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        load = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:  # A loader may serve other modules too.
                _install_in(module)

        loader.exec_module = exec_module
        return spec
