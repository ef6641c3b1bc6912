"""The switches of a compilation, under TileLang's names."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, EnumMeta
from typing import Any

from tilewright.errors import CompileError
from tilewright.fallback import compat


class _KeysMeta(EnumMeta):
    def __getattr__(cls, name: str) -> PassConfigKey:
        if name.isupper() and name in _ignored():
            return _ignored_key(name)
        hint = f"; {_hint(name, [*cls.__members__, *_ignored()])}" if name.isupper() else ""
        raise AttributeError(f"Tilewright has no `PassConfigKey.{name}`{hint}")


class PassConfigKey(str, Enum, metaclass=_KeysMeta):
    """Keys of `pass_configs`. Their values, such as `"tl.disable_wgmma"`, serve as keys too."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TW_DISABLE_PERSISTENT = "tw.disable_persistent"
    TW_DISABLE_MULTICAST = "tw.disable_multicast"
    TW_DISABLE_OVERLAP = "tw.disable_overlap"
    TW_DISABLE_STREAM_K = "tw.disable_stream_k"
    TW_DISABLE_MORE_STAGES = "tw.disable_more_stages"
    TW_DISABLE_MORE_THREADS = "tw.disable_more_threads"
    TW_GRID_POLICY = "tw.grid_policy"

    @classmethod
    def _missing_(cls, value: object) -> PassConfigKey | None:
        names = (name for name, known in _ignored().items() if known == value)
        return next(map(_ignored_key, names), None)


def _ignored() -> dict[str, str]:
    return compat("pass_keys").IGNORED


@functools.cache
def _ignored_key(name: str) -> PassConfigKey:
    key = str.__new__(PassConfigKey, _ignored()[name])
    key._name_, key._value_ = name, _ignored()[name]
    return key


_DISABLES = {
    PassConfigKey.TL_DISABLE_TMA_LOWER: "tma",
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: "specialize",
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: "barriers",
    PassConfigKey.TL_DISABLE_WGMMA: "wgmma",
    PassConfigKey.TW_DISABLE_PERSISTENT: "persistent",
    PassConfigKey.TW_DISABLE_MULTICAST: "multicast",
    PassConfigKey.TW_DISABLE_OVERLAP: "overlap",
    PassConfigKey.TW_DISABLE_STREAM_K: "stream_k",
    PassConfigKey.TW_DISABLE_MORE_STAGES: "more_stages",
    PassConfigKey.TW_DISABLE_MORE_THREADS: "more_threads",
}
_GRID_POLICIES = ("static", "dynamic", "stream_k")
_NVRTC_NAMES = {
    "include": "pre-include",
    "isystem": "include-path",
    "I": "include-path",
    "D": "define-macro",
    "U": "undefine-macro",
}
_WITH_VALUE = re.compile(rf"(-(?:{'|'.join(_NVRTC_NAMES)}))=?(.*)", re.DOTALL)
_MEANINGFUL = re.compile(
    r"--?(use_fast_math|std=|ftz=|fmad=|prec-div=|prec-sqrt=|pre-include=|include-path=)"
)
_REGISTER_USAGE_LEVELS = range(11)
_OTHER_KEYS = (
    "`tw.PassConfigKey` lists the keys, and `kernel.explain()`, `kernel.mlir(stage)` and "
    "`tile-opt` show the passes at work"
)


@dataclass(frozen=True)
class Options:
    fast_math: bool = False
    disabled: tuple[str, ...] = ()
    """The entries of the module's `tile.disable`."""
    ptxas_flags: tuple[str, ...] = ()
    grid_policy: str | None = None
    cuda_flags: tuple[str, ...] = ()
    """For NVRTC."""

    @staticmethod
    def parse(pass_configs: Mapping[Any, Any] | None) -> Options:
        if not isinstance(pass_configs, Mapping | None):
            raise CompileError(f"pass_configs must be a dictionary, not {pass_configs!r}")
        configs = {_key(key): value for key, value in (pass_configs or {}).items()}

        def switch(key: PassConfigKey, default: bool = False) -> bool:
            value = configs.get(key, default)
            if not isinstance(value, Hashable) or value not in (False, True):
                raise CompileError(f"pass_configs: {key.name} takes True or False, not {value!r}")
            return bool(value)

        level = configs.get(PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL)
        if level is not None and level not in _REGISTER_USAGE_LEVELS:
            raise CompileError(f"pass_configs: the register usage level is 0 to 10, not {level!r}")
        policy = configs.get(PassConfigKey.TW_GRID_POLICY)
        if policy is not None and policy not in _GRID_POLICIES:
            choices = ", ".join(map(repr, _GRID_POLICIES))
            raise CompileError(f"pass_configs: the grid policy is one of {choices}, not {policy!r}")
        flags = _cuda_flags(configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS))
        allowed = not switch(PassConfigKey.TL_DISABLE_FAST_MATH, "--use_fast_math" not in flags)
        return Options(
            switch(PassConfigKey.TL_ENABLE_FAST_MATH, default=allowed),
            tuple(feature for key, feature in _DISABLES.items() if switch(key)),
            () if level is None else (f"--register-usage-level={int(level)}",),
            policy,
            flags,
        )


def flag_words(flags: Any) -> list[str]:
    """Those of `compile_flags`, which is a string or a list of them."""
    given = [flags] if isinstance(flags, str) else flags or []
    if not isinstance(given, list | tuple) or not all(isinstance(flag, str) for flag in given):
        raise CompileError(f"compile_flags must be strings, not {flags!r}")
    return [word for flag in given for word in ([flag] if os.path.exists(flag) else flag.split())]


def _cuda_flags(flags: Any) -> tuple[str, ...]:
    """The flags of `nvcc` that change what C++ means, as NVRTC spells them."""
    found, words = [], iter(flag_words(flags))
    for word in words:
        if flag := _WITH_VALUE.fullmatch(word):
            name, value = _NVRTC_NAMES[flag[1].lstrip("-")], flag[2] or next(words, "")
            is_path = "include" in name and os.path.exists(value)
            found.append(f"--{name}={os.path.abspath(value) if is_path else value}")
        elif _MEANINGFUL.match(word):
            found.append(f"--{word.lstrip('-')}")
    return tuple(found)


def _key(key: object) -> PassConfigKey:
    try:
        return PassConfigKey(key)
    except ValueError:
        hint = _hint(str(key), [*(each.value for each in PassConfigKey), *_ignored().values()])
        raise CompileError(f"pass_configs has no key {key!r}; {hint}") from None


def _hint(unknown: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(unknown, known, n=1, cutoff=0.85)
    return f"did you mean {close[0]!r}?" if close else _OTHER_KEYS
