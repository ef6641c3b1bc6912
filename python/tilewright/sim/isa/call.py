"""Calls and returns, and the functions that the driver provides."""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.sim.isa.control import by_value
from tilewright.sim.isa.decoder import Decoder, Unsupported, in_turn, rule
from tilewright.sim.isa.elementwise import copy
from tilewright.sim.isa.stack import Stack, frames
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Register
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Function, Group, Name, Term, Variable
from tilewright.sim.ptx.types import STORAGE, bits_type
from tilewright.sim.symbols import CALL_RETURN, Symbol, function_address

_MAX_STRING_BYTES = 1 << 16
_CONVERSION = re.compile(
    rb"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh|h|ll|l|z|j|t)?([diouxXcspeEfFgGaA%])"
)


def _signature(d: Decoder) -> tuple[tuple[Term, ...], str | Operand, tuple[Term, ...]]:
    """The results, the function's name or a pointer to it, and the arguments."""
    d.ignore("uni")
    results = d.items() if d.terms and isinstance(d.terms[0], Group) else ()
    target = d.term()
    arguments = d.items() if d.terms and isinstance(d.terms[0], Group) else ()
    if isinstance(target, Name) and target.text in d.symbols.module.functions:
        return results, target.text, arguments
    if not d.terms:
        raise d.malformed("the function is not declared")
    d.term()  # The prototype, or a list of the functions that it may be.
    return results, d.source("u64", target), arguments


def _for_each_callee(d: Decoder, target: str | Operand, make: Callable[[Function], Step]) -> Step:
    steps = {
        function_address(d.symbols.module, callee.name): make(callee)
        for callee in d.symbols.callees(d.instruction)
    }
    if isinstance(target, str):
        return next(iter(steps.values()))

    def step(block: Block, threads: Threads) -> int:
        left, addresses = 0, block.defined(target, threads, "is called")[threads.select]
        for address, part in by_value(threads, addresses):
            if address not in steps:
                message = f"a call goes to {address:#x}, where there is no function of this type"
                block.halt("wild-address", message, part)
            left |= steps[address](block, part) or 0
        return left

    return step


def _return_address(d: Decoder, function: Function) -> Operand:
    return d.scratch(f"the return address of {function.name}", "u32")


def _parameter(d: Decoder, term: Term) -> slice:
    found = d.lookup(term.text) if isinstance(term, Name) else None
    if not isinstance(found, Symbol) or found.space != "local":
        raise Unsupported("it mixes registers and .param variables")
    return slice(found.address, found.address + found.variable.size_bytes)


def _passing(
    d: Decoder, callee: Function, formals: Sequence[Variable], actuals: Sequence[Term], inward: bool
) -> list[Step]:
    """Steps that copy a call's arguments in, or its results out."""
    if len(formals) != len(actuals):
        raise d.malformed(f"{callee.name} has {len(formals)} values where this has {len(actuals)}")

    def between_frames(to: slice, source: slice) -> Step:
        def step(block: Block, threads: Threads) -> None:
            for held in (frames(block), frames(block, flags=True)):
                held[threads.select, to] = held[threads.select, source]

        return step

    steps = []
    for formal, actual in zip(formals, actuals, strict=True):
        found = d.symbols.lookup(callee.scope, formal.name)
        if isinstance(found, Register):
            t = "pred" if formal.type == "pred" else bits_type(found.size_bytes)
            own = Operand.of(found, STORAGE[t])
            steps.append(
                copy(own, d.source(t, actual)) if inward else copy(d.result(t, actual), own)
            )
            continue
        assert found is not None
        inner, outer = (
            slice(found.address, found.address + formal.size_bytes),
            _parameter(d, actual),
        )
        if outer.stop - outer.start != formal.size_bytes:
            raise d.malformed(f"{formal.name} has {formal.size_bytes} bytes, unlike its argument")
        steps.append(between_frames(inner, outer) if inward else between_frames(outer, inner))
    return steps


@rule("call")
def _call(d: Decoder) -> Step:
    results, target, arguments = _signature(d)
    if isinstance(target, str) and not d.symbols.callees(d.instruction):
        return _system_call(d, target, results, arguments)

    def entering(callee: Function) -> Step:
        steps = _passing(d, callee, callee.parameters, arguments, inward=True)
        link, start, after = _return_address(d, callee), d.symbols.starts[callee], d.index + 1

        def step(block: Block, threads: Threads) -> int:
            block.state(Stack).enter(callee, threads)
            for part in steps:
                part(block, threads)
            block.registers.write(link, after, threads)
            block.resume(start, threads.bits)
            return threads.bits

        return step

    return _for_each_callee(d, target, entering)


