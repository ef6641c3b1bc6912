"""Python's operators on scalars. On Python numbers alone they are Python's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright_ir.linear import Int

from .casts import cast
from .dtypes import DType, at_least_float32, boolean, float32, int32, int64, uint64
from .linear import bounded
from .places import refusal
from .scalars import (
    Operand,
    Place,
    Scalar,
    apply,
    common_type,
    constant,
    keeping_digits,
    op,
    operand,
    scalar,
    with_precise,
)
from .sizes import MEANINGS

# MLIR's predicate numbers: signed, unsigned, float. Only `!=` holds for NaN.
_PREDICATES = {"==": (0, 0, 1), "!=": (1, 1, 13), "<": (2, 6, 4), "<=": (3, 7, 5)}


def _computing_type(*values: Operand) -> DType:
    dtype = common_type(*values)
    if any(map(_is_bit_field, values)) and not dtype.is_float and dtype.bits < 32:
        return int32
    return int32 if dtype is boolean else float32 if dtype.is_fp8 else dtype


def _is_bit_field(value: Operand) -> bool:
    return isinstance(value, Scalar) and value.dtype.bits < 32 and value.precise is not None


def _binary(
    symbol: str, typing: Callable[..., DType] = _computing_type
) -> Callable[[Callable[[Scalar, Scalar], Scalar]], Callable[[Any, Any], Any]]:
    """Makes an operator of a rule that takes two scalars of one type."""

    def decorate(rule: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Any, Any], Any]:
        @functools.wraps(rule)
        def operator(left: Any, right: Any) -> Any:
            left, right = operand(left), operand(right)
            if not isinstance(left, Scalar) and not isinstance(right, Scalar):
                return MEANINGS[symbol](left, right)
            dtype = typing(left, right)
            return rule(cast(left, dtype), cast(right, dtype))

        return keeping_digits(operator)

    return decorate


def _on_bits(
    symbol: str, typing: Callable[..., DType]
) -> Callable[[Callable[[Scalar, Scalar], Scalar]], Callable[[Any, Any], Any]]:
    """`_binary` for shifts and masks. Beside a Python integer, a narrow result is a bit field.

    Arithmetic takes that as an int32, so that the difference of two nibbles can be negative.
    """

    def decorate(rule: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Any, Any], Any]:
        narrow = _binary(symbol, typing)(rule)

        @functools.wraps(rule)
        def operator(left: Any, right: Any) -> Any:
            both = operand(left), operand(right)
            result = narrow(*both)
            if not isinstance(result, Scalar) or result.dtype.bits not in (8, 16):
                return result
            if not any(isinstance(x, int) or _is_bit_field(x) for x in both):
                return result
            is_mixed = any(isinstance(x, Scalar) and x.dtype is not result.dtype for x in both)
            loses_bits = symbol == "<<" or is_mixed
            return with_precise(result, int32(result) if loses_bits else rule(*map(int32, both)))

        return operator

    return decorate


def _ring(symbol: str, name: str, a: Scalar, b: Scalar, linear: Int | None) -> Scalar:
    if a.dtype.is_float and a.number is not None and b.number is not None:
        return constant(MEANINGS[symbol](a.number, b.number), a.dtype)
    if a.dtype.is_float:
        return apply(symbol, a.dtype, [a, b], op(f"arith.{name}f", a.dtype, fastmath="contract"))
    return apply(symbol, a.dtype, [a, b], op(f"arith.{name}i", a.dtype), linear)


def _is(value: Scalar, number: int) -> bool:
    return not value.dtype.is_float and value.number == number


@_binary("+")
def add(a: Scalar, b: Scalar) -> Scalar:
    if _is(a, 0) or _is(b, 0):
        return b if _is(a, 0) else a
    # The first product is the one that is fused, whatever the other operand turns out to be.
    if a.dtype.is_float and b.operator == "*" and a.operator != "*":
        a, b = b, a
    return _ring("+", "add", a, b, bounded(a.linear + b.linear))


@_binary("-")
def subtract(a: Scalar, b: Scalar) -> Scalar:
    return a if _is(b, 0) else _ring("-", "sub", a, b, bounded(a.linear - b.linear))


@_binary("*")
def multiply(a: Scalar, b: Scalar) -> Scalar:
    if _is(a, 1) or _is(b, 1):
        return b if _is(a, 1) else a
    factor, other = (a, b) if a.number is not None else (b, a)
    scaled = bounded(other.linear * factor.number) if type(factor.number) is int else None
    return _ring("*", "mul", a, b, scaled)


def _quotient_type(*values: Operand) -> DType:
    dtype = _computing_type(*values)
    return dtype if dtype.is_float else at_least_float32(dtype)


@_binary("/", _quotient_type)
def divide(a: Scalar, b: Scalar) -> Scalar:
    if a.number is not None and b.number:
        return constant(a.number / b.number, a.dtype)
    wide = at_least_float32(a.dtype)
    return cast(apply("/", wide, [cast(a, wide), cast(b, wide)], op("arith.divf", wide)), a.dtype)


def _divided(symbol: str, signed: str, unsigned: str, a: Scalar, b: Scalar) -> Scalar:
    if _is(b, 0):
        raise refusal("this divides an integer by zero")
    name = signed if a.dtype.is_signed else unsigned
    return apply(symbol, a.dtype, [a, b], op(name, a.dtype, speculatable=b.number is not None))


@_binary("//")
def floordiv(a: Scalar, b: Scalar) -> Scalar:
    """The quotient, rounded down."""
    if not a.dtype.is_float:
        return a if _is(b, 1) else _divided("//", "arith.floordivsi", "arith.divui", a, b)
    wide = at_least_float32(a.dtype)
    x, y = cast(a, wide), cast(b, wide)
    rest = truncmod(x, y)
    whole = apply("round", wide, [(x - rest) / y], op("math.roundeven", wide))
    return cast(select(_signs_differ(rest, y), whole - 1, whole), a.dtype)


@_binary("%")
def floormod(a: Scalar, b: Scalar) -> Scalar:
    """The remainder of `floordiv`, which has the divisor's sign."""
    if not a.dtype.is_float:
        return _divided("%", "tile.floormod", "arith.remui", a, b)
    rest = truncmod(a, b)
    return cast(select(_signs_differ(rest, b), rest + b, rest), a.dtype)


