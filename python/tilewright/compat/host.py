"""The parts of TileLang's runtime that packages name, patch or derive from."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tilewright.language as T
from tilewright.autotuner.function import Configs, TunedFunction
from tilewright.autotuner.method import Method
from tilewright.errors import CompileError
from tilewright.runtime import cache
from tilewright.runtime.jit import JitFunction, Settings, compile
from tilewright.runtime.kernel import Kernel

JITKernel, JITImpl = Kernel, JitFunction


def set_log_level(level: int | str) -> None:
    logging.getLogger("tilewright").setLevel(level.upper() if isinstance(level, str) else level)


def par_compile(
    funcs: Iterable[Any],
    *settings: Any,
    num_workers: int | None = None,
    ignore_error: bool = False,
    **named: Any,
) -> list[Kernel | None]:
    """One after another. With `ignore_error`, None stands for a function that was refused."""
    kernels: list[Kernel | None] = []
    for func in funcs:
        try:
            kernels.append(compile(func, *settings, **named))
        except CompileError:
            if not ignore_error:
                raise
            kernels.append(None)
    return kernels


def simplify_prim_func(function: Any) -> Any:
    """The compiler simplifies every function."""
    return function


class _Environment:
    __slots__ = ()
    enable_cache = staticmethod(cache.enable_cache)
    disable_cache = staticmethod(cache.disable_cache)
    is_cache_enabled = staticmethod(cache.is_enabled)

    @property
    def TILELANG_CACHE_DIR(self) -> str:
        return str(cache.directory())


env = _Environment()


class BaseKernelAdapter:
    """Packages patch it to mend TileLang's launches. No kernel here has an adapter."""

    def _legalize_result_idx(self, result_idx: Any) -> Any:
        return result_idx


class TVMFFIKernelAdapter(BaseKernelAdapter):
    pass


@dataclass(eq=False)
class AutoTuneImpl(TunedFunction):
    """A tuned function that can be rebuilt from the fields of another."""

    fn: Any
    settings: Settings
    configs: Configs
    method: Method

    def __post_init__(self) -> None:
        super().__init__(self.fn, self.settings, self.configs, self.method)


class KernelLaunchFrame:
    @staticmethod
    def Current() -> Any:
        """The language has the methods of TileLang's frame, for the open kernel."""
        return T


class _TypeNames(dict[object, str]):
    def __missing__(self, key: object) -> str:
        return str(T.dtype(key))


TYPE_NAMES = _TypeNames()
"""Our name for each of PyTorch's types."""
