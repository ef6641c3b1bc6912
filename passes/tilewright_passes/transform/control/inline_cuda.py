"""Compiles the CUDA C++ that a kernel calls."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import reduce

from mlir import ir
from mlir.dialects import arith, llvm

from tilewright_ir import tile
from tilewright_ir.attributes import CUDA_FLAGS, PTX_DEFINITIONS
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.types import element_of, integer, scalar_name

from ...analysis.instructions import Effect, summarise
from ...analysis.structure import Op, target_of, walk
from ...base import KernelPass
from ...cuda.bodies import Body, split, undefined_function
from ...cuda.wrappers import Element, Wrapper, register_bits
from ...edit import before, erase_dead

_LETTERS = {16: "h", 32: "r", 64: "l"}


class InlineCuda(KernelPass):
    """Replaces each `tile.call` by the PTX that NVRTC makes of it, so that all else can read that.

    It runs once loops are unrolled, since a local buffer stays in registers only if the place that
    is passed is constant. Mere arithmetic becomes an op with no effects.

    ```mlir
    %p = tile.address %row[%c0]        ->    %a, %b = tile.ptx "ld.global.v2.b32 ..."(%q)
    tile.call "load2"(%p, %q)                tile.store %a to %row[%c0]
                                             tile.store %b to %row[%c1]
    ```
    """

    name = "tile-inline-cuda"

    def apply(self, kernel: tile.KernelOp) -> None:
        sources, calls = walk(kernel, tile.CudaSourceOp), walk(kernel, tile.CallOp)
        if calls:
            wrappers = list(map(Wrapper, calls))
            first_calls = {
                w.text: call for w, call in zip(wrappers[::-1], calls[::-1], strict=True)
            }
            bodies = _compile(kernel, sources, first_calls)
            for call, wrapper in zip(calls, wrappers, strict=True):
                with before(call):
                    _inline(call, wrapper, bodies[wrapper.text].without_unchanged(wrapper.pairs))
        for op in (*calls, *sources):
            op.erase()
        if calls:
            erase_dead(kernel)


def _compile(kernel: Op, sources: Sequence[Op], calls: dict[str, Op]) -> dict[str, Body]:
    """`calls` has a call for each distinct wrapper."""
    from ...cuda.nvrtc import CudaError, compile_to_ptx

    texts = {source.text.value: source for source in sources}
    files = {f"source{n}": each for n, each in enumerate(texts.items())}
    for n, (text, call) in enumerate(calls.items()):
        files[f"call{n}"] = f'extern "C" __global__ void tw_call{n}() {{ {text} }}', call
    program = "".join(f'#line 1 "{name}"\n{text}\n' for name, (text, _) in files.items())
    module = kernel.operation.parent.attributes
    flags = [flag.value for flag in module[CUDA_FLAGS]] if CUDA_FLAGS in module else []
    try:
        ptx = compile_to_ptx(program, target_of(kernel).name, flags)
    except CudaError as error:
        blamed = next((files[name][1] for name, _ in error.places if name in files), None)
        notes = [_quoted(files, *place) for place in error.places if place[0][:4] != "call"]
        location = (next(iter(calls.values())) if blamed is None else blamed).location
        raise KernelError(location, f"in CUDA C++: {error.message}", notes) from None
    location = next(iter(calls.values())).location
    if re.search(r"^\s*(\.extern )?\.shared\b", ptx, re.MULTILINE):
        advice = "pass it a `T.alloc_shared` buffer"
        raise KernelError(location, "the C++ declares `__shared__` memory", help=advice)
    if name := undefined_function(ptx):
        raise KernelError(location, f"in CUDA C++: `{name}` is declared, but not defined")
    bodies, definitions = split(ptx, f"{kernel.sym_name.value}_")
    if definitions:
        earlier = module[PTX_DEFINITIONS].value if PTX_DEFINITIONS in module else ""
        module[PTX_DEFINITIONS] = ir.StringAttr.get(f"{earlier}{definitions}\n")
    return {text: bodies[n] for n, text in enumerate(calls)}


def _quoted(files: dict[str, tuple[str, Op]], name: str, line: int) -> str:
    if name not in files:
        return f"at {name}:{line}"
    text = "".join(files[name][0].splitlines()[line - 1 : line])
    return f"line {line} of the source is: {text.strip()}"


def _inline(call: tile.CallOp, wrapper: Wrapper, body: Body) -> None:
    operands = {f"tw_in{n}": _in_register(wrapper.inputs[n]) for n in body.numbers("tw_in")}
    targets = {f"tw_out{n}": wrapper.outputs[n] for n in body.numbers("tw_out")}
    text = body.text.replace("$", "$$")
    if call.block is not None:
        text = _in_block(text, list(call.block), operands)
    types = [integer(register_bits(target.type)) for target in targets.values()]
    widths = [each.width for each in (*types, *(value.type for value in operands.values()))]
    names = list(enumerate(zip([*targets, *operands], widths, strict=True)))
    # The operands are copied first, since LLVM may give a result the register of one.
    start = [f".reg .b{bits} {name};" for _, (name, bits) in names]
    start += [f"mov.b{bits} {name}, ${n};" for n, (name, bits) in names[len(types) :]]
    end = [f"mov.b{bits} ${n}, {name};" for n, (name, bits) in names[: len(types)]]
    text, values = "\n".join(["{", *start, text, *end, "}"]), list(operands.values())
    if body.is_arithmetic and len(types) < 2:
        letters = ",".join("=" * (n < len(types)) + _LETTERS[bits] for n, bits in enumerate(widths))
        results = [llvm.inline_asm(type, values, text, letters) for type in types]
    else:
        is_plain = summarise(text).effects == Effect.VOLATILE
        results = list(tile.PtxOp(types, text, values, ordered=is_plain).results)
    for target, result in zip(targets.values(), results, strict=True):
        value = _converted(result, target.type)
        if isinstance(target, Element):
            _store(value, target)
        else:
            target.replace_all_uses_with(value)
    for result in call.results:
        result.replace_all_uses_with(constant(0, result.type))  # The function never returns.


def _in_block(text: str, extents: list[int], operands: dict[str, ir.Value]) -> str:
    """Blocks are launched as one row of threads, so `threadIdx` is computed."""
    for axis, letter in enumerate("xyz"):
        text = text.replace(f"%ntid.{letter}", str(extents[axis]))
        if f"%tid.{letter}" in text:
            index = arith.floordivsi(tile.thread_id(), constant(math.prod(extents[:axis])))
            operands[f"tw_tid_{letter}"] = tile.floormod(index, constant(extents[axis]))
            text = text.replace(f"%tid.{letter}", f"tw_tid_{letter}")
    return text


def _places(element: Element) -> Iterator[tuple[list[ir.Value], int]]:
    """The indices of each of its parts, and the first bit of that part."""
    indices = [constant(index) if isinstance(index, int) else index for index in element.indices]
    yield indices, 0
    for number in range(1, element.count):
        yield (
            [*indices[:-1], arith.addi(indices[-1], constant(number))],
            number * 32 // element.count,
        )


def _store(value: ir.Value, target: Element) -> None:
    for indices, bit in _places(target):
        part = arith.shrui(value, constant(bit)) if bit else value
        tile.store(_converted(part, element_of(target.buffer)), target.buffer, indices)


def _in_register(source: ir.Value | Element) -> ir.Value:
    word = integer(register_bits(source.type))
    if not isinstance(source, Element):
        return _converted(source, word)
    parts = ((_converted(tile.load(source.buffer, at), word), bit) for at, bit in _places(source))
    return reduce(arith.addi, (arith.shli(v, constant(bit)) if bit else v for v, bit in parts))


def _converted(value: ir.Value, type: ir.Type) -> ir.Value:
    """The same bits, extended or cut."""
    if str(scalar_name(value.type))[0] != "i":
        value = arith.bitcast(integer(value.type.width), value)
    if value.type.width != type.width:
        resize = arith.extui if value.type.width < type.width else arith.trunci
        value = resize(integer(type.width), value)
    return value if value.type == type else arith.bitcast(type, value)