def _signs_differ(rest: Scalar, divisor: Scalar) -> Any:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def floordivmod(a: Any, b: Any) -> tuple[Any, Any]:
    return floordiv(a, b), floormod(a, b)


@_binary("ceildiv")
def ceildiv(a: Scalar, b: Scalar) -> Scalar:
    """The quotient, rounded up."""
    if a.dtype.is_float:
        return cast(-floordiv(-a, b), a.dtype)
    if a.dtype.is_signed:
        return a if _is(b, 1) else _divided("ceildiv", "arith.ceildivsi", "", a, b)
    return cast(a // b + cast(a % b != 0, a.dtype), a.dtype)


def align_up(value: Any, multiple: Any) -> Any:
    """The least multiple that is at least `value`."""
    return ceildiv(value, multiple) * multiple


def truncdiv(a: Any, b: Any) -> Any:
    """The integer quotient, rounded toward zero as in C."""
    dtype = _integer_type(operand(a), operand(b))
    x, y = cast(a, dtype), cast(b, dtype)
    if x.number is not None and y.number:
        return (a - truncmod(a, b)) // b
    return _divided("truncdiv", "arith.divsi", "arith.divui", x, y)


@keeping_digits
def truncmod(a: Any, b: Any) -> Any:
    """The remainder with the dividend's sign, as in C."""
    dtype = _computing_type(operand(a), operand(b))
    x, y = cast(a, dtype), cast(b, dtype)
    if dtype.is_float:
        wide = at_least_float32(dtype)
        rest = apply("fmod", wide, [cast(x, wide), cast(y, wide)], op("arith.remf", wide))
        return cast(rest, dtype)
    if x.number is not None and y.number:
        return abs(a) % abs(b) * (-1 if x.number < 0 else 1)
    return _divided("truncmod", "arith.remsi", "arith.remui", x, y)


@keeping_digits
def power(base: Any, exponent: Any) -> Any:
    """`base ** exponent`."""
    base, exponent = operand(base), operand(exponent)
    if not isinstance(base, Scalar) and not isinstance(exponent, Scalar):
        return base**exponent
    dtype = _computing_type(base, exponent)
    times = scalar(exponent).number
    if type(times) is int and times >= 0 and (times <= 4 or not dtype.is_float):
        result, square = constant(1, dtype), cast(base, dtype)
        for bit in range(times.bit_length()):
            result = result * square if times >> bit & 1 else result
            square = square * square
        return result
    if dtype.is_float or (times is not None and times < 0):
        wide = at_least_float32(dtype)
        result = apply("pow", wide, [cast(base, wide), cast(exponent, wide)], op("math.powf", wide))
        return cast(result, dtype) if dtype.is_float else result
    if scalar(base).number == 2:
        return shift_left(constant(1, dtype), exponent)
    return power(base, exponent.known("the exponent of an integer", "cast the base to a float"))


def _refuse_floats(*values: Operand) -> None:
    if (dtype := common_type(*values)).is_float:
        raise refusal(
            f"this operation needs integers, not {dtype}",
            help="use `T.reinterpret` for a float's bits, or a cast for its value",
        )


def _bit_type(*values: Operand) -> DType:
    """As in NumPy, a narrow integer keeps its type beside a Python integer that it holds."""
    _refuse_floats(*values)
    own = [value.dtype.decoded for value in values if isinstance(value, Scalar)]
    numbers = [int(value) for value in values if not isinstance(value, Scalar)]
    keeps = len(own) == 1 and own[0] is not boolean and all(map(own[0].holds, numbers))
    return own[0] if keeps else common_type(*values)


def _integer_type(*values: Operand) -> DType:
    _refuse_floats(*values)
    return _computing_type(*values)


def _shift_type(value: Operand, count: Operand) -> DType:
    """A narrow integer keeps its type, unless a Python count would shift all its bits out."""
    dtype = _bit_type(value, count)
    keeps = isinstance(value, Scalar) and (isinstance(count, Scalar) or 0 <= count < dtype.bits)
    return dtype if keeps and dtype is not boolean else _computing_type(value, count)


def _bitwise(symbol: str, name: str) -> Callable[[Any, Any], Any]:
    @_on_bits(symbol, _bit_type)
    def bitwise(a: Scalar, b: Scalar) -> Scalar:
        return apply(symbol, a.dtype, [a, b], op(name, a.dtype))

    return bitwise


bitwise_and = _bitwise("&", "arith.andi")
bitwise_or = _bitwise("|", "arith.ori")
bitwise_xor = _bitwise("^", "arith.xori")


def bitwise_not(value: Any) -> Any:
    """Flips every bit, so it negates a bool."""
    value = operand(value)
    if not isinstance(value, Scalar):
        return not value if isinstance(value, bool) else ~int(value)
    return value ^ constant(-1, _bit_type(value))


def _shift(symbol: str, name: str, a: Scalar, count: Scalar) -> Scalar:
    """LLVM leaves a shift by the width or more undefined. A negative count is such a shift."""
    if count.number is not None and count.number < 0:
        raise refusal(f"cannot shift by {count.number} places")
    last = constant(a.dtype.bits - 1, a.dtype)
    shifted = apply(symbol, a.dtype, [a, minimum(count, last)], op(name, a.dtype))
    if name == "arith.shrsi":
        sign = apply(symbol, a.dtype, [a, last], op(name, a.dtype))
        return shifted if count.number is not None else select(count < 0, sign, shifted)
    is_outside = (count > last) | (count < 0) if count.dtype.is_signed else count > last
    return cast(select(is_outside, constant(0, a.dtype), shifted), a.dtype)


@_on_bits("<<", _shift_type)
def shift_left(a: Scalar, count: Scalar) -> Scalar:
    if count.number is not None and 0 <= count.number < a.dtype.bits - 1:
        return cast(a * constant(1 << int(count.number), a.dtype), a.dtype)
    return _shift("<<", "arith.shli", a, count)


@_on_bits(">>", _shift_type)
def shift_right(a: Scalar, count: Scalar) -> Scalar:
    return _shift(">>", "arith.shrsi" if a.dtype.is_signed else "arith.shrui", a, count)


def _extreme(name: str) -> Callable[..., Any]:
    @_binary(name, lambda *values: _ordering_type(common_type(*values)))
    def pair(a: Scalar, b: Scalar) -> Scalar:
        suffix = "numf" if a.dtype.is_float else "si" if a.dtype.is_signed else "ui"
        return apply(name, a.dtype, [a, b], op(f"arith.{name}{suffix}", a.dtype))

    def extreme(first: Any, second: Any, *more: Any) -> Any:
        """A NaN loses to any number."""
        return functools.reduce(pair, more, pair(first, second))

    return extreme


def _ordering_type(dtype: DType) -> DType:
    return float32 if dtype.is_fp8 else dtype


minimum = _extreme("min")
maximum = _extreme("max")


@keeping_digits
def negate(value: Any) -> Scalar:
    value = scalar(value)
    if value.dtype.is_float and value.number is not None:
        return constant(-value.number, value.dtype)
    value = cast(value, _computing_type(value))
    if value.dtype.is_float:
        return apply("negate", value.dtype, [value], op("arith.negf", value.dtype))
    return cast(constant(0, value.dtype) - value, value.dtype)


@keeping_digits
def absolute(value: Any) -> Any:
    value = operand(value)
    if not isinstance(value, Scalar):
        return abs(value)
    dtype = _computing_type(value)
    if dtype.is_float:
        wide = at_least_float32(dtype)
        return cast(apply("abs", wide, [cast(value, wide)], op("math.absf", wide)), dtype)
    return maximum(value, -value) if value.dtype.is_signed else cast(value, dtype)


def _comparison(symbol: str) -> Callable[[Any, Any], Any]:
    def compare(left: Any, right: Any) -> Any:
        if symbol in ("==", "!=") and (right is None or isinstance(right, str)):
            return symbol == "!="
        left, right = operand(left), operand(right)
        dtype = _ordering_type(common_type(left, right))
        signed = [x for x in (left, right) if _may_be_negative(x)]
        if dtype.kind == "uint" and signed:
            if dtype is uint64:
                sides = (-1, 0) if signed[0] is left else (0, -1)
                alike = compare(cast(left, dtype), cast(right, dtype))
                return select(signed[0] < 0, MEANINGS[symbol](*sides), alike)
            dtype = int64 if dtype.bits == 32 else int32
        predicate = _PREDICATES[symbol][2 if dtype.is_float else 0 if dtype.is_signed else 1]
        emit = op("arith.cmpf" if dtype.is_float else "arith.cmpi", boolean, predicate=predicate)
        return apply(symbol, boolean, [cast(left, dtype), cast(right, dtype)], emit)

    return compare


def _may_be_negative(value: Operand) -> bool:
    return value.dtype.is_signed if isinstance(value, Scalar) else value < 0


equal = _comparison("==")
not_equal = _comparison("!=")
less = _comparison("<")
less_equal = _comparison("<=")


def truth(value: Any) -> bool | Scalar:
    """Python's truth of anything: a bool if it is known, else a bool scalar."""
    value = value.read() if isinstance(value, Place) else value
    if isinstance(value, Scalar):
        return cast(value, boolean) if value.number is None else bool(value.number)
    return bool(value)


def logical_not(value: Any) -> Any:
    condition = truth(value)
    return ~condition if isinstance(condition, Scalar) else not condition


def _joined(join: Callable[[Any, Any], Any], neutral: bool, conditions: Sequence[Any]) -> Any:
    tests = [test for test in map(truth, conditions) if test is not neutral]
    if any(isinstance(test, bool) for test in tests):
        return not neutral
    return functools.reduce(join, tests) if tests else neutral


def all_of(*conditions: Any) -> Any:
    """Whether all hold. Every one is evaluated."""
    return _joined(bitwise_and, True, conditions)


def any_of(*conditions: Any) -> Any:
    """Whether any holds. Every one is evaluated."""
    return _joined(bitwise_or, False, conditions)


def select(condition: Any, yes: Any, no: Any) -> Any:
    """`yes` where the condition holds, else `no`. Both are evaluated."""
    test = truth(operand(condition))
    return keeping_digits(functools.partial(_select, test))(yes, no)


def _select(test: bool | Scalar, yes: Operand, no: Operand) -> Any:
    if isinstance(test, bool) and not isinstance(yes, Scalar) and not isinstance(no, Scalar):
        return yes if test else no
    dtype = common_type(yes, no)
    yes, no = cast(yes, dtype), cast(no, dtype)
    if isinstance(test, bool):
        return yes if test else no
    # The passes read thread ranges and masks from conjunctions.
    if dtype is boolean and (no is test or no.number is False):
        return test & yes
    if dtype is boolean and (yes is test or yes.number is True):
        return test | no
    return apply("select", dtype, [test, yes, no], op("arith.select", dtype))