@rule(CALL_RETURN)
def _call_return(d: Decoder) -> Step:
    results, target, _ = _signature(d)
    return _for_each_callee(
        d, target, lambda f: in_turn(*_passing(d, f, f.results, results, inward=False))
    )


@rule("ret")
def _ret(d: Decoder) -> Step:
    d.ignore("uni")
    d.falls_through = False
    if d.function.is_entry:
        return Block.exit
    link = _return_address(d, d.function)

    def step(block: Block, threads: Threads) -> int:
        block.state(Stack).leave(d.function, threads)
        for target, part in by_value(threads, block.registers.read(link)[threads.select]):
            block.resume(target, part.bits)
        return threads.bits

    return step


def _system_call(d: Decoder, name: str, results: Sequence[Term], arguments: Sequence[Term]) -> Step:
    if name not in _SYSTEM_CALLS:
        raise Unsupported(f"{name} has no body in this module")
    function, count = _SYSTEM_CALLS[name]
    if len(arguments) != count:
        raise d.malformed(f"{name} takes {count} arguments")
    inputs, outputs = ([_parameter(d, term) for term in terms] for terms in (arguments, results))

    def step(block: Block, threads: Threads) -> None:
        for thread in threads.groups(1):
            frame = frames(block)[thread.first]
            values = (int.from_bytes(frame[place].tobytes(), "little") for place in inputs)
            answer = function(block, thread, *values)
            for place in outputs:
                frame[place] = list(answer.to_bytes(place.stop - place.start, "little"))
                frames(block, flags=True)[thread.first, place] = False

    return step


def _read(block: Block, thread: Threads, address: int, size_bytes: int) -> bytes:
    addresses = np.array([address], np.uint64).view(np.int64)
    rows = access.Rows("generic", addresses, size_bytes, thread.index[:, None], 1)
    data, undefined = access.load(block, block.actor(thread), rows)
    if undefined:
        block.report_undefined("is printed", undefined.origin, thread)
    return data.tobytes()


def _string(block: Block, thread: Threads, address: int) -> bytes:
    window = access.find_window(block, "generic", address)
    if window is not None and window.region.space != "local" and address >= window.low:
        rest = window.region.data[address - window.origin : window.high - window.origin]
        size = rest[:_MAX_STRING_BYTES].tobytes().find(0) + 1 or _MAX_STRING_BYTES
        return _read(block, thread, address, size).partition(b"\0")[0]
    text = bytearray()
    while len(text) < _MAX_STRING_BYTES and any(byte := _read(block, thread, address, 1)):
        text, address = text + byte, address + 1
    return bytes(text)


def _vprintf(block: Block, thread: Threads, template: int, values: int) -> int:
    offset = count = 0

    def convert(match: re.Match[bytes]) -> bytes:
        nonlocal offset, count
        flags, length, letter = match[1], match[2] or b"", match[3]
        if letter == b"%":
            return letter
        is_float = letter in b"eEfFgGaA"
        code = "q" if letter in b"sp" or length.strip(b"h") else "i"
        code = "d" if is_float else code if letter in b"di" else code.upper()
        size = struct.calcsize(code)
        offset = -(-offset // size) * size + size
        (value,) = struct.unpack(code, _read(block, thread, values + offset - size, size))
        count += 1
        if letter == b"s":
            value = _string(block, thread, value)
        elif letter in b"aAp":
            value, letter = (value.hex() if is_float else hex(value)).encode(), b"s"
        return bytes((b"%" + flags + letter) % (value & 255 if letter == b"c" else value))

    text = _CONVERSION.sub(convert, _string(block, thread, template))
    block.machine.is_serial = True
    if block.machine.prints:
        sys.stdout.write(text.decode(errors="replace"))
    return count


def _assertfail(block: Block, thread: Threads, message: int, file: int, line: int, *_: int) -> int:
    text, path = (_string(block, thread, at).decode(errors="replace") for at in (message, file))
    block.halt("trap", f"an assertion failed at {path}:{line}: {text}", thread)


# Each function, and how many arguments it takes.
_SYSTEM_CALLS: dict[str, tuple[Callable[..., int], int]] = {
    "vprintf": (_vprintf, 2),
    "__assertfail": (_assertfail, 5),
}
