"""Which of upstream's wgmma ops become one piece of inline PTX."""

import pytest
from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright_ir import new_context
from tilewright_passes.analysis.structure import walk
from tilewright_passes.lower.wgmma_chains import join_chains

SUMS = "!llvm.struct<(f32, f32, f32, f32)>"


def wgmma(result, start, *, a="%a", keep="one", scale="one", type="f16", layout="col"):
    return (
        f"{result} = nvvm.wgmma.mma_async {a}, %b, {start}, #nvvm.shape<m = 64, n = 8, k = 16>, "
        f"D [<f32>, <{keep}>], A [<{type}>, <{scale}>, <row>], B [<{type}>, <one>, <{layout}>] "
        f": {SUMS} -> {SUMS}"
    )


def joined(*lines):
    """The lines of each `asm`, and how many of upstream's ops are left."""
    head = f"llvm.func @k(%a: i64, %b: i64, %start: {SUMS}) -> {SUMS} {{"
    with new_context():
        module = ir.Module.parse("\n".join([head, *lines, f"llvm.return %end : {SUMS}", "}"]))
        join_chains(module)
        assert module.operation.verify()
        root = module.operation.opview
        texts = [op.asm_string.value.split("\n\t") for op in walk(root, llvm.InlineAsmOp)]
        return texts, len(walk(root, nvvm.WgmmaMmaAsyncOp))


def test_a_chain_names_its_accumulator_and_each_descriptor_once():
    found = joined(
        wgmma("%first", "%start", keep="zero", layout="row"),
        "%next = llvm.add %a, %b : i64",
        wgmma("%end", "%first", a="%next", layout="row"),
    )
    start = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {$0, $1, $2, $3}"
    assert found == ([[f"{start}, $8, $9, 0, 1, 1, 0, 1;", f"{start}, $10, $9, 1, 1, 1, 0, 1;"]], 0)


@pytest.mark.parametrize(
    "rest",
    [
        ["nvvm.wgmma.commit.group.sync.aligned", wgmma("%end", "%first")],
        [f"%read = llvm.extractvalue %first[0] : {SUMS}", wgmma("%end", "%first")],
        [wgmma("%other", "%start"), wgmma("%end", "%first")],
        [wgmma("%end", "%first", type="bf16")],
        [wgmma("%end", "%first", scale="neg")],
    ],
    ids=["commit", "read", "another accumulator", "another type", "negated"],
)
def test_what_ends_a_chain(rest):
    lines = wgmma("%first", "%start"), *rest
    assert joined(*lines) == ([], sum("mma_async" in line for line in lines))
