"""CUDA C++ programs, built with `nvcc` as for a GPU: CUB, CUTLASS's examples and DeepGEMM."""

import functools
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ..programs import Cache, Command, Program

_HOSTS = Path(__file__).with_name("hosts")
_TOOLKIT = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-curand==10.4.0.35",
)
_CUTLASS, _DEEP_GEMM = "nvidia-cutlass==4.2.0.0", "sgl-deep-gemm==0.1.3"


def _built(cache: Cache, source: Path, target: str, flags: Sequence[str] = ()) -> Path:
    toolkit = cache.packages(*_TOOLKIT) / "nvidia/cu13"
    options = ["-std=c++20", "-O2", "-DNDEBUG", "-lineinfo", "--expt-relaxed-constexpr", "-w"]
    # PTX alone is half the work of `-arch`, which also compiles for the target without its suffix.
    virtual = target.replace("sm", "compute")
    options += [f"-gencode=arch={virtual},code={virtual}", f"-L{toolkit}/lib", *flags]

    def build(folder: Path) -> None:
        command = [toolkit / "bin/nvcc", *options, source, "-o", folder / source.stem]
        subprocess.run(command, check=True)

    return cache.made([source.stem, source.read_text(), *options], build) / source.stem


def _radix_sort(count: int, cache: Cache) -> Command:
    program = _built(cache, _HOSTS / "radix_sort.cu", "sm_90")
    return Command([program, str(count)], environment={"TILEWRIGHT_SIM_SMS": "2"})


def _cutlass(example: str, target: str, sm_count: int, sizes: str, cache: Cache) -> Command:
    root = cache.packages(_CUTLASS) / "cutlass_library/source"
    flags = [f"-I{root / each}" for each in ("include", "tools/util/include", "examples/common")]
    program = _built(cache, root / "examples" / example, target, flags)
    # With beta, the epilogue loads C too.
    words = [program, *sizes.split(), "--beta=1", "--iterations=0"]
    return Command(words, environment={"TILEWRIGHT_SIM_SMS": str(sm_count)})


def _deep_gemm(kernel: str, target: str, cache: Cache) -> Command:
    flags = [f"-I{cache.packages(_DEEP_GEMM) / 'deep_gemm/include'}", f"-D{kernel.upper()}"]
    return Command([_built(cache, _HOSTS / "deep_gemm.cu", target, flags)])


_HOPPER_GEMM = "48_hopper_warp_specialized_gemm/48_hopper_warp_specialized_gemm.cu"
_BLACKWELL_GEMM = "70_blackwell_gemm/70_blackwell_fp16_gemm.cu"

PROGRAMS = [
    Program("cub/radix_sort_one_tile", "sm_90a", functools.partial(_radix_sort, 1000)),
    Program("cub/radix_sort_onesweep", "sm_90a", functools.partial(_radix_sort, 30000)),
    Program(
        "cutlass/hopper_gemm",
        "sm_90a",
        functools.partial(_cutlass, _HOPPER_GEMM, "sm_90a", 8, "--m=1024 --n=256 --k=256"),
    ),
    Program(
        "cutlass/blackwell_gemm",
        "sm_100a",
        functools.partial(_cutlass, _BLACKWELL_GEMM, "sm_100a", 4, "--m=768 --n=256 --k=640"),
    ),
    *(
        Program(f"deep_gemm/{kernel}", target, functools.partial(_deep_gemm, kernel, target))
        for kernel, target in (
            ("sm90_fp8", "sm_90a"),
            ("sm90_bf16", "sm_90a"),
            ("sm100_bf16", "sm_100a"),
        )
    ),
]
