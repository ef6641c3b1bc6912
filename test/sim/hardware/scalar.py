"""Every form of the instructions that work on registers alone."""

import itertools
import re

import numpy as np

from .case import Case
from .operands import COUNT, bits_of, canonical, operand


def expand(pattern):
    """Each spelling of a pattern with alternatives, such as `add.<rn|rz>.f32`."""
    parts = [
        part.split("|") if i % 2 else [part] for i, part in enumerate(re.split("[<>]", pattern))
    ]
    return ["".join(choice) for choice in itertools.product(*parts)]


_INTS, _BITS, _ROUND = "<s|u><16|32|64>", "b<16|32|64>", ".<rn|rz|rm|rp>"
_HALVES = "<f16|f16x2|bf16|bf16x2>"
_FLOAT_TESTS = "<eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan>"

# Each line has an instruction and the types of its result and sources. `T` is the last type in the
# opcode, `U` the one before, and `W` twice as wide as `T`. The operands are `z, a, b, c, e`.
FAMILIES = {
    "integer": [
        (f"<add|sub|min|max|div|rem|mul.lo|mul.hi>.{_INTS}", "T T T"),
        ("<add.sat|sub.sat|min.relu|max.relu>.s32", "T T T"),
        ("<add|min|max>.<s|u>16x2", "b32 b32 b32"),
        (f"<mad.lo|mad.hi|sad>.{_INTS}", "T T T T"),
        ("mul.wide.<s|u><16|32>", "W T T"),
        ("mad.wide.<s|u><16|32>", "W T T W"),
        ("mul24.<lo|hi>.<s|u>32", "T T T"),
        ("<mad24.lo|mad24.hi|mad.hi.sat>.s32", "T T T T"),
        ("<abs|neg>.s<16|32|64>", "T T"),
        ("<dp4a|dp2a.lo|dp2a.hi>.<s|u>32.<s|u>32", "b32 b32 b32 b32"),
        ("add.cc.u32 z, a, b; addc.cc.u32 z, c, e; addc.u32 z, z, z;", "u32 u32 u32 u32 u32"),
        ("sub.cc.u64 z, a, b; subc.cc.u64 z, c, e; subc.u64 z, z, a;", "u64 u64 u64 u64 u64"),
        ("mad.lo.cc.u32 z, a, b, c; madc.hi.u32 z, a, b, e;", "u32 u32 u32 u32 u32"),
    ],
    "bits": [
        (f"<and|or|xor>.{_BITS}", "T T T"),
        ("<and|or|xor>.pred", "T T T"),
        (f"<not|cnot>.{_BITS}", "T T"),
        ("<shl.b|shr.u|shr.s><16|32|64>", "T T count"),
        ("shf.<l|r>.<clamp|wrap>.b32", "T T T count"),
        ("<popc|clz>.b<32|64>", "u32 T"),
        ("bfind<|.shiftamt>.<s|u><32|64>", "u32 T"),
        ("brev.b<32|64>", "T T"),
        ("bfe.<s|u><32|64>", "T T count count"),
        ("bfi.b<32|64>", "T T T count count"),
        ("szext.<clamp|wrap>.<s|u>32", "T T count"),
        ("bmsk.<clamp|wrap>.b32", "T count count"),
        ("prmt.b32<|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16>", "b32 b32 b32 b32"),
        ("lop3.b32 z, a, b, c, <0x1a|0x96|0xe8>;", "b32 b32 b32 b32"),
        ("mov.b64 z, {b, a};", "b64 b32 b32"),
        ("mov.b32 {_, z}, a;", "b16 b32"),
    ],
    "float": [
        (f"<add|sub|mul|div>{_ROUND}<.f32|.ftz.f32|.f64>", "T T T"),
        (f"fma{_ROUND}<.f32|.ftz.f32|.sat.f32|.f64>", "T T T T"),
        (f"<rcp|sqrt>{_ROUND}<.f32|.ftz.f32|.f64>", "T T"),
        ("<abs|neg><.f32|.ftz.f32|.f64>", "T T"),
        ("<min|max><.f32|.ftz.f32|.NaN.f32|.xorsign.abs.f32|.f64>", "T T T"),
        ("<add.rn.sat.f32|copysign.f32|copysign.f64>", "T T T"),
        ("testp.<finite|infinite|number|notanumber|normal|subnormal>.f<32|64>", "pred T"),
    ],
    "half": [
        (f"<add.rn|sub.rn|mul.rn|min|max|max.NaN>.{_HALVES}", "T T T"),
        ("<add.rn|mul.rn>.<ftz|sat>.f16<|x2>", "T T T"),
        (f"fma.rn<|.relu>.{_HALVES}", "T T T T"),
        (f"<abs|neg>.{_HALVES}", "T T"),
    ],
    "compare": [
        (f"setp.<eq|ne|lt|le|gt|ge>.{_INTS}", "pred T T"),
        (f"setp.{_FLOAT_TESTS}.<f16|bf16|f32|ftz.f32|f64>", "pred T T"),
        ("setp.lt.<and|or|xor>.s32 z, a, b, !c;", "pred s32 s32 pred"),
        ("setp.ltu.f16x2 p1|z, a, b;", "pred f16x2 f16x2"),
        ("setp.ge.and.f32 p1|z, a, b, c;", "pred f32 f32 pred"),
        ("set.lt.<u32|f32>.<s32|f32|f64>", "U T T"),
        ("set.gt.<u32|f16x2>.f16x2", "b32 T T"),
        (f"selp.{_BITS}", "T T T pred"),
        ("slct.b32.<s32|f32>", "U U U T"),
    ],
    "convert": [
        ("cvt.<s|u><8|16|32|64>.<s|u><8|16|32|64>", "U T"),
        ("cvt.sat.<s8|u8|s16|u16>.<s32|u32|s64>", "U T"),
        ("cvt.sat.<u32.s32|s32.u32|u64.s64|s32.s64>", "U T"),
        (f"cvt{_ROUND}.<f16|bf16|f32|f64>.<s16|s32|u32|s64|u64>", "U T"),
        ("cvt.<rni|rzi|rmi|rpi>.<s16|u16|s32|u32|s64|u64>.<f16|bf16|f32|f64>", "U T"),
        ("cvt.rzi.<s8|u8>.<f16|f32|f64>", "U T"),
        ("cvt.<rni|rzi|rmi|rpi>.<f16.f16|bf16.bf16|f32.f32|ftz.f32.f32|f64.f64>", "U T"),
        (f"cvt{_ROUND}.<f16.f32|f16.f64|bf16.f32|bf16.f64|f32.f64|ftz.f32.f64>", "U T"),
        ("cvt.<f32.f16|f32.bf16|f64.f16|f64.bf16|f64.f32|ftz.f64.f32|sat.f32.f32>", "U T"),
        ("cvt.rn.<f16.bf16|bf16.f16>", "U T"),
        ("cvt.<rn|rz><|.relu|.satfinite>.<f16x2|bf16x2>.f32", "U T T"),
        ("cvt.rn.<relu|satfinite>.<f16|bf16>.f32", "U T"),
        ("cvt.<rna|rna.satfinite|rn|rz>.tf32.f32", "U T"),
        ("cvt.rn.satfinite<|.relu>.<e4m3x2|e5m2x2>.f32", "U T T"),
        ("cvt.rn.satfinite.<e4m3x2|e5m2x2>.f16x2", "U T"),
        ("cvt.rn.f16x2.<e4m3x2|e5m2x2>", "U T"),
        ("cvt.pack.sat.<u16|s16>.s32", "b32 T T"),
        ("cvt.pack.sat.<u8|s8|u4|s4>.s32.b32", "b32 U U T"),
    ],
    "warp": [
        (
            "shfl.sync.<up|down|bfly|idx>.b32 z, a, b, <0|31|0x1800|0x181f|0x1007>, -1;",
            "b32 b32 count",
        ),
        ("shfl.sync.<up|down|bfly|idx>.b32 r1|z, a, 5, <0x1000|0x101f>, -1;", "pred b32"),
        ("vote.sync.ballot.b32 z, <a|!a>, -1;", "b32 pred"),
        ("setp.gt.u32 p1, a, 1; vote.sync.<all|any|uni>.pred z, p1, -1;", "pred count"),
        ("match.<any|all>.sync.b32 z, a, -1;", "b32 b32"),
        ("match.any.sync.b64 z, a, -1;", "b32 b64"),
        ("redux.sync.<add.s32|min.s32|max.u32|and.b32|or.b32|xor.b32> z, a, -1;", "b32 b32"),
        ("and.b32 r1, lane, 16; shl.b32 r1, 0xffff, r1; redux.sync.add.u32 z, a, r1;", "b32 b32"),
        ("elect.sync r1|z, -1;", "pred"),
        ("mov.u32 z, %lanemask_<eq|le|lt|ge|gt>;", "u32"),
        ("bar.red.popc.u32 z, 1, a;", "u32 pred"),
        ("setp.lt.u32 p1, a, 4000; bar.red.<and|or>.pred z, 2, p1;", "pred count"),
    ],
    "video": [
        (
            "v<add|sub|avrg|absdiff|min|max><2|4>.<u32.u32.u32|s32.s32.u32><|.sat|.add>",
            "b32 b32 b32 b32",
        ),
    ],
    "filled": [
        (
            f"and.b32 r1, {x}, 0xffff8000; or.b32 {x}, r1, 0x7ff7; "
            f"fma.rn.oob<|.relu>.{t} z, a, b, c;",
            f"{t} {t} {t} {t}",
        )
        for x in "abc"
        for t in ("f16x2", "bf16x2")
    ],
    "approximate": [
        ("<ex2|lg2|sin|cos|rcp|sqrt|rsqrt>.approx<|.ftz>.f32", "T T"),
        ("tanh.approx.<f32|f16|f16x2|bf16|bf16x2>", "T T"),
        ("ex2.approx.<f16|f16x2|ftz.bf16|ftz.bf16x2>", "T T"),
        ("div.<approx|full><|.ftz>.f32", "T T T"),
        ("<rsqrt.approx|rcp.approx.ftz>.f64", "T T"),
    ],
}


