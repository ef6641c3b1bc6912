"""PTX text: what is accepted, and where faults are reported."""

import contextlib
import random
import re

import numpy as np
import pytest

from tilewright import sim
from tilewright.errors import LaunchError

from .hardware import catalogue
from .kernels import kernel, run

STORE = "mad.wide.u32 d0, tid, 4, arg0; st.global.b32 [d0], r0;"


def result(body, **options):
    out = np.zeros(4, np.uint32)
    report = run(body + STORE, out, block=4, **options)
    assert not report.findings, str(report)
    return out.tolist()


@pytest.mark.parametrize(
    ("literal", "value"),
    [("0x1FU", 31), ("017", 15), ("0b101", 5), ("-1", 2**32 - 1), ("(1 << 4) + 2 * 3", 22)],
)
def test_literals(literal, value):
    assert result(f"mov.b32 r0, {literal};") == [value] * 4


def test_scopes_have_their_own_registers_and_labels():
    scope = "{ .reg .pred p0; setp.eq.u32 p0, tid, %d; @p0 bra skip; add.u32 r0, r0, 1; skip: }"
    body = f"mov.b32 r0, 0; setp.eq.u32 p0, tid, 3; {scope % 0} {{ }} {scope % 1}"
    assert result(body + "@p0 mov.b32 r0, 9;") == [1, 1, 2, 9]


def test_branch_tables():
    body = """table: .branchtargets a, b, a, c; mov.b32 r0, 0; brx.idx tid, table;
    a: add.u32 r0, r0, 1; b: add.u32 r0, r0, 10; c: add.u32 r0, r0, 100;"""
    assert result(body) == [111, 110, 111, 100]


def test_lanes_meet_again_after_a_loop_whose_exit_comes_first_in_the_text():
    body = """mov.b32 r1, 0; bra loop; done: activemask.b32 r0; bra end;
    loop: add.u32 r1, r1, 1; setp.gt.u32 p0, r1, tid; @p0 bra done; bra loop; end:"""
    assert result(body) == [15] * 4


def test_functions_with_register_parameters_and_initialized_variables():
    module = """.global .u32 table[2][2] = {{1, 2}, {3, 4}}; .const .u64 at = generic(table) + 4;
    .func (.reg .b32 y) twice(.reg .b32 x) { add.u32 y, x, x; ret; }"""
    body = (
        "ld.const.u64 d1, [at]; ld.u32 r1, [d1 + 4]; add.u32 r1, r1, tid; call (r0), twice, (r1);"
    )
    assert result(body, module=module) == [6, 8, 10, 12]


@pytest.mark.parametrize(
    ("declaration", "values"),
    [
        (".u32 q[2][2] = {{1}, {3, 4}}", [1, 0, 3, 4]),
        (".u32 q[][2] = {{1}, {3}}", [1, 0, 3, 0]),
        (".v2 .u32 q[2] = {{1}, {3, 4}}", [1, 0, 3, 4]),
        (".f32 q[4] = {1, 2, -2, 1}", [0x3F800000, 0x40000000, 0xC0000000, 0x3F800000]),
        (".align 4 .u16 q[8] = {1, 65538, 010, 3, 4 + 1, 6, 7}", [0x20001, 0x30008, 0x60005, 7]),
        (".f32 q[4] = {.5}", [0x3F000000, 0, 0, 0]),
        (".align 4 .u8 q[16] = {0xFF00(0x1234), 0xFF(1 + 2)}", [0x312, 0, 0, 0]),
        (".attribute(.managed) .align 4 .u32 q[4] = {7}", [7, 0, 0, 0]),
    ],
)
def test_initializers(declaration, values):
    body = "mov.u64 d1, q; mad.wide.u32 d1, tid, 4, d1; ld.global.u32 r0, [d1];"
    assert result(body, module=f".global {declaration};") == values


def test_a_pointer_given_byte_by_byte_at_the_end_of_a_long_chain():
    chain = "".join(f".global .u64 g{n + 1} = g{n};" for n in range(3000))
    masks = ", ".join(f"{0xFF << 8 * n:#x}(generic(g3000))" for n in range(8))
    module = f".global .u64 g0 = 9; {chain} .global .align 8 .u8 q[8] = {{{masks}}};"
    body = "ld.global.u64 d1, [q];" + "ld.u64 d1, [d1];" * 3000 + "ld.u32 r0, [d1];"
    assert result(body, module=module) == [9] * 4


def test_aliases_and_unused_textures():
    module = """.global .texref image; .func (.reg .b32 y) two() { mov.b32 y, 2; ret; }
    .func (.reg .b32 y) pair(); .alias pair, two;"""
    assert result("call (r0), pair;", module=module) == [2] * 4


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (".const .b8 q[65537];", "65,537 bytes of .const memory"),
        (".global .u64 q = nothing;", "`nothing`, which is not declared"),
        (".global .u8 q[2][1] = {{1, 2}};", "more than 1 values"),
        (".global .u8 q = 0xFF0(1);", "must select one byte"),
        (".global .u8 q; .func f() { ret; } .func f() { trap; }", "`f` is defined twice"),
        (".global .u8 q; .alias f, g;", "the function that it is for"),
        (".global .u8 q; .entry e(.param .b8 a[]) { ret; }", "needs one size"),
    ],
)
def test_bad_declarations(module, words):
    with pytest.raises(LaunchError, match=re.escape(words)):
        run("mov.u64 d0, q;", module=module)


