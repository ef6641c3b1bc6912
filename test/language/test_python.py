"""Each function runs under CPython and as a macro in a kernel, and the two must agree."""

import itertools
import runpy

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def floor_division(x, y):
    return x // -2 + 100 * (x % 5) + (10_000 * (x // y) + x % y if y else 7)


@program
def chained_comparisons(x, y):
    return (-3 < x < 4) + 2 * (x <= y < 3 != x) + 4 * (x in (1, 2, y)) + 8 * (y not in [0, 5])


@program
def boolean_operators_give_operands(x, y):
    return (x and y) + 100 * (x or y) + 10_000 * (not x) + (y != 0 and x // y > 1)


@program
def shifts_and_bits(x, y):
    return (x << 3 | y & 7) ^ ~x + (x >> abs(y) * 6) + (x**3 - 2 ** abs(y))


@program
def builtins(x, y):
    low, high = min(x, y, 3), max([x, y])
    whole, rest = divmod(x, 3)
    return low + 10 * high + whole * rest + sum(x * k for k in (1, 2)) + int(x / 2) + round(y / 2)


@program
def assignment_under_if(x, y):
    a = 1
    if x > y:
        a, b = x, 2
    elif x == y:
        b = y * 3
    else:
        a += y
        b = a * a
    return a * 100 + b


@program
def loop_carries_variables(x, y):
    a, b = 0, 1
    for _ in range(x):
        a, b = b, a + b + y
    return a


@program
def loop_widens_a_variable(x, y):
    total = 0
    for k in range(x, y):
        total += k * 0.5
    return total


@program
def value_shifts_through_variables(x, y):
    a = b = c = 0
    for k in range(x):
        a, b, c = b, c, k + y
    return a


@program
def loops_with_any_step(x, y):
    total = 0
    for k in range(x, y, -2):
        total = total * 3 + k
    if y != 0:
        for k in range(-x, x, y):
            total += k + 1
    for k in reversed(range(y, x, 3)):
        total = total * 2 - k
    return total


@program
def last_values_outlive_the_loop(x, y):
    seen = -1
    for k in range(x):
        seen = k * y
    for j in range(3):
        last = j + x
    return seen + last + j


@program
def collatz(x, y):
    n, steps = abs(x * y) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@program
def break_and_continue(x, y):
    total = 0
    for k in range(1_000_000_000):
        if k % 3 == 1:
            continue
        if k > x:
            break
        for j in range(k):
            if j == y:
                break
            total += j
        total += 100
    return total


@program
def endless_while(x, y):
    k = 0
    while True:
        k += 1
        if k * k > x + y:
            break
    return k


@program
def jumps_in_a_python_loop(x, y):
    total = 0
    for weight in (1, 10, 100, 1000):
        if weight == y:
            continue
        if weight > x * 20:
            break
        total += weight
    return total


@program
def early_returns(x, y):
    if x < -5:
        return -1
    for k in range(6):
        for j in range(k):
            if k * j == x:
                return k * 10 + j
    if y > 0:
        return y
    return 0.5


@program
def name_defined_past_a_continue(x, y):
    total = 0
    for k in range(4):
        if k == x:
            continue
        else:
            step = k * y
        total += step
    return total


@program
def python_containers_unroll_their_loops(x, y):
    weights, terms = [3, 1, 4, 1], []
    for k in range(4):
        terms.append(weights[k] * x + k * y)
    table = {name: -term for name, term in zip("abcd", terms, strict=True)}
    first, *others = terms
    return table["c"] + first * others[-1]


@program
def while_settles_at_compile_time(x, y):
    size = 1
    while size < 5:
        size *= 2
    return sum([x + k * y for k in (1,) * size])


@program
def nested_functions(x, y):
    def ordered(a, b=0):
        if a < b:
            return a, b
        return b, a

    low, high = ordered(x, b=y)
    return (lambda scale: low * scale + high + ordered(y)[0])(100)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_means_what_python_means(launch, function):
    pairs = np.array(list(itertools.product(range(-8, 16), range(-5, 11))), np.int32)
    inlined, size = T.macro(function), len(pairs)

    @T.prim_func
    def main(xs: T.Tensor((size, 2), "int32"), out: T.Tensor(size, "float64")):
        with T.Kernel(1, threads=size):
            me = T.get_thread_binding()
            out[me] = inlined(xs[me, 0], xs[me, 1])

    got = launch(main, pairs, out_idx=1)
    np.testing.assert_array_equal(got, [function(x, y) for x, y in pairs.tolist()])


def test_constants_stay_constant_in_loops(launch):
    doubled = False

    @T.prim_func
    def main(out: T.Tensor((3, 32), "int32"), rows: T.int32):
        with T.Kernel(1, threads=32):
            width = 16
            for row in T.serial(rows):
                if doubled:
                    width *= 2
                tile = T.alloc_fragment(width * 2, "int32")
                T.fill(tile, row)
                T.copy(tile, out[row, :])

    launch(main, out := np.full((3, 32), 9, np.int32), 2)
    assert out[:, 0].tolist() == [0, 1, 9]


def test_swapping_buffers_unrolls_the_loop(launch):
    @T.prim_func
    def main(x: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            old, new = T.alloc_shared(32, "int32"), T.alloc_shared(32, "int32")
            T.copy(x, old)
            for _ in range(3):
                for i in T.Parallel(32):
                    new[i] = old[(i + 1) % 32]
                old, new = new, old
            T.copy(old, x)

    launch(main, x := np.arange(32, dtype=np.int32))
    np.testing.assert_array_equal(x, np.roll(np.arange(32), -3))


def test_variables_keep_their_type_and_pass_by_reference(launch):
    @T.macro
    def bump(by_value, by_reference: T.Ref):
        by_value += 100
        by_reference += 1

    @T.prim_func
    def main(out: T.Tensor(4, "float32")):
        with T.Kernel(1, threads=1):
            count = T.alloc_var("int32", init=5)
            other = T.alloc_var("int8")
            before = count
            count = 7.9
            bump(other, count)
            other[0] += 130
            out[0], out[1], out[2], out[3] = before, count, other, 0
            bump(count, out[3])

    assert launch(main, out_idx=0).tolist() == [5, 8, -126, 1]


def test_return_and_loop_break_end_only_their_thread(launch):
    @T.prim_func
    def main(out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            me = T.get_thread_binding()
            if me >= 40:
                return
            for k in T.serial(100):
                if k == me:
                    T.loop_break()
                out[me] += 1

    launch(main, out := np.zeros(64, np.int32))
    assert out.tolist() == [*range(40), *[0] * 24]


def test_the_side_not_taken_reads_nothing(launch):
    @T.prim_func
    def main(x: T.Tensor(32, "int32"), out: T.Tensor((2, 64), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared(32, "int32")
            T.copy(x, tile)
            for i in T.Parallel(64):
                out[0, i] = T.if_then_else(i < 32, tile[i], -1)
                out[1, i] = i < 32 and tile[i] > 9

    out = launch(main, np.arange(32, dtype=np.int32), out_idx=1)
    assert out.tolist() == [[*range(32), *[-1] * 32], [0] * 10 + [1] * 22 + [0] * 32]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.replace("# note", "# coding: latin-1").encode("latin-1"),
    ],
    ids=["plain", "bom-crlf", "tabs", "latin-1"],
)
def test_files_as_editors_save_them(launch, tmp_path, encode):
    text = """# note
from __future__ import annotations
import tilewright.language as T
def make(size):
    @T.prim_func
    def größe(résultat: T.Tensor(size, "int32")):
        with T.Kernel(1, threads=32):
            for é in T.Parallel(8):  # ¿sí?
                résultat[é] = len("ñ") + é + extra
    return größe
"""
    (path := tmp_path / "kernel é.py").write_bytes(encode(text))
    names = {"extra": 1}
    exec(compile(path.read_bytes(), str(path), "exec"), names)
    assert launch(names["make"](8), out_idx=0).tolist() == list(range(2, 10))
    del names["extra"]
    with pytest.raises(tw.CompileError) as error:
        names["make"](8)
    _, line, carets = str(error.value).splitlines()
    assert (carets.index("^"), carets.strip()) == (line.index("extra"), "^^^^^")


def test_names_are_free_again_in_the_next_kernel(launch):
    @T.prim_func
    def main(out: T.Tensor(4, "int32"), n: T.int32):
        with T.Kernel(1, threads=1) as block:
            at = block * 2
            out[at] = 1
        with T.Kernel(1, threads=1):
            for k in T.serial(n):
                at = k + 1
                out[at] = 2

    assert launch(main, 3, out_idx=0).tolist() == [1, 2, 2, 2]


def test_many_loops_unroll_in_one_walk(launch, tmp_path, capsys):
    loops = "    for k in range(2):\n        total = total + table[k] * x\n" * 100
    (path := tmp_path / "many.py").write_text(
        f"def f(x):\n    print('walk')\n    total = 0\n{loops}    return total\n"
    )
    names = {"table": np.array([2, 3])}
    inlined = T.macro(runpy.run_path(str(path), names)["f"])

    @T.prim_func
    def main(out: T.Tensor(1, "int32"), x: T.int32):
        with T.Kernel(1, threads=1):
            out[0] = inlined(x)

    assert launch(main, 7, out_idx=0)[0] == 3500
    assert capsys.readouterr().out == "walk\n"


def test_python_containers_keep_their_meaning(launch):
    @T.prim_func
    def main(n: T.int32, out: T.Tensor(7, "int32")):
        with T.Kernel(1, threads=1):
            held = items, names, table, array = [1, 2], {1}, {}, np.zeros(1, int)
            items *= 2
            names |= {2, 3}
            table |= {(1, 0): 5}
            array += 7
            out[0], out[1], out[2] = len(held[0]), len(held[1]), held[3][0]
            out[3] = 0
            for k in range(3):
                out[3] += held[2].get((k, 0), 10)
            out[4], out[5], out[6] = n in range(10**9), n in range(8, 0, -2), n in range(9, 0, -3)

    assert launch(main, 3, out_idx=1).tolist() == [4, 3, 7, 25, 1, 0, 1]
