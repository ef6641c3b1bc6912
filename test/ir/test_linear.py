"""Linear forms on their own, and the trend of a kernel's values along the grid."""

import gc
import weakref

import pytest
from mlir import ir

from tilewright_ir import new_context
from tilewright_ir.linear import Int, Range, Relations
from tilewright_passes.analysis.affine import Bounds
from tilewright_passes.analysis.neighbours import Differences
from tilewright_passes.analysis.structure import walk


def test_equal_sums_are_one_object():
    a, b = Int.unknown("a"), Int.unknown("b")
    assert ((a * 2 + b) - a).sum is (b + a).sum
    assert (a + b + 3 - a - b) == Int(3)
    assert (a * 4 - b + 1).terms == {"a": 4, "b": -1}


def test_relations_prove_what_ranges_cannot():
    row, column = Int.unknown("row", 32, Range(0, 99)), Int.unknown("column", 32, Range(0, 63))
    step = Int.unknown("step", 32, Range(0, 99), Relations(upper=(row,)))
    room = (row + 1) * 64 - (step * 64 + column)
    assert room.low < 0
    assert room.minimum() == 1


def test_a_range_that_does_not_fit_keeps_only_its_powers_of_two():
    assert Int.unknown("x", 8, Range(0, 1200, 12)).range == Range(-128, 124, 4)


def test_an_old_atom_keeps_no_newer_one_alive():
    old, new = Int.unknown("old"), Int.unknown("new")
    (old + new * 2 - old * 3).minimum()
    atom = weakref.ref(new.sum.terms[0][0])
    del new
    gc.collect()
    assert atom() is None


@pytest.mark.parametrize(
    ("last", "trend"),
    [
        ("arith.addi %x, %n", 1),
        ("arith.subi %n, %x", -1),
        ("arith.minsi %half, %n", 1),
        ("arith.floordivsi %shifted, %two", 1),
        ("arith.muli %x, %y", 1),
        ("arith.addi %y, %by_y", 0),
        ("arith.addi %x, %by_y", 1),
        ("arith.subi %x, %x", 0),
        ("arith.addi %y, %by_x", None),
        ("tile.floormod %x, %two", None),
        ("arith.maxsi %x, %down", None),
    ],
)
def test_the_trend_along_an_axis(last, trend):
    with new_context():
        module = ir.Module.parse(f"""
            tile.kernel @k(%table: !tile.global<64xi32>, %n: i32) threads(32) grid(64, 64) {{
              %x = tile.block_id 0
              %y = tile.block_id 1
              %two = arith.constant 2 : i32
              %half = arith.ceildivsi %x, %two : i32
              %shifted = arith.addi %x, %n : i32
              %down = arith.subi %y, %x : i32
              %by_x = tile.load %table[%x] : !tile.global<64xi32>
              %by_y = tile.load %table[%y] : !tile.global<64xi32>
              %last = {last} : i32
            }}""")
        kernel, bounds = module.body.operations[0], Bounds()
        form = bounds.form(walk(kernel)[-1].result)
        assert Differences(walk(kernel)[1:], 0).trend_of(form) == trend
