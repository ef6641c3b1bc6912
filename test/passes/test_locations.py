"""Source locations are for messages. None steers code generation."""

import runpy
from pathlib import Path

import pytest
from mlir import ir

import tilewright as tw
from tilewright_ir import new_context
from tilewright_passes.base import run_steps
from tilewright_passes.pipelines import STAGES
from tilewright_passes.ptx import emit_ptx

EDITS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "edits.py"))["EDITS"]
STEPS = [step for stage in STAGES.values() for step in stage]


def ptx_of(source, steps):
    with new_context(), ir.Location.unknown():
        module = ir.Module.parse(source)
        run_steps(module, [*steps, "strip-debuginfo"])
        return emit_ptx(module)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("gemm", "sm_90a"),
        ("gemm: two loops in turn", "sm_100a"),
        ("gemm: output through shared memory", "sm_80"),
        ("attention", "sm_90a"),
        ("attention", "sm_100a"),
    ],
)
@pytest.mark.slow(after=2)
def test_a_kernel_without_locations_gives_the_same_ptx(name, target):
    sizes = (4096, 4096, 4096) if name.startswith("gemm") else (32, 4096)
    kernel = tw.compile(EDITS[name].build(*sizes), target=target)
    source = kernel.variants[0].mlir("source", locations=True)
    assert "edits.py" in source
    assert ptx_of(source, ["strip-debuginfo", *STEPS]) == ptx_of(source, STEPS)