@pytest.mark.parametrize("name", ["a\\000b", "."])
def test_a_source_that_is_no_file_is_named_without_its_text(name):
    assert ":7:1\n" in str(run(".loc 1 7 1\ntrap;", module=f'.file 1 "{name}"'))


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_text_as_an_editor_may_save_it(end):
    out = np.zeros(4, np.uint32)
    text = kernel("/* naïve\n comment */ mov.b32\tr0, tid; // déjà vu\n" + STORE, [out])
    assert sim.run(text.replace("\n", end).encode("utf-8-sig"), [out], grid=1, block=4).ok
    assert out.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("line", "column", "words"),
    [
        ("add.u32 r0, r1 r2;", 16, "expected `;`, found `r2`"),
        ("  add.u32 r0, r1;", 3, "an operand is missing"),
        ("add.u32 r0, r1, r2, r3;", 1, "too many operands"),
        ("add.u32 r0, r1, r999;", 1, "`r999` is not declared"),
        ("add.u64 d0, r1, r2;", 1, "r1 is too narrow"),
        ("add.u32 5, r1, r2;", 1, "not a declared register"),
        ("ld.v2.b32 {r0}, [d0];", 1, "expected 2 values"),
        ("bra nowhere;", 1, "no label `nowhere`"),
        ("x: x: ret;", 4, "defined twice"),
        ("mov.b32 r0, 0x1ffffffffffffffff;", 13, "at most 64 bits"),
        ("mov.b32 r0, 1 / 0;", 15, "cannot evaluate"),
        ("ret; /* open", 6, "never closed"),
        (".reg .b33 q;", 6, "expected a type"),
        (".local .b8 big[99999999999];", 12, "larger than"),
        (".local .b8 q[0 - 4];", 14, "expected a count"),
        (".local .align 3 .b8 q;", 15, "power of two"),
        (".local .align 0x10000000000 .b8 q;", 15, "power of two"),
        (".local .b8 q" + "[9]" * 100_000, 207, "nested more than 64"),
        ("add" + ".u32" * 100_000, 1, "at most 512 characters"),
        ("{" * 100_000, 65, "nested more than 64"),
        ("mov.b32 r0, " + "(" * 100_000, 77, "nested more than 64"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_malformed_ptx_gets_its_line_and_column(line, column, words):
    text = kernel(line)
    with pytest.raises(sim.PtxError, match=re.escape(words)) as caught:
        sim.run(text, [], grid=1, block=1)
    assert (caught.value.line, caught.value.column) == (text.split("\n").index(line) + 1, column)


@pytest.mark.parametrize("text", ["", "int main() {}", b"\x7fELF\xff\0", ".version 8.0", None])
def test_what_is_not_a_kernel_is_refused(text):
    with pytest.raises(LaunchError):
        sim.run(text, [], grid=1, block=1)


def damaged(text, rng):
    """The text with one word dropped, doubled or replaced by another of its words or a number."""
    words = re.split(r"([\w%:]+|\S)", text)
    at = rng.randrange(1, len(words), 2)
    number = str(rng.choice([0, 1, -1, 3, 64, 1000, 2**31, 2**63]))
    words[at] = rng.choice(["", f"{words[at]} {words[at]}", rng.choice(words[1::2]), number])
    return "".join(words)


@pytest.mark.parametrize("seed", range(4))
def test_damaged_kernels_give_an_error_or_a_report(seed):
    rng, outcomes = random.Random(seed), set()
    names = [name for name in catalogue.EXACT if name not in catalogue.scalar.FAMILIES]
    for _ in range(60):
        case = catalogue.EXACT[rng.choice(names)]()
        options = {"grid": case.grid, "block": case.block, "shared_bytes": case.shared_bytes}
        with contextlib.suppress(LaunchError):
            outcomes.add(sim.run(damaged(case.ptx, rng), case.args, step_limit=1000, **options).ok)
    assert False in outcomes


def test_a_shared_variable_of_cuda_has_its_source_name():
    body = ".shared .b32 _ZZ4raceE4tile; st.shared.b32 [_ZZ4raceE4tile], tid;"
    assert "byte 0 of tile " in str(run(body))


@pytest.mark.parametrize(
    "line",
    [
        "xor.f32 r0, r1, r2;",
        "shl.f64 d0, d1, 1;",
        "bfi.s64 d0, d1, d2, 1, 1;",
        "set.lt.f32.f16x2 r0, r1, r2;",
        "clz.pred r0, p0;",
        "dp4a.u32.s16 r0, r1, r2, r3;",
        "mapa.b8 r0, r1, 0;",
        "cvt.f32.f16x2 r0, r1;",
        "set.gt.f16x2.f32 r0, r1, r2;",
        "rsqrt.approx.rz.f64 d0, d1;",
        "max.xorsign.abs.f32 r0, r1, r2, r3;",
        "atom.global.inc.pred p0, [d0], p1;",
    ],
)
def test_an_instruction_on_a_type_that_it_does_not_take(line):
    (finding,) = run(line).findings
    assert (finding.kind, line.split()[0] in finding.message) == ("incomplete", True)


def test_a_proxy_fence_on_a_space_that_it_does_not_take():
    (finding,) = run("fence.proxy.async.local;").findings
    assert (finding.kind, "does not reach .local" in finding.message) == ("incomplete", True)


def test_only_the_kernel_that_runs_is_parsed():
    module = ".entry other() { add.u32 r0 r1; }"
    text = kernel("", module=module)
    assert sim.run(text, [], grid=1, block=1, entry="kernel").ok
    for _ in range(2):
        with pytest.raises(sim.PtxError, match="expected `;`, found `r1`"):
            sim.run(text, [], grid=1, block=1, entry="other")