def forms(family):
    """Each instruction of a family, with the types of its result and sources."""
    for pattern, signature in FAMILIES[family]:
        for text in expand(pattern):
            *_, before, last = ["", *text.split(".")]
            wide = last[0] + str(2 * int(last[1:])) if "W" in signature else ""
            yield text, [{"T": last, "U": before, "W": wide}.get(t, t) for t in signature.split()]


def _register_type(name):
    return "pred" if name == "pred" else f"b{max(bits_of(name), 16)}"


def case(family):
    """One kernel that runs every form of a family on the same inputs."""
    inputs, lines, chosen = {}, [], list(forms(family))
    for number, (text, (result, *sources)) in enumerate(chosen):
        names = "abce"[: len(sources)]
        lines.append(f"{{ .reg .{_register_type(result)} z;")
        for slot, (name, source) in enumerate(zip(names, sources, strict=True)):
            at = f"[d0 + {8 * COUNT * inputs.setdefault((source, slot), len(inputs))}]"
            kind = _register_type(source)
            load = f"ld.global.b32 r0, {at}; setp.ne.b32 {name}, r0, 0;"
            lines.append(f".reg .{kind} {name};")
            lines.append(load if kind == "pred" else f"ld.global.{kind} {name}, {at};")
        lines.append(text if text.endswith(";") else f"{text} {', '.join('z' + names)};")
        at, kind = f"[d1 + {8 * COUNT * number}]", _register_type(result)
        store = f"selp.b32 r0, 1, 0, z; st.global.b32 {at}, r0;"
        lines.append((store if kind == "pred" else f"st.global.{kind} {at}, z;") + " }")
    start = "mad.lo.u32 r0, block, 1024, tid;"
    start += "mad.wide.u32 d0, r0, 8, arg0; mad.wide.u32 d1, r0, 8, arg1;"
    out = np.zeros((len(chosen), COUNT), np.uint64)

    def outputs():
        pairs = zip(chosen, out, strict=True)
        return {text: canonical(types[0], row) for (text, types), row in pairs}

    args = [np.stack([operand(*key) for key in inputs]), out]
    body = "\n".join([start, *lines])
    return Case(body, args, outputs, COUNT // 1024, 1024, directives=".maxntid 1024")
