"""TileLang's modules and top-level names that the core does not have, each made on first use."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilewright.compat.lacking import advice_for, lacking

_TENSORS = {
    "runtime.supply": "TensorSupplyType get_tensor_supply",
    "testing": "torch_assert_close",
}
_JIT_KERNEL = {"compat.host": "JITKernel"}
_EMITTERS = {
    "compat.emitters": "TensorCoreIntrinEmitter get_swizzle_layout make_mma_swizzle_layout"
}
_CACHE = "clear_cache disable_cache enable_cache"
_DRIVER = {
    "compat.devices": "get_device_name get_max_dynamic_shared_size_bytes get_num_sms "
    "get_registers_per_block"
}

_CONTENTS: dict[str, dict[str, str] | str] = {
    "": {
        "compat.host": "JITKernel env par_compile set_log_level",
        "compat.postproc": "register_cuda_postproc",
        "compat.tvm": "DataType",
    },
    "autotuner.tuner": {"autotuner": "AutoTuner autotune", "compat.host": "AutoTuneImpl"},
    "backend.target": {"compat.devices": "determine_target"},
    "cache": {"runtime.cache": _CACHE},
    "carver": {"compat.carver": "MatmulTemplate", "compat.devices": "CDNA CUDA"},
    "carver.arch": {"compat.devices": "CDNA CUDA auto_infer_current_arch get_arch"},
    "carver.arch.driver": _DRIVER,
    "carver.roller.rasterization": {"compat.carver": "NoRasterization"},
    "carver.template": {"compat.carver": "MatmulTemplate"},
    "contrib.nvcc": {
        "compat.devices": "get_target_arch get_target_compute_version have_fp8 have_tma is_hopper "
        "parse_compute_version"
    },
    "cuda.intrinsics": _EMITTERS,
    "cuda.intrinsics.layout.mma_layout": _EMITTERS,
    "cuda.intrinsics.macro.mma_macro_generator": _EMITTERS,
    "cuda.intrinsics.macro.wgmma_macro_generator": {
        "compat.emitters": "TensorCoreIntrinEmitter=WgmmaEmitter"
    },
    "cuda.intrinsics.sparse_layout": {
        "compat.language.sparse": "GROUP_CONFIG get_e_factor get_e_replicate_factor"
    },
    "cuda.language": "language",
    "cuda.target": {"compat.devices": "target_is_cuda target_is_hopper"},
    "dtypes": "language",
    "intrinsics": _EMITTERS,
    "intrinsics.mma_layout": _EMITTERS,
    "intrinsics.mma_macro_generator": _EMITTERS,
    "jit": {"runtime.jit": "compile jit", "compat.host": "JITImpl JITKernel par_compile"},
    "jit.adapter": {"compat.host": "BaseKernelAdapter TVMFFIKernelAdapter"},
    "jit.adapter.base": {"compat.host": "BaseKernelAdapter"},
    "jit.adapter.tvm_ffi": {"compat.host": "TVMFFIKernelAdapter"},
    "jit.kernel": _JIT_KERNEL,
    "language.dtypes": {"compat.host": "_TORCH_DTYPE_TO_STR=TYPE_NAMES", "language": "dtype"},
    "language.fp8": {"compat.devices": "determine_fp8_type determine_torch_fp8_type"},
    "language.kernel": {"compat.host": "KernelLaunchFrame"},
    "profiler.bench": {"profiler": "do_bench"},
    "rocm.target": {"compat.devices": "target_is_gfx950 target_is_hip"},
    "tileop.base": {"language": "GemmWarpPolicy"},
    "transform": {"runtime.options": "PassConfigKey", "compat.host": "simplify_prim_func"},
    "tvm": {"compat.tvm": "DataType"},
    "tvm.ir": {"compat.tvm": "Op PrimExpr"},
    "tvm.target": {"compat.devices": "Target"},
    "tvm.tir": "compat.tvm",
    "tvm.tirx": "compat.tvm",
    "tvm.tirx.stmt_functor": {"compat.tvm": "ir_transform=visit post_order_visit=visit"},
    "utils": _TENSORS,
    "utils.device": {
        "compat.devices": "device_synchronize get_current_device get_max_dynamic_shared_memory"
    },
    "utils.target": {"compat.devices": "determine_target target_is_cuda target_is_hopper"},
    "utils.tensor": _TENSORS,
}
"""For each module, the names that it takes from each of ours, or the one of ours that it is.

`theirs=ours` gives one another name.
"""


def has_children(path: str) -> bool:
    return any(other.startswith(f"{path}.") for other in _CONTENTS)


def _exists(path: str) -> bool:
    return path in _CONTENTS or has_children(path)


def _own(path: str) -> ModuleType:
    return importlib.import_module(f"tilewright.{path}")


def attribute(path: str, name: str) -> Any:
    """A name of the module at `path`, which is empty for the package itself."""
    contents, full = _CONTENTS.get(path), f"{path}.{name}".lstrip(".")
    homes = contents.items() if isinstance(contents, dict) else ()
    found = {
        each.partition("=")[0]: (home, each.rpartition("=")[2])
        for home, names in homes
        for each in names.split()
    }
    if name == "__all__":
        return list(found)
    if name in found:
        return getattr(_own(found[name][0]), found[name][1])
    if _exists(full):
        return _own(full)
    raise AttributeError(lacking(full))


def find(path: str) -> ModuleSpec | None:
    """That of `tilewright.<path>`. `from ... import` also comes here for a name that it missed."""
    if _exists(path):
        return importlib.util.spec_from_loader(f"tilewright.{path}", Loader(path), is_package=True)
    if advice_for(path):
        raise ModuleNotFoundError(lacking(path))
    return None


class Loader(importlib.abc.Loader):
    def __init__(self, path: str) -> None:
        self.path = path

    def exec_module(self, module: ModuleType) -> None:
        if isinstance(own := _CONTENTS.get(self.path), str):
            sys.modules[module.__name__] = _own(own)
            return
        vars(module)["__getattr__"] = functools.partial(attribute, self.path)
        if self.path == "jit":
            module.__class__ = _JitModule


class _JitModule(ModuleType):
    """Importing it takes the place of the function of that name, so it does its work."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.jit(*args, **kwargs)
