"""Scalar code means what `arith` says, however much of it the linear forms absorb."""

import random

import ml_dtypes
import numpy as np
import pytest

from tilewright_ir.layout import blocked
from tilewright_passes.analysis.reductions import split_digits
from tilewright_passes.analysis.structure import Threads


def wrap(number):
    return (number + 2**31) % 2**32 - 2**31


def unsigned(number):
    return number % 2**32


def toward_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


ANY = {
    "arith.addi": lambda a, b: a + b,
    "arith.subi": lambda a, b: a - b,
    "arith.muli": lambda a, b: a * b,
    "arith.andi": lambda a, b: a & b,
    "arith.ori": lambda a, b: a | b,
    "arith.xori": lambda a, b: a ^ b,
    "arith.minsi": min,
    "arith.maxsi": max,
}
BY_CONSTANT = {
    "arith.floordivsi": lambda a, b: a // b,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "tile.floormod": lambda a, b: a % b,
    "arith.divsi": toward_zero,
    "arith.remsi": lambda a, b: a - toward_zero(a, b) * b,
    "arith.divui": lambda a, b: unsigned(a) // unsigned(b),
    "arith.remui": lambda a, b: unsigned(a) % unsigned(b),
}
SHIFTS = {
    "arith.shli": lambda a, b: a << b,
    "arith.shrsi": lambda a, b: a >> b,
    "arith.shrui": lambda a, b: unsigned(a) >> b,
}
ORDERS = {
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "slt": lambda a, b: a < b,
    "sle": lambda a, b: a <= b,
    "sgt": lambda a, b: a > b,
    "sge": lambda a, b: a >= b,
    "ult": lambda a, b: unsigned(a) < unsigned(b),
    "uge": lambda a, b: unsigned(a) >= unsigned(b),
}
CONSTANTS = [1, 2, 3, 4, 6, 7, 8, 16, 24, 31, 64, 100, 255, -1, -5, -8, 2**30, 2**31 - 1, -(2**31)]


@pytest.mark.parametrize("seed", [*range(10), 122, 239])
def test_random_integer_programs(run_ir, seed):
    rng, count, steps = random.Random(seed), 256, 60
    data = [rng.choice([*CONSTANTS, wrap(rng.getrandbits(32))]) for _ in range(count)]
    known, lines, expected = {"%i": list(range(count)), "%x": data}, [], []

    def define(text, column):
        name = f"%v{len(lines)}"
        lines.append(f"{name} = {text}")
        return name, [wrap(number) for number in column]

    def constant(choices):
        number = rng.choice(choices)
        return define(f"arith.constant {number} : i32", [number] * count)

    def operand():
        return rng.choice([("%i", known["%i"]), *known.items(), *list(known.items())[-3:] * 5])

    for step in range(steps):
        (a, left), table = operand(), rng.choice([ANY, ANY, ANY, BY_CONSTANT, SHIFTS, ORDERS])
        kind, function = rng.choice(list(table.items()))
        if table is BY_CONSTANT:
            b, right = constant([n for n in CONSTANTS if n != -1])
        elif table is SHIFTS:
            b, right = constant([0, 1, 2, 3, 5, 30, 31])
        else:
            b, right = operand() if rng.random() < 0.4 else constant(CONSTANTS)
        column = list(map(function, left, right))
        if table is ORDERS:
            flag, _ = define(f"arith.cmpi {kind}, {a}, {b} : i32", column)
            chosen = [x if c else i for c, x, i in zip(column, left, known["%i"], strict=True)]
            name, column = define(f"arith.select {flag}, {a}, %i : i32", chosen)
        else:
            name, column = define(f"{kind} {a}, {b} : i32", column)
        if len(set(column)) > 1:
            known[name] = column
        expected.append(column)
        lines.append(
            f"tile.store {name}, %out[{constant([step])[0]}, %i] : !tile.global<60x256xi32>"
        )
    body = "\n".join(lines)
    text = f"""
    tile.kernel @k(%in: !tile.global<256xi32> {{tile.aligned}},
                   %out: !tile.global<60x256xi32> {{tile.aligned}}) threads(32) grid(1) {{
      tile.parallel (%i) in [256] attributes {{layout = #tile.layout<{blocked((256,), 32, 4)}>}} {{
        %x = tile.load %in[%i] : !tile.global<256xi32>
        {body}
      }}
    }}"""
    out = np.zeros((steps, count), np.int32)
    run_ir(text, np.array(data, np.int32), out, assemble=False)
    np.testing.assert_array_equal(out, expected)


