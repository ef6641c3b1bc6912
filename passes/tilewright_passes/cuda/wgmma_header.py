"""`tl::wgmma_ss` and `tl::wgmma_rs`. Inline PTX lists its registers, so each width has one."""

from __future__ import annotations

from tilewright_ir.targets import WGMMA_MAX_COLUMNS

_MAX_SUMS = WGMMA_MAX_COLUMNS // 2
_TYPES = {
    "Int8": "s8",
    "UInt8": "u8",
    "Int32": "s32",
    "Float8_e4m3": "e4m3",
    "Float8_e5m2": "e5m2",
    "Float16": "f16",
    "BFloat16": "bf16",
    "Float32": "f32",
    "TensorFloat32": "tf32",
}
_PARAMETERS = "DataType A, DataType B, DataType C, int N, int K, bool FlipA, bool FlipB"
_START = """#pragma once
#include <tl_templates/cuda/intrin.h>
namespace tl {
template <DataType> struct InPtx;
template <int Sums> struct Wgmma;
// Ends the instruction early, and makes a comment of the operands that its types do not take.
template <bool> struct Rest { static constexpr char text[] = ""; };
template <> struct Rest<false> { static constexpr char text[] = "; //"; };
"""


def wgmma_header() -> str:
    names = (
        f'template <> struct InPtx<DataType::k{own}> {{ static constexpr char text[] = "{ptx}"; }};'
        for own, ptx in _TYPES.items()
    )
    widths = (
        f"template <> struct Wgmma<{sums}> {{ {_method(sums, 'ss')} {_method(sums, 'rs')} }};"
        for sums in range(4, _MAX_SUMS + 1, 4)
    )
    return "\n".join([_START, *names, *widths, _function("ss"), _function("rs"), "}"])


def _signature(form: str) -> str:
    a = "uint64_t a" if form == "ss" else "const uint32_t *a"
    return f"{form}({a}, uint64_t b, uint32_t *c, bool adds)"


def _function(form: str) -> str:
    parameters = _PARAMETERS.replace("int N", "int M, int N")
    return (
        f"template <{parameters}, int SignA = 1, int SignB = 1> "
        f"TL_DEVICE void wgmma_{_signature(form)} {{ static_assert(M == 64); "
        "Wgmma<N / (C == DataType::kFloat16 ? 4 : 2)>::"
        f"template {form}<A, B, C, N, K, FlipA, FlipB, SignA, SignB>(a, b, c, adds); }}"
    )


def _method(sums: int, form: str) -> str:
    inputs: list[str] = []

    def take(letter: str, *values: str) -> str:
        first = sums + len(inputs)
        inputs.extend(f'"{letter}"({value})' for value in values)
        return ", ".join(f"%{first + n}" for n in range(len(values)))

    types = ".".join(take("C", f"InPtx<{name}>::text") for name in "CAB")
    a = take("l", "a") if form == "ss" else f"{{{take('r', *(f'a[{n}]' for n in range(4)))}}}"
    flips = take("n", *["int(FlipA)", "int(FlipB)"][form == "rs" :])
    text = (
        f"{{ .reg .pred tw_adds; setp.ne.b32 tw_adds, {take('r', 'int(adds)')}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{take('n', 'N')}k{take('n', 'K')}.{types} "
        f"{{{', '.join(f'%{n}' for n in range(sums))}}}, {a}, {take('l', 'b')}, tw_adds"
        f"{take('C', 'Rest<C != DataType::kInt32>::text')}, {take('n', 'SignA', 'SignB')}"
        f"{take('C', 'Rest<K == 16>::text')}, {flips};\\n}}"
    )
    outputs = ", ".join(f'"+r"(c[{n}])' for n in range(sums))
    return (
        f"template <{_PARAMETERS}, int SignA, int SignB> static TL_DEVICE void {_signature(form)} "
        f'{{ asm volatile("{text}" : {outputs} : {", ".join(inputs)} : "memory"); }}'
    )
