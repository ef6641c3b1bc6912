"""Conversions between layouts in which no element leaves its warp."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright_ir.layout import Digit
from tilewright_ir.linear import Int
from tilewright_ir.targets import WARP_THREADS

from ..analysis.conversions import Conversion, Swap
from .engine import Lowering
from .points import offsets_of
from .registers import WORD_BITS, Scalar, Tile, batches, bits_of
from .thread_range import shuffle


def to_words(cx: Lowering, scalars: Sequence[Scalar], type: str) -> list[ir.Value]:
    """Any scalars as `i32` values. The last one fills what is left of its word."""
    if type == "i1":
        wide = [cx.emit.pure("arith.extui", "i8", cx.registers.value(s, type)) for s in scalars]
        return to_words(cx, wide, "i8")
    spare = -len(scalars) % max(WORD_BITS // bits_of(type), 1)
    return cx.registers.words([*scalars, *[scalars[-1]] * spare], type)


def from_words(cx: Lowering, words: Sequence[Scalar], type: str) -> list[Scalar]:
    if type != "i1":
        return cx.registers.from_words(words, type)
    wide = cx.registers.from_words(words, "i8")
    return [cx.emit.pure("arith.trunci", type, cx.registers.value(s, "i8")) for s in wide]


def convert_in_warps(cx: Lowering, conversion: Conversion, scalars: Tile, type: str) -> Tile:
    """For each word, a lane reads all that any lane needs of its holder, and selects its own."""
    plan, emit, ints = conversion.warp_plan, cx.emit, cx.ints
    assert plan is not None
    source, target, rank = plan.swapped, conversion.target, len(conversion.shape)
    held = [to_words(cx, group, type) for group in batches(scalars, plan.per_word)]
    for swap in plan.swaps:
        _swap(cx, held, swap)
    origin, result = cx.range.coordinates(target, rank), []
    for move, offset in zip(plan.moves, offsets_of(target, rank)[:: plan.per_word], strict=True):
        position = [start + step for start, step in zip(origin, offset, strict=True)]
        choices = [held[word] for word in move.sources]
        if move.is_transposed:
            text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
            choices = [[emit.assembly(text, ["=r", "r"], choices[0], "i32").result]]
        elif move.is_shuffled:
            holder = _number(cx, source.thread_digits, position)
            lane, every = ints.value(ints.remainder(holder, WARP_THREADS)), emit.constant(-1)
            choices = [[shuffle(emit, "idx", every, w, lane) for w in words] for words in choices]
        chosen: Sequence[Scalar] = choices[0]
        for word, words in zip(move.sources[1:], choices[1:], strict=True):
            register = _number(cx, source.register_digits, position)
            is_it = ints.equal(register, Int(word * plan.per_word))
            pairs = zip(words, chosen, strict=True)
            chosen = [cx.registers.select(is_it, *pair, "i32") for pair in pairs]
        result += from_words(cx, chosen, type)[: plan.per_word]
    return result


def _swap(cx: Lowering, held: list[list[ir.Value]], swap: Swap) -> None:
    emit, ints = cx.emit, cx.ints
    is_upper = ints.equal(ints.remainder(ints.quotient(cx.ids.lane, swap.lane), 2), Int(1))
    for number in (number for number in range(len(held)) if not number & swap.word):
        lower, upper = held[number], held[number + swap.word]
        for half, (low, high) in enumerate(zip(lower, upper, strict=True)):
            sent = emit.select(is_upper, "i32", low, high)
            received = shuffle(emit, "bfly", emit.constant(-1), sent, swap.lane)
            lower[half] = emit.select(is_upper, "i32", received, low)
            upper[half] = emit.select(is_upper, "i32", high, received)


def _number(cx: Lowering, digits: Sequence[Digit], position: Sequence[Int]) -> Int:
    """The thread or register that holds an element. Of copies, it is the nearest."""
    ints, total, place = cx.ints, Int(), 1
    for digit in digits:
        steps = position[digit.dim] if digit.stride else cx.range.thread
        total += ints.remainder(ints.quotient(steps, digit.stride or place), digit.size) * place
        place *= digit.size
    return total
