"""What the affine analysis claims of random index expressions, against all their values."""

import math
import random

import numpy as np
import pytest
from mlir import ir

from tilewright_ir import new_context
from tilewright_passes.analysis.affine import Bounds
from tilewright_passes.analysis.structure import walk

BY_VALUE = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
}
BY_CONSTANT = {
    "arith.muli": (np.multiply, (-3, 2, 64, 1103515245)),
    "arith.addi": (np.add, (-7, 1, 63)),
    "arith.floordivsi": (np.floor_divide, (-2, 2, 3, 64)),
    "tile.floormod": (np.mod, (-4, 2, 3, 6, 64)),
    "arith.ceildivsi": (lambda a, b: -(-a.astype(np.int64) // b), (2, 3, 64)),
    "arith.divui": (lambda a, b: a.astype(np.uint32) // b, (3, 4)),
    "arith.remui": (lambda a, b: a.astype(np.uint32) % b, (3, 5, 8)),
    "arith.shli": (np.left_shift, (1, 4)),
    "arith.shrsi": (np.right_shift, (1, 3)),
    "arith.andi": (np.bitwise_and, (-4, 1, 6)),
}


@pytest.mark.parametrize("seed", range(2))
def test_bounds_and_divisors_hold_for_every_thread_block_and_iteration(seed):
    choose = random.Random(seed).choice
    points = [(t, b, k) for t in range(32) for b in range(5) for k in range(b, 3 * b + 7, 2)]
    for _ in range(40):
        values = dict(zip(("%t", "%b", "%k"), np.array(points, np.int32).T, strict=True))
        lines = []
        for number in range(8):
            first, name = choose(list(values)[-4:]), choose([*BY_VALUE, *BY_CONSTANT])
            if name in BY_VALUE and (name not in BY_CONSTANT or choose((0, 1))):
                second = choose(list(values))
                result = BY_VALUE[name](values[first], values[second])
            else:
                function, constants = BY_CONSTANT[name]
                second, by = f"%c{number}", choose(constants)
                lines.append(f"{second} = arith.constant {by} : i32")
                result = function(values[first], by)
            lines.append(f"%v{number} = {name} {first}, {second} {{test.n = {number}}} : i32")
            values[f"%v{number}"] = result.astype(np.int32)
        text = "\n".join(lines)
        with new_context():
            module = ir.Module.parse(f"""
                tile.kernel @k() threads(32) grid(5) {{
                  %t = tile.thread_id
                  %b = tile.block_id 0
                  %two = arith.constant 2 : i32
                  %three = arith.constant 3 : i32
                  %seven = arith.constant 7 : i32
                  %thrice = arith.muli %b, %three : i32
                  %end = arith.addi %thrice, %seven : i32
                  scf.for %k = %b to %end step %two : i32 {{ {text} }}
                }}""")
            bounds = Bounds()
            found = [op for op in walk(module.body.operations[0]) if "test.n" in op.attributes]
            forms = {f"%v{n}": bounds.exact(op.result) for n, op in enumerate(found)}
            claims = [(form, values[name].astype(np.int64)) for name, form in forms.items()]
            (first, ours), (second, theirs) = choose(claims), choose(claims)
            for form, actual in [*claims, (first - second, ours - theirs)]:
                assert bounds.minimum(form) <= actual.min(), text
                assert bounds.maximum(form) >= actual.max(), text
                assert math.gcd(*actual.tolist()) % bounds.divisor(form) == 0, text