def elementwise(source, target, count, body, run=4):
    return f"""
    tile.kernel @k(%in: !tile.global<{count}x{source}> {{tile.aligned}},
                   %out: !tile.global<{count}x{target}> {{tile.aligned}}) threads(256) grid(1) {{
      tile.parallel (%i) in [{count}]
          attributes {{layout = #tile.layout<{blocked((count,), 256, run)}>}} {{
        %x = tile.load %in[%i] : !tile.global<{count}x{source}>
        {body}
        tile.store %y, %out[%i] : !tile.global<{count}x{target}>
      }}
    }}"""


FP8 = {"f8E4M3FN": ml_dtypes.float8_e4m3fn, "f8E5M2": ml_dtypes.float8_e5m2}


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("type", FP8)
def test_every_fp8_widens(run_ir, type, target):
    x, y = np.arange(256, dtype=np.uint8).view(FP8[type]), np.zeros(256, np.float32)
    run_ir(
        elementwise(type, "f32", 256, f"%y = arith.extf %x : {type} to f32"), x, y, target=target
    )
    np.testing.assert_array_equal(y, x.astype(np.float32))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("type", FP8)
def test_fp8_rounds_to_even_and_saturates(run_ir, type, target):
    halves = np.arange(65536, dtype=np.uint32) << 16
    x = np.concatenate([halves, halves + 1]).view(np.float32)
    y, most = np.zeros(len(x), FP8[type]), float(ml_dtypes.finfo(FP8[type]).max)
    body = f"%y = arith.truncf %x : f32 to {type}"
    run_ir(elementwise("f32", type, len(x), body), x, y, target=target)
    with np.errstate(invalid="ignore"):
        expected = np.clip(x, -most, most).astype(FP8[type])
    np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("convert", "source", "given", "expected"),
    [
        ("truncf", "f64", np.array([17, 17 + 1e-12, 19 - 1e-12, -1e300]), [16, 18, 18, -448]),
        ("truncf", "f16", np.array([17, 19, 0.5, -np.inf], np.float16), [16, 20, 0.5, -448]),
        ("sitofp", "i8", np.array([17, -19, 0, -128], np.int8), [16, -20, 0, -128]),
        ("uitofp", "i32", np.array([17, 19, 0, 2**32 - 1], np.uint32), [16, 20, 0, 448]),
    ],
)
def test_any_type_rounds_to_fp8_once(run_ir, convert, source, given, expected):
    y = np.zeros(4, FP8["f8E4M3FN"])
    body = f"%y = arith.{convert} %x : {source} to f8E4M3FN"
    run_ir(elementwise(source, "f8E4M3FN", 4, body), given, y)
    assert y.astype(np.float32).tolist() == expected


@pytest.mark.parametrize("flags", ["", "fastmath<afn>"])
@pytest.mark.parametrize(
    ("type", "dtype", "tolerance"),
    [("f32", np.float32, 1e-3), ("f64", np.float64, 1e-12), ("bf16", ml_dtypes.bfloat16, 0.1)],
)
def test_functions(run_ir, flags, type, dtype, tolerance):
    functions = {
        "exp": np.exp,
        "sqrt": np.sqrt,
        "log": np.log,
        "exp2": np.exp2,
        "sin": np.sin,
        "tanh": np.tanh,
        "rsqrt": lambda x: x**-0.5,
        "log2": np.log2,
        "cos": np.cos,
    }
    x, y = np.linspace(1, 2, 512).astype(dtype), np.zeros(512, dtype)
    expected, lines, last = x.astype(np.float64), [], "%x"
    for name, function in functions.items():
        lines.append(f"%{name} = math.{name} {last} {flags} : {type}")
        expected, last = function(expected), f"%{name}"
    lines.append(f"%y = arith.divf {last}, %x {flags} : {type}")
    run_ir(elementwise(type, type, 512, "\n".join(lines)), x, y, target="sm_80")
    np.testing.assert_allclose(y.astype(np.float64), expected / x.astype(np.float64), tolerance)


