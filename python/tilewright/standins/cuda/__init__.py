"""Stands in for CUDA's driver and runtime, behind the library that `standin/` builds.

In a Python process the library calls back into that process, whose tensors kernels can then reach.
Any other program gets a server. This module is light, since every checked process imports it.
"""

from __future__ import annotations

import _thread
import atexit
import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from types import ModuleType

_NAME = "libcuda.so.1"
_Handler = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)
_UNKNOWN_ERROR = 999


@functools.cache
def library_path() -> str:
    """An editable install keeps what was built apart from the sources, beside the launcher."""
    spec = importlib.util.find_spec("tilewright")
    roots = [*((spec and spec.submodule_search_locations) or ()), *sys.path]
    folders = (os.path.join(root, *above) for root in roots for above in ((), ("tilewright",)))
    paths = (os.path.join(folder, "standins", "cuda", _NAME) for folder in folders)
    return os.path.abspath(next(filter(os.path.isfile, paths)))


def environment(given: Mapping[str, str]) -> dict[str, str]:
    """The variables that give every process of a command the stand-in."""
    folder = os.path.dirname(library_path())
    # LD_PRELOAD has no way to write a space.
    first = {"LD_PRELOAD": _NAME if " " in folder else library_path(), "LD_LIBRARY_PATH": folder}
    first["ASAN_OPTIONS"] = "verify_asan_link_order=0"
    joined = {name: ":".join(filter(None, (ours, given.get(name)))) for name, ours in first.items()}
    return joined | {"TILEWRIGHT_PYTHON": sys.executable}


@functools.cache
def library() -> ctypes.CDLL:
    """Loads it, ahead of any real driver or runtime, and has this process answer its calls."""
    loaded = ctypes.CDLL(library_path(), ctypes.RTLD_GLOBAL)
    loaded.tilewright_handle_calls(_answer)
    # Destructors free memory after Python has gone, so they get a function that returns 0.
    atexit.register(loaded.tilewright_handle_calls, loaded.tilewright_ignore_call)
    return loaded


@_Handler  # type: ignore[untyped-decorator]
def _answer(call: int) -> int:
    try:
        from tilewright.standins.cuda.server import answer_here

        return answer_here(call)
    except KeyboardInterrupt:
        _thread.interrupt_main()
    except BaseException:  # ctypes would return whatever a register holds.
        sys.excepthook(*sys.exc_info())
    return _UNKNOWN_ERROR


def raise_pending() -> None:
    """Raises what made this thread's last call fail, which no C function could pass on."""
    from tilewright.standins.cuda.server import local_session

    local_session().raise_pending()


def install(bindings: ModuleType) -> None:
    """cuda-python reaches NVRTC, and its own copy of the runtime, through tables of functions."""
    importlib.import_module(f"{__name__}.bindings").redirect(bindings.__pyx_capi__, library())
