"""Reads numbers, strings and constant expressions."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable

from tilewright.sim.ptx.syntax import Number, PtxError
from tilewright.sim.ptx.tokens import Tokens, is_number

_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "*": (5, operator.mul),
    "/": (5, lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)),
    "+": (4, operator.add),
    "-": (4, operator.sub),
    "<<": (3, lambda a, b: a << (b & 63)),
    ">>": (3, lambda a, b: a >> (b & 63)),
    "&": (2, operator.and_),
    "^": (1, operator.xor),
    "|": (0, operator.or_),
}
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")


@functools.lru_cache(maxsize=4096)
def _literal(word: str) -> Number:
    prefix = word[:2].lower()
    if prefix in ("0f", "0d") and len(word) == (10 if prefix == "0f" else 18):
        return Number(int(word[2:], 16), (len(word) - 2) // 2)
    word = word.removesuffix("U")
    if prefix not in ("0x", "0b") and not word.isdigit():
        return Number(float(word))
    value = int(word, 8 if prefix[0] == "0" and word.isdigit() else 0)
    if value >> 64:
        raise ValueError(word)
    return Number(value)


def read_offset(tokens: Tokens) -> int:
    return read_integer(tokens) if tokens.peek() in ("+", "-") else 0


def read_expression(tokens: Tokens, precedence: int = 0) -> Number:
    left = tokens.nested(lambda: _read_unary(tokens))
    while tokens.peek() in _BINARY and _BINARY[tokens.peek()][0] >= precedence:
        position, symbol = tokens.position(), tokens.take()
        level, apply = _BINARY[symbol]
        a, b = left.value, read_expression(tokens, level + 1).value
        if isinstance(a, float) or isinstance(b, float) or (symbol == "/" and b == 0):
            raise PtxError(f"cannot evaluate `{a} {symbol} {b}` as an integer", *position)
        left = Number((apply(a, b) + (1 << 63)) % (1 << 64) - (1 << 63))
    return left


def _read_unary(tokens: Tokens) -> Number:
    if tokens.accept("("):
        value = read_expression(tokens)
        tokens.expect(")")
        return value
    if tokens.peek() not in ("+", "-", "~", "!"):
        return read_number(tokens)
    symbol, number = tokens.take(), tokens.nested(lambda: _read_unary(tokens))
    if symbol == "-" and number.float_bytes:
        return Number(int(number.value) ^ 1 << 8 * number.float_bytes - 1, number.float_bytes)
    if symbol in "+-":
        return number if symbol == "+" else Number(-number.value)
    if isinstance(number.value, float):
        raise tokens.error(f"`{symbol}` needs an integer")
    return Number(~number.value if symbol == "~" else int(not number.value))


def read_number(tokens: Tokens) -> Number:
    if not is_number(tokens.peek()):
        raise tokens.expected("an operand")
    try:
        number = _literal(tokens.peek())
    except ValueError:
        raise tokens.expected("a number of at most 64 bits") from None
    tokens.take()
    return number


def read_integer(tokens: Tokens) -> int:
    if (plain := tokens.plain_integer()) is not None:
        return plain
    position, number = tokens.position(), read_expression(tokens)
    if isinstance(number.value, float) or number.float_bytes:
        raise PtxError("expected an integer", *position)
    return (number.value + (1 << 63)) % (1 << 64) - (1 << 63)


def read_count(tokens: Tokens) -> int:
    if not tokens.peek()[:1].isdigit():
        raise tokens.expected("a count")
    if (plain := tokens.plain_integer()) is not None:
        return plain
    position, count = tokens.position(), read_integer(tokens)
    if count < 0:
        raise PtxError(f"expected a count, found {count}", *position)
    return count


def read_string(tokens: Tokens) -> str:
    if not tokens.peek().startswith('"'):
        raise tokens.expected("a string")
    # LLVM writes bytes outside ASCII as octal escapes.
    raw = tokens.take()[1:-1].encode(errors="replace")
    plain = _ESCAPE.sub(lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], raw)
    return plain.decode(errors="replace")
