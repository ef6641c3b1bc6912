"""The switches of a compilation, under TileLang's names."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, EnumMeta
from typing import Any, NoReturn

from tilewright.errors import CompileError


class _KeysMeta(EnumMeta):
    def __getattr__(cls, name: str) -> NoReturn:
        hint = f"; {_hint(name, cls.__members__)}" if name.isupper() else ""
        raise AttributeError(f"Tilewright has no `PassConfigKey.{name}`{hint}")


class PassConfigKey(str, Enum, metaclass=_KeysMeta):
    """Keys of `pass_configs`. Their values, such as `"tl.disable_wgmma"`, serve as keys too."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TW_DISABLE_PERSISTENT = "tw.disable_persistent"
    TW_DISABLE_MULTICAST = "tw.disable_multicast"
    TW_DISABLE_OVERLAP = "tw.disable_overlap"
    TW_DISABLE_STREAM_K = "tw.disable_stream_k"
    TW_GRID_POLICY = "tw.grid_policy"

    # These ask for what Tilewright always does, or always shows in `kernel.explain()`.
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"

    # These steer checks and optimisations that Tilewright does not have, and change no result.
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"


_DISABLES = {
    PassConfigKey.TL_DISABLE_TMA_LOWER: "tma",
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: "specialize",
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: "barriers",
    PassConfigKey.TL_DISABLE_WGMMA: "wgmma",
    PassConfigKey.TW_DISABLE_PERSISTENT: "persistent",
    PassConfigKey.TW_DISABLE_MULTICAST: "multicast",
    PassConfigKey.TW_DISABLE_OVERLAP: "overlap",
    PassConfigKey.TW_DISABLE_STREAM_K: "stream_k",
}
_GRID_POLICIES = ("static", "dynamic", "stream_k")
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
        allowed = not switch(PassConfigKey.TL_DISABLE_FAST_MATH, default=True)
        return Options(
            switch(PassConfigKey.TL_ENABLE_FAST_MATH, default=allowed),
            tuple(feature for key, feature in _DISABLES.items() if switch(key)),
            () if level is None else (f"--register-usage-level={int(level)}",),
            policy,
        )


def _key(key: object) -> PassConfigKey:
    try:
        return PassConfigKey(key)
    except ValueError:
        hint = _hint(str(key), (each.value for each in PassConfigKey))
        raise CompileError(f"pass_configs has no key {key!r}; {hint}") from None


def _hint(unknown: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(unknown, known, n=1, cutoff=0.85)
    return f"did you mean {close[0]!r}?" if close else _OTHER_KEYS