def test_points_that_part_ways(run_ir):
    """Each point counts the steps of its own Collatz sequence, and odd ones add a counted loop."""
    body = """
        %c0 = arith.constant 0 : i32
        %c1 = arith.constant 1 : i32
        %c3 = arith.constant 3 : i32
        %end:2 = scf.while (%n = %x, %steps = %c0) : (i32, i32) -> (i32, i32) {
          %more = arith.cmpi ne, %n, %c1 : i32
          scf.condition(%more) %n, %steps : i32, i32
        } do {
        ^bb0(%n: i32, %steps: i32):
          %odd = arith.trunci %n : i32 to i1
          %triple = arith.muli %n, %c3 : i32
          %up = arith.addi %triple, %c1 : i32
          %down = arith.shrsi %n, %c1 : i32
          %next = arith.select %odd, %up, %down : i32
          %count = arith.addi %steps, %c1 : i32
          scf.yield %next, %count : i32, i32
        }
        %odd = arith.trunci %x : i32 to i1
        %y = scf.if %odd -> i32 {
          %sum = scf.for %k = %c0 to %x step %c1 iter_args(%s = %end#1) -> i32 : i32 {
            %t = arith.addi %s, %k : i32
            scf.yield %t : i32
          }
          scf.yield %sum : i32
        } else {
          scf.yield %end#1 : i32
        }"""

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    x, y = np.arange(700, dtype=np.int32) % 12 + 1, np.zeros(700, np.int32)
    run_ir(elementwise("i32", "i32", 700, body), x, y)
    assert y.tolist() == [steps(n) + n % 2 * sum(range(n)) for n in x.tolist()]


@pytest.mark.parametrize(
    ("kind", "type", "dtype", "combine"),
    [
        ("add", "i32", np.int32, np.add),
        ("add", "f16", np.float16, np.add),
        ("add", "i16", np.int16, np.add),
        ("max", "f32", np.float32, np.maximum),
        ("min", "bf16", ml_dtypes.bfloat16, np.minimum),
        ("xor", "i64", np.int64, np.bitwise_xor),
    ],
)
@pytest.mark.parametrize("order", ["", '{order = "acq_rel"}'])
def test_atomics_of_points_that_meet(run_ir, kind, type, dtype, combine, order):
    text = f"""
    tile.kernel @k(%in: !tile.global<100x{type}>, %out: !tile.global<4x{type}> {{tile.aligned}})
        threads(32) grid(1) {{
      %c5 = arith.constant 5 : i32
      tile.parallel (%i) in [100] attributes {{layout = #tile.layout<{blocked((100,), 32, 2)}>}} {{
        %x = tile.load %in[%i] : !tile.global<100x{type}>
        %j = tile.floormod %i, %c5 : i32
        %old = tile.atomic "{kind}" %out[%j], %x {order} : !tile.global<4x{type}>, {type}
      }}
    }}"""
    x, y = np.random.default_rng(0).integers(-9, 9, 100).astype(dtype), np.ones(4, dtype)
    run_ir(text, x, y)
    np.testing.assert_array_equal(y, combine(combine.reduce(x.reshape(20, 5))[:4], dtype(1)))


@pytest.mark.parametrize(
    ("type", "dtype", "combine"),
    [
        ("f32", np.float32, "addf"),
        ("f16", np.float16, "addf"),
        ("i64", np.int64, "addi"),
        ("i8", np.int8, "addi"),
    ],
)
@pytest.mark.parametrize(
    ("shape", "first", "last"), [((5, 61), 0, 64), ((3, 100), 32, 64), ((6, 11), 8, 56)]
)
def test_reductions_skip_padding(run_ir, type, dtype, combine, shape, first, last):
    layout = blocked(shape, last - first, 1)
    split = split_digits(layout, 1, Threads(first, last))
    box, parts = f"{shape[0]}x{shape[1]}x{type}", f"{shape[0]}x{split.groups}x{type}"
    tile = f"tensor<{box}, #tile.layout<{layout}>>"
    result = f"tensor<{parts}, #tile.layout<{split.partial_layout}>>"
    one, zero = ("1", "0") if type[0] == "i" else ("1.0", "0.0")
    text = f"""
    tile.kernel @k(%in: !tile.global<{box}> {{tile.fill = {one} : {type}}},
                   %out: !tile.global<{parts}>)
        threads(64) grid(1) {{
      %zero = arith.constant {zero} : {type}
      tile.role {first} to {last} {{
        %x = tile.read %in : !tile.global<{box}> -> {tile}
        %y = tile.reduce %x from %zero axis 1 : {tile} from {type} -> {result} {{
        ^bb0(%a: {type}, %b: {type}):
          %c = arith.{combine} %a, %b : {type}
          tile.yield %c : {type}
        }}
        tile.write %y to %out : {result}, !tile.global<{parts}>
      }}
    }}"""
    x = np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)
    y = np.zeros((shape[0], split.groups), dtype)
    run_ir(text, x, y)
    np.testing.assert_array_equal(y.sum(axis=1), x.sum(axis=1))
