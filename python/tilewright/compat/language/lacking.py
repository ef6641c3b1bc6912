"""Errors for the names that the language does not have."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable

_ONE_INSTRUCTION = "use `T.gemm` and `T.copy`, or `T.ptx` for a single instruction"

# Patterns of TileLang's names, each with what to use.
_ADVICE = {
    "CUDASourceCodeKernel": "make it a `__device__` function, for `T.call_extern`",
    "launch_thread": "use `T.Kernel(threads=...)` and `T.get_thread_binding`",
    "sync_global": "use `T.sync_grid`",
    "tcgen05_gemm_sp": "use `T.gemm_sp`",
    "mma_gemm_blockscaled": "use a dense `T.gemm`, and scale its result",
    "float6_* float4_* *fnuz": "keep the bits in `T.uint8` and unpack them",
    "ptx_cp_async*": "use `T.async_copy`",
    "clc_*": "leave persistence to the compiler",
    "WS* ws_op annotate_ws_schedule": "use `T.Pipelined`, or `T.ws` with `T.alloc_barrier`",
    "*_descriptor alloc_*_desc": "use `T.tcgen05_gemm`, or the descriptors of `T.ptx`",
    "tma_load_*": "use `T.tma_copy`",
    "ptx_* mma_* tvm_*": _ONE_INSTRUCTION,
    "While": "use Python's `while`, or `while_` of `T.Builder`",
    "block sblock_* axis": "use loops and buffers directly",
}


def lacking_name(name: str, known: Iterable[str]) -> AttributeError:
    for patterns, advice in _ADVICE.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return AttributeError(f"Tilewright lacks TileLang's `T.{name}`: {advice}")
    close = difflib.get_close_matches(name, list(known), n=1)
    guess = f"; did you mean `T.{close[0]}`?" if close else ""
    return AttributeError(f"Tilewright's language has no `T.{name}`{guess}")
