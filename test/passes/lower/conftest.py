"""Lowers hand-written, scheduled IR and runs it in the simulator."""

import numpy as np
import pytest
from mlir import ir

from tilewright import sim
from tilewright.runtime import ptxas
from tilewright_ir import new_context
from tilewright_passes.launch import kernel_infos
from tilewright_passes.lower.to_threads import Lower
from tilewright_passes.ptx import emit_ptx


def _parameter(param, args, grid):
    if param.kind == "grid":
        return np.int32(grid[param.dim])
    value = args[param.argument]
    if param.kind == "tensor_map":
        return sim.TensorMap(value, param.box, param.swizzle_bytes)
    if param.kind == "size":
        return np.int64(value.shape[param.dim])
    if param.kind == "stride":
        return np.int64(value.strides[param.dim] // value.itemsize)
    return value


@pytest.fixture(scope="session")
def run_ir():
    """Returns the PTX. Neither ptxas nor the simulator may have anything to say about it."""

    def run_ir(text, *args, grid=(1,), target="sm_90a", assemble=True):
        with new_context():
            module = ir.Module.parse(f'module attributes {{tile.target = "{target}"}} {{{text}}}')
            Lower().run(module)
            (info,), ptx = kernel_infos(module), emit_ptx(module)
        if assemble:
            resources = ptxas.assemble(ptx, target).resources(info.symbol, 0)
            assert (resources.notes, resources.spill_bytes) == ((), 0)
        values = [_parameter(param, args, grid) for param in info.params]
        report = sim.run(ptx, values, grid=grid, block=info.threads, shared_bytes=info.shared_bytes)
        assert not report.findings, str(report)
        return ptx

    return run_ir
