"""Compiles CUDA C++ to PTX, with no toolkit."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from .wgmma_header import wgmma_header

_OWN_HEADERS = Path(__file__).with_name("include")
_EMPTY = "cmath cstdio cstdlib cstring math.h stdio.h stdlib.h string.h cuda.h cuda_runtime.h"
_FROM_CCCL = "array cfloat climits limits type_traits utility"
_STAND_INS = {
    **dict.fromkeys(_EMPTY.split(), ""),
    **dict.fromkeys(("stdint.h", "cstddef", "stddef.h"), "#include <cstdint>"),
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}"
        for name in _FROM_CCCL.split()
    },
    **{f"tl_templates/cuda/{name}.h": "" for name in ("common", "copy", "cuda_fp8", "ldsm")},
    "tl_templates/cuda/barrier.h": "#pragma once\nusing Barrier = uint64_t;",
    "tl_templates/cuda/instruction/wgmma.h": wgmma_header(),
}
"""Headers that device code often names. NVRTC or `tilewright.h` has what the empty ones would."""
_ERROR = re.compile(r"^(.*)\((\d+)\): (?:catastrophic )?error\b[^:]*: (.*)$", re.MULTILINE)
_PLACE = re.compile(r"at line (\d+) of (\S+)")


@dataclass
class CudaError(Exception):
    """The first error of a compilation."""

    message: str
    places: list[tuple[str, int]]
    """Its file and line, and then those of the instantiations that led there."""


def compile_to_ptx(source: str, target: str, flags: Sequence[str]) -> str:
    folders = [_OWN_HEADERS, *filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))]
    options = [
        f"--gpu-architecture={target.replace('sm_', 'compute_')}",
        "--device-as-default-execution-space",
        "--pre-include=tilewright.h",
        *flags,
        *(f"--include-path={folder}" for folder in folders),
    ]
    names, texts = ([text.encode() for text in side] for side in (_STAND_INS, _STAND_INS.values()))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"calls", len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        get_size, get = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
        if has_failed := status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            get_size, get = nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog
        get(program, data := bytearray(get_size(program)[1]))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    text = data.rstrip(b"\0").decode(errors="replace")
    if has_failed:
        raise _first_error(text)
    return text


def _first_error(log: str) -> CudaError:
    first, second, *_ = *_ERROR.finditer(log), None, None
    if first is None:
        return CudaError(" ".join(log.split()), [])
    rest = log[first.end() : second.start() if second else None]
    places = [(first[1], int(first[2])), *((f, int(line)) for line, f in _PLACE.findall(rest))]
    return CudaError(first[3], places)
