"""What TileLang's packages import and ask on the host."""

import importlib
import logging

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.compat import modules

_IN_PLAIN_MODULES = ("profiler.bench", "tvm.tirx.stmt_functor")
"""Only the switch makes packages of their parents, and its test imports these."""


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_90a")


@pytest.mark.parametrize("path", sorted(modules._CONTENTS.keys() - {"", *_IN_PLAIN_MODULES}))
def test_each_module_has_its_names(path):
    module = importlib.import_module(f"tilewright.{path}")
    assert all(getattr(module, name) is not None for name in getattr(module, "__all__", ()))


@pytest.mark.parametrize("target, version, has_tma", [("sm_89", "8.9", 0), ("sm_100a", "10.0", 1)])
def test_facts_follow_the_target(monkeypatch, target, version, has_tma):
    from tilewright.contrib import nvcc
    from tilewright.utils.target import determine_target

    monkeypatch.setenv("TILEWRIGHT_TARGET", target)
    found = determine_target(return_object=True)
    assert nvcc.get_target_compute_version(found) == version
    assert nvcc.have_tma(found) == has_tma and nvcc.have_fp8(version)
    assert nvcc.get_target_arch(version) == target.removeprefix("sm_") == found.attrs["arch"][3:]


def test_the_carver_proposes_tiles_that_fit():
    from tilewright.carver.arch import CUDA
    from tilewright.carver.template import MatmulTemplate

    card = CUDA("sm_89")
    hints = MatmulTemplate(M=4096, N=4096, K=1024).with_arch(card).recommend_hints(topk=5)
    assert len(hints) == 5
    assert all(sum(h.block) * h.rstep[0] * 2 * h.pipeline_stage <= 99 * 1024 for h in hints)


def test_a_key_with_no_effect_is_taken_by_name_and_by_value():
    key = tw.PassConfigKey.TL_DISABLE_DATA_RACE_CHECK
    assert key is tw.PassConfigKey("tl.disable_data_race_check")

    @tw.jit(pass_configs={key: True, "tl.enable_async_copy": True})
    def ones(size, unused=3):
        out = T.empty(size, T.int32)
        with T.Kernel(1):
            T.fill(out, 1)
        return out

    assert np.sum(ones(5).tolist()) == 5
    assert list(ones.signature.parameters) == ["size", "unused"]


def test_the_log_level():
    tw.set_log_level("error")
    assert logging.getLogger("tilewright").level == logging.ERROR
    tw.set_log_level(logging.NOTSET)


def test_kinds_of_expression():
    from tilewright.tvm import tirx

    assert isinstance(tirx.const(3, "int32"), tirx.IntImm)
    assert isinstance(T.dynamic("n"), tirx.Var) and isinstance(T.dynamic("n"), tirx.PrimExpr)
    assert not isinstance(3, tirx.PrimExpr) and not isinstance(T.float32(3), tirx.IntImm)


def test_a_hook_on_cuda_source_fails_the_kernels_that_it_may_be_meant_for(monkeypatch):
    from tilewright.compat import postproc
    from tilewright.runtime import kernel

    monkeypatch.setattr(kernel, "observers", hooks := [])
    monkeypatch.setattr(postproc, "observers", hooks)

    @T.prim_func
    def main(x: T.Tensor(1, "int32")):
        with T.Kernel(1):
            x[0] = T.call_intrin("float16", "tl.max_nan", T.float16(x[0]), T.float16(1))

    tw.register_cuda_postproc(eval("lambda code, target: code.replace('__syncthreads', '')"))
    assert [param.name for param in main.buffer_map] == ["x"] and tw.compile(main)
    for hook in (lambda code, target: code, eval("lambda code, target: '// ' + code")):
        hooks.clear()
        tw.register_cuda_postproc(hook)
        with pytest.raises(tw.CompileError, match="registers a hook that rewrites its CUDA"):
            tw.compile(main)


def test_pytorchs_types_have_our_names():
    from tilewright.language.dtypes import _TORCH_DTYPE_TO_STR, dtype

    assert dtype(_TORCH_DTYPE_TO_STR[pytest.importorskip("torch").bfloat16]) == "bfloat16"
