"""What to use in place of the top-level names and modules of TileLang that stay out."""

_NO_TVM = "it is built on MLIR, not TVM; `kernel.mlir(stage)` and `tile-opt` show and change its IR"
_NO_CUDA_C = "it emits PTX, not CUDA C++; `kernel.get_kernel_source()` gives that PTX"
_ONE_INSTRUCTION = "use `T.gemm`, or `T.ptx` for single instructions"

_ADVICE = {
    "carver": "of the templates it has `MatmulTemplate`; list other configurations yourself",
    "contrib": _NO_CUDA_C,
    "cuda": _ONE_INSTRUCTION,
    "engine": _NO_CUDA_C,
    "intrinsics": _ONE_INSTRUCTION,
    "ir": _NO_TVM,
    "lower": "use `tw.compile(...)`, then `kernel.mlir(stage)` or `kernel.get_kernel_source()`",
    "tileop": "use `T.gemm`",
    "tools": "`kernel.explain()` gives layouts, with pictures, and the use of resources",
    "transform": "use `tw.PassConfigKey` for options, and `tile-opt` to run single passes",
    "tvm": _NO_TVM,
    **dict.fromkeys(("ascend", "cpu", "metal", "rocm", "webgpu"), "it targets NVIDIA GPUs only"),
}


def advice_for(path: str) -> str | None:
    """Python's own look-ups, such as that of `__wrapped__`, get none."""
    return None if path.endswith("__") else _ADVICE.get(path.partition(".")[0])


def lacking(path: str) -> str:
    if advice := advice_for(path):
        return f"Tilewright lacks TileLang's `{path}`: {advice}"
    module, _, name = f"tilewright.{path}".rpartition(".")
    return f"module {module!r} has no attribute {name!r}"
