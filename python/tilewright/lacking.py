"""Errors for the top-level names and modules of TileLang that Tilewright does not have."""

_NO_TVM = "it is built on MLIR, not TVM; `kernel.mlir(stage)` and `tile-opt` show and change its IR"
_NO_CUDA_C = "it emits PTX, not CUDA C++; `kernel.get_kernel_source()` gives that PTX"
_OUR_TYPES = "use the types of `tilewright.language`, such as `T.float16`"
_ONE_INSTRUCTION = "use `T.gemm`, or `T.ptx` for single instructions"
_NO_CARVER = "list the configurations yourself, and let `tw.autotune` choose"

_ADVICE = {
    "DataType": _OUR_TYPES,
    "cache": "use `tw.clear_cache`, `tw.disable_cache` and `tw.enable_cache`",
    "carver.roller": _NO_CARVER,
    "carver.template": _NO_CARVER,
    "contrib": _NO_CUDA_C,
    "cuda": _ONE_INSTRUCTION,
    "dtypes": _OUR_TYPES,
    "engine": _NO_CUDA_C,
    "env": "`tilewright info` shows the environment variables that it reads",
    "intrinsics": _ONE_INSTRUCTION,
    "ir": _NO_TVM,
    "lower": "use `tw.compile(...)`, then `kernel.mlir(stage)` or `kernel.get_kernel_source()`",
    "par_compile": "`tw.autotune` compiles in parallel",
    "register_cuda_postproc": _NO_CUDA_C,
    "set_log_level": 'use `logging.getLogger("tilewright").setLevel(...)`',
    "tileop": "use `T.GemmWarpPolicy`",
    "tools": "`kernel.explain()` gives layouts, with pictures, and the use of resources",
    "transform": "use `tw.PassConfigKey` for options, and `tile-opt` to run single passes",
    "tvm": _NO_TVM,
    **dict.fromkeys(("cpu", "metal", "rocm", "webgpu"), "it targets NVIDIA GPUs only"),
}


def lacking_name(name: str) -> Exception:
    """What to raise when `tilewright` is asked for a name that it lacks."""
    if name not in _ADVICE:
        return AttributeError(f"module 'tilewright' has no attribute {name!r}")
    # `from tilewright import tvm` would replace the message of an AttributeError.
    return ImportError(f"Tilewright lacks TileLang's `{name}`: {_ADVICE[name]}")


class LackingModules:
    """The last of `sys.meta_path`. It finds nothing, and says why where it can."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        package, _, module = name.partition(".")
        if package == "tilewright" and module in _ADVICE:
            raise lacking_name(module)
