"""Programs in the CuTe DSL. `test_cute.py` runs it under `tilewright check`."""

import cutlass
import pytest
import torch
from cutlass import cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.runtime import from_dlpack

from tilewright.sim.checked import FindingsError

THREADS = 64
OVERWRITE = "{\n.reg .b32 t;\nmov.u32 t, %tid.x;\nst.shared.b32 [$0], t;\n}"


@cute.kernel
def reverse(x: cute.Tensor, fault: cutlass.Constexpr):
    i, _, _ = cute.arch.thread_idx()
    row = cutlass.memory.SmemAllocator().allocate_tensor(cutlass.Float32, THREADS)
    row[i] = x[i]
    if cutlass.const_expr(fault != "no barrier"):
        cute.arch.barrier()
    x[i] = row[THREADS - 1 - i]
    if cutlass.const_expr(fault == "assembly"):
        address = (row.iterator + i).toint().ir_value()
        llvm.inline_asm(None, [address], OVERWRITE, "r", has_side_effects=True)


@cute.jit
def launch(x: cute.Tensor, fault: cutlass.Constexpr, blocks: cutlass.Int32):
    reverse(x, fault).launch(grid=[blocks, 1, 1], block=[THREADS, 1, 1])


@pytest.fixture(params=["directly", "compiled", "tvm-ffi"])
def run(request):
    def reversed_row(fault, blocks=1):
        x = torch.arange(THREADS, dtype=torch.float32, device="cuda")
        if request.param == "directly":
            launch(from_dlpack(x), fault, blocks)
        elif request.param == "compiled":
            cute.compile(launch, from_dlpack(x), fault, blocks)(from_dlpack(x), blocks)
        else:
            like = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (THREADS,))
            cute.compile(launch, like, fault, blocks, options="--enable-tvm-ffi")(x, blocks)
        return x.tolist()

    return reversed_row


def test_a_right_kernel_gives_its_result(run):
    assert run("") == list(range(THREADS))[::-1]


@pytest.mark.parametrize(
    ("fault", "line"), [("no barrier", r"row\[i\] = x\[i\]"), ("assembly", r"llvm\.inline_asm")]
)
def test_a_race_raises_with_its_python_line(run, fault, line):
    with pytest.raises(FindingsError, match=rf"cute_suite\.py:[\d:]+ {line}"):
        run(fault)


def test_an_empty_grid_is_refused(run):
    with pytest.raises(Exception, match="grid"):
        run("", blocks=0)


def test_the_card_says_how_many_clusters_fit():
    assert cutlass.utils.HardwareInfo().get_max_active_clusters(2) == 3
