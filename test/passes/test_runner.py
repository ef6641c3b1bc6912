from dataclasses import dataclass

import pytest
from mlir import ir

from tilewright_ir import new_context
from tilewright_passes.base import InvalidIR, KernelPass, run_steps
from tilewright_passes.edit import set_attribute
from tilewright_passes.opt.main import main
from tilewright_passes.pipelines import PASSES

KERNEL = "tile.kernel @k() threads(32) grid(1) {}"
BLAME = "tile-misspell left invalid IR: 'tile.kernel' op has `tile.clutser`, which is not declared"


@dataclass(frozen=True)
class Misspell(KernelPass):
    name = "tile-misspell"

    def apply(self, kernel):
        set_attribute(kernel, "tile.clutser", 2)


def run(steps):
    with new_context():
        run_steps(ir.Module.parse(KERNEL), steps)


def test_in_tests_the_pass_that_breaks_the_ir_is_named():
    with pytest.raises(InvalidIR, match=BLAME):
        run([PASSES["tile-unroll"](), Misspell(), "cse"])


def test_elsewhere_our_passes_run_unverified(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_VERIFY")
    run([Misspell()])


def test_tile_opt_always_verifies(monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("TILEWRIGHT_VERIFY")
    monkeypatch.setitem(PASSES, Misspell.name, Misspell)
    (file := tmp_path / "k.mlir").write_text(KERNEL)
    assert main([str(file), "--tile-misspell"]) == 1
    assert f"k.mlir:1:1: error: {BLAME}" in capsys.readouterr().err
