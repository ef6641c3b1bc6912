"""Random control flow, under CPython and in a kernel. `TILEWRIGHT_TEST_PROGRAMS` sets how much."""

import os
import random
import runpy

import pytest

import tilewright.language as T

NAMES = "abc"


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.counters = 0

    def number(self, names):
        term = self.random.choice([*names, "x", str(self.random.randint(-2, 4))])
        chance = self.random.random()
        if chance < 0.65:
            return term
        if chance < 0.8:
            return f"({term} + {self.number(names)})"
        if chance < 0.93:
            return f"({term} * 3 - {self.number(names)}) % 11"
        return f"({term} if {self.condition(names)} else {self.number(names)})"

    def condition(self, names):
        test = f"{self.number(names)} {self.random.choice(['<', '==', '>='])} {self.number(names)}"
        join = self.random.choice([None, None, None, None, "and", "or not"])
        return f"{test} {join} {self.condition(names)}" if join else test

    def block(self, names, depth, in_loop):
        count = self.random.randint(1, 3)
        lines = [line for _ in range(count) for line in self.statement(names, depth, in_loop)]
        if depth and self.random.random() < 0.3:
            lines.append(self.random.choice(["return a - b", *["break", "continue"] * 2 * in_loop]))
        return [f"    {line}" for line in lines]

    def statement(self, names, depth, in_loop):
        kinds = ["assign", "assign", *["if", "else", "range", "tuple", "while"] * (depth < 3)]
        kind = self.random.choice(kinds)
        if kind == "assign":
            return [f"{self.random.choice(NAMES)} = {self.number(names)} % 50"]
        if kind in ("if", "else"):
            lines = [f"if {self.condition(names)}:", *self.block(names, depth + 1, in_loop)]
            return lines + (["else:", *self.block(names, depth + 1, in_loop)] * (kind == "else"))
        self.counters += 1
        k, trips = f"k{self.counters}", f"{self.number(names)} % 4"
        heads = {
            "range": [f"for {k} in range({trips}):"],
            "tuple": [f"for {k} in (1, 2):"],
            "while": [f"{k} = {trips}", f"while {k} > 0:", f"    {k} -= 1"],
        }
        return heads[kind] + self.block([*names, k], depth + 1, True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILEWRIGHT_TEST_PROGRAMS", "25"))))
def test_random_control_flow(launch, tmp_path, seed):
    body = "\n".join(Writer(seed).block(NAMES, 0, False))
    text = f"def f(x):\n    a, b, c = 0, 1, x\n{body}\n    return a + 50 * b + 2500 * c\n"
    (path := tmp_path / "program.py").write_text(text)
    function = runpy.run_path(str(path))["f"]
    inlined = T.macro(function)

    @T.prim_func
    def main(out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            me = T.get_thread_binding()
            out[me] = inlined(me - 8)

    assert launch(main, out_idx=0).tolist() == [function(x) for x in range(-8, 24)], text
