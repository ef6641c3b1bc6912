"""Run-time numbers.

A scalar that depends only on constants, dynamic sizes and scalar arguments is an expression: the
host can compute with it, and each kernel emits it where it is used. Any other is an SSA value.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from mlir import ir

from tilewright_ir.builders import enum_attr
from tilewright_ir.linear import Int

from ..errors import CompileError
from .dtypes import (
    DType,
    Number,
    boolean,
    float4_e2m1fn,
    float8_e8m0fnu,
    float32,
    float64,
    int32,
    literal_type,
    promote,
)
from .linear import opaque
from .places import describe_error, refusal
from .sizes import MEANINGS
from .trace import Scope, current, in_kernel

MAX_EXPRESSION_NODES = 256


class NotConstant(CompileError):
    """A run-time value stood where the compiler must know the number."""

    def __init__(self, text: str, sources: frozenset[object] = frozenset()) -> None:
        super().__init__(text)
        self.sources = sources


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        from . import arithmetic

        function, operands = getattr(arithmetic, name), operands[::-1] if reflected else operands
        if any(getattr(getattr(each, "dtype", 0), "lanes", 1) > 1 for each in operands):
            from .vectors import lanewise

            function = lanewise(function)
        return function(*operands)

    return method


class Operators:
    """Python's operators, for whatever stands for a run-time number."""

    # NumPy scalars then leave mixed arithmetic to the reflected operators.
    __array_ufunc__ = None

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", True)
    __mod__, __rmod__ = _method("floormod"), _method("floormod", True)
    __divmod__, __rdivmod__ = _method("floordivmod"), _method("floordivmod", True)
    __pow__, __rpow__ = _method("power"), _method("power", True)
    __lshift__, __rlshift__ = _method("shift_left"), _method("shift_left", True)
    __rshift__, __rrshift__ = _method("shift_right"), _method("shift_right", True)
    __and__, __rand__ = _method("bitwise_and"), _method("bitwise_and", True)
    __or__, __ror__ = _method("bitwise_or"), _method("bitwise_or", True)
    __xor__, __rxor__ = _method("bitwise_xor"), _method("bitwise_xor", True)
    __lt__, __gt__ = _method("less"), _method("less", True)
    __le__, __ge__ = _method("less_equal"), _method("less_equal", True)
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __neg__, __invert__, __abs__ = _method("negate"), _method("bitwise_not"), _method("absolute")

    def __pos__(self) -> Scalar:
        return scalar(self)

    def __hash__(self) -> int:
        return id(self)


class Scalar(Operators):
    """One number in each thread."""

    def __init__(
        self,
        dtype: DType,
        value: ir.Value | None = None,
        sources: frozenset[object] = frozenset(),
        linear: Int | None = None,
    ) -> None:
        self.dtype = dtype.stored
        self.sources = sources
        """The loops and variables that it was computed from."""
        self.linear = linear or Int.unknown(None)
        self.number: Number | None = None
        self.precise: Scalar | None = None
        """What it is in a wider type, if Python's numbers went into it and left its width open."""
        self.operator = ""
        self.operands: tuple[Scalar, ...] = ()
        self.nodes = 1
        self._emit: Callable[..., ir.Value] | None = None
        self._key: object = object()
        self._value = value
        self._scope: Scope | None = None if value is None else current().inner

    @property
    def is_expression(self) -> bool:
        return self._scope is None

    @property
    def is_visible(self) -> bool:
        """Whether the block being built can use it."""
        return self._scope is None or self._scope.is_visible

    @property
    def value(self) -> ir.Value:
        """The SSA value, in the block being built."""
        if self._scope is None:
            return current().once(self._key, self._emitted)
        if not self._scope.is_visible:
            raise refusal(
                "a value is used outside the loop, branch or kernel that computed it",
                help="keep it in a `T.alloc_var` made before that block, or in a buffer",
            )
        return self._value

    def _emitted(self) -> ir.Value:
        assert self._emit is not None
        return self._emit(*(operand.value for operand in self.operands))

    def astype(self, dtype: object) -> Scalar:
        return DType(dtype)(self)

    def known(self, what: str, help: str = "") -> Number:
        """The number, which `what` needs at compile time."""
        if self.number is None:
            message = f"{what} must be known at compile time, but this is a run-time {self.dtype}"
            raise NotConstant(describe_error(message, help=help), self.sources)
        return self.number

    def __bool__(self) -> bool:
        advice = "decorate the function with `@T.macro`, or use `T.if_then_else`, `&` and `|`"
        return bool(self.known("a condition in plain Python code", advice))

    def __hash__(self) -> int:
        # Hashed by identity, it would silently miss the equal key of a dictionary or set.
        advice = "compare it with `==`, or index a buffer"
        return hash(self.known("a key in Python", advice)) if in_kernel() else id(self)

    def __index__(self) -> int:
        return int(self.known("an integer that Python uses", "index a buffer, or use `T.serial`"))

    def __float__(self) -> float:
        return float(self.known("a number that Python uses", "use the maths functions of `T`"))

    def __repr__(self) -> str:
        if self.number is not None:
            return repr(self.number)
        if not self.is_expression:
            return f"<run-time {self.dtype}>"
        if self.operator.isidentifier():
            return f"{self.operator}({', '.join(map(repr, self.operands))})"
        return f"({f' {self.operator} '.join(map(repr, self.operands))})"


Operand = Scalar | Number


class Symbol(Scalar):
    """A dynamic size, which is known by its name, or a scalar argument."""

    def __init__(self, name: str, dtype: DType, is_size: bool) -> None:
        super().__init__(dtype, linear=opaque(name, is_size))
        self.name = name
        self.is_size = is_size

    def _emitted(self) -> ir.Value:
        return current().launch.argument(self)

    def __repr__(self) -> str:
        return self.name


def split_names(names: str) -> list[str]:
    parts = names.replace(",", " ").split() if isinstance(names, str) else []
    if not parts:
        raise refusal(f'a size needs a name such as "m", not {names!r}')
    return parts


def dynamic(name: str, dtype: object = int32) -> Any:
    """A size that each launch takes from its arguments. `"m, n"` gives a tuple."""
    kind = DType(dtype)
    if kind.kind not in ("int", "uint"):
        raise refusal(f"a dynamic size is an integer, not {kind}")
    sizes = tuple(kind(Symbol(part, int32, is_size=True)) for part in split_names(name))
    return sizes[0] if len(sizes) == 1 else sizes


def plain(value: Any) -> Any:
    """A NumPy scalar as a Python number, a variable as its value, anything else unchanged."""
    if isinstance(value, np.generic):
        return value.item()
    return value.read() if isinstance(value, Place) else value


class Place(Operators):
    """Somewhere that a name can stand for, so that assigning to the name stores there."""

    def read(self) -> Scalar:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return bool(self.read())


def operand(value: Any) -> Operand:
    value = plain(value)
    if isinstance(value, Scalar | int | float):
        return value
    if hasattr(value, "undeclared"):
        raise value.undeclared()
    if hasattr(value, "lanes"):
        raise refusal(f"one number is needed here, not a {value.dtype}", help="take a lane: `x[0]`")
    if hasattr(value, "storage"):
        advice = "index it, as in `for i, j in T.Parallel(...): y[i, j] = x[i, j] + 1`"
        raise refusal(f"`{value.name}` is a buffer, where one number is needed", help=advice)
    raise refusal(f"a number is needed here, not a {type(value).__name__}")


def scalar(value: Any) -> Scalar:
    value = operand(value)
    if isinstance(value, Scalar):
        return value
    number = constant(value, literal_type(value))
    return with_precise(number, constant(value, float64)) if isinstance(value, float) else number


def with_precise(value: Scalar, precise: Scalar | None) -> Scalar:
    result = copy.copy(value)
    result.precise = precise
    return result


def is_typed_float(value: Operand) -> bool:
    """Whether it is a float whose width the author chose, unlike that of `0.1 * i`."""
    return isinstance(value, Scalar) and value.dtype.is_float and value.precise is None


def keeping_digits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a float32 result that no typed float went into be a float64 where it meets one.

    Both are built, and the one that nothing uses goes.
    """

    @functools.wraps(function)
    def both(*values: Any) -> Any:
        values = tuple(map(operand, values))
        result = function(*values)
        is_single = isinstance(result, Scalar) and result.dtype is float32
        if not is_single or any(map(is_typed_float, values)):
            return result
        return with_precise(result, function(*map(float64, values)))

    return both


def common_type(*values: Operand) -> DType:
    scalars = [value for value in values if isinstance(value, Scalar)]
    loose = [value for value in scalars if value.dtype.is_float and not is_typed_float(value)]
    typed = [x.dtype.decoded for x in scalars if not any(x is other for other in loose)]
    dtype = functools.reduce(promote, typed) if typed else None
    for number in [value for value in values if not isinstance(value, Scalar)] + [0.0] * len(loose):
        own = literal_type(number, dtype)
        dtype = promote(dtype or own, own)
    assert dtype is not None
    return dtype


def static(value: Any) -> int | None:
    """The value of an integer that is known at compile time."""
    value = plain(value)
    number = value.number if isinstance(value, Scalar) else value
    return int(number) if isinstance(number, int) else None


def static_int(value: Any, what: str, least: int | None = None) -> int:
    value = plain(value)
    number = value.known(what) if isinstance(value, Scalar) else value
    if not isinstance(number, int):
        raise refusal(f"{what} must be an integer, not {number!r}")
    if least is not None and number < least:
        raise refusal(f"{what} must be at least {least}, not {number}")
    return int(number)


def integer(value: Any, what: str) -> int | Scalar:
    """A Python integer if the value is known, else an integer scalar."""
    value = operand(value)
    if isinstance(value, float) or (isinstance(value, Scalar) and value.dtype.is_float):
        kind = value.dtype if isinstance(value, Scalar) else "a float"
        raise refusal(f"{what} must be an integer, not {kind}", help="divide with `//`, or cast")
    known = static(value)
    return value if known is None else known


def difference(high: int | Scalar, low: int | Scalar) -> int | Scalar:
    """`high - low`, as a Python integer if the run-time parts cancel."""
    form = scalar(high).linear - scalar(low).linear
    return form.const if form.is_constant else high - low


def constant(number: Number, dtype: DType) -> Scalar:
    """The number, converted as a cast would convert it."""
    dtype = dtype.stored
    number = _converted(number, dtype)
    form = opaque(repr(number)) if isinstance(number, float) else Int(int(number))
    result = Scalar(dtype, linear=form)
    result.number, result._key = number, (dtype, form)
    result._emit = lambda: current().value(
        "arith.constant", [], dtype.mlir(), {"value": constant_attribute(number, dtype)}
    )
    return result


def constant_attribute(number: Number, dtype: DType) -> ir.Attribute:
    if dtype.is_float and dtype.is_coded:
        number = int(np.array(number, dtype.numpy).view(np.uint8))
    elif dtype.is_float:
        return ir.FloatAttr.get(dtype.mlir(), float(number), loc=current().location())
    half = 1 << dtype.mlir().width - 1
    return ir.IntegerAttr.get(dtype.mlir(), (int(number) + half) % (2 * half) - half)


def _converted(number: Number, dtype: DType) -> Number:
    if dtype is boolean:
        return bool(number)
    least, greatest = dtype.limits
    if not dtype.is_float:
        if isinstance(number, float):
            return 0 if math.isnan(number) else int(min(max(number, least), greatest))
        return int((number - least) % (1 << dtype.bits) + least)
    if isinstance(number, float) and math.isnan(number):
        return greatest if dtype is float4_e2m1fn else number
    if dtype is float8_e8m0fnu:
        fraction, exponent = math.frexp(min(max(abs(number), least), greatest))
        return math.ldexp(1, exponent - (fraction == 0.5))
    rounded = abs(number)
    if 0 < rounded <= 2 * greatest and rounded != math.inf:
        # Rounds once, straight to the type's spacing at this magnitude.
        info = ml_dtypes.finfo(dtype.numpy)
        exponent = rounded.bit_length() if isinstance(rounded, int) else math.frexp(rounded)[1]
        step = max(exponent - 1, int(info.minexp)) - int(info.nmant)
        if isinstance(rounded, float):
            rounded = math.ldexp(round(math.ldexp(rounded, -step)), step)
        elif step > 0:
            odd = rounded >> step & 1
            rounded = (rounded + (1 << step - 1) - 1 + odd) >> step << step
    if rounded > greatest:
        rounded = greatest if dtype.saturates else math.inf
    return math.copysign(rounded, number if isinstance(number, float) else (number >= 0) - 0.5)


def apply(
    operator: str,
    dtype: DType,
    operands: Sequence[Scalar],
    emit: Callable[..., ir.Value],
    linear: Int | None = None,
) -> Scalar:
    """A pure function of scalars. `emit` builds it from their SSA values."""
    numbers = [x.number for x in operands]
    if operator in MEANINGS and not dtype.is_float and None not in numbers:
        return constant(MEANINGS[operator](*numbers), dtype)
    linear = linear or opaque(operator, dtype, *(p for x in operands for p in (x.dtype, x.linear)))
    nodes = 1 + sum(x.nodes for x in operands)
    if all(x.is_expression for x in operands) and nodes <= MAX_EXPRESSION_NODES:
        result = Scalar(dtype, linear=linear)
        result._emit, result.nodes = emit, nodes
    elif all(x.is_expression for x in operands) and not in_kernel():
        raise refusal(
            f"this size takes more than {MAX_EXPRESSION_NODES} operations, when written out",
            help="compute it inside the kernel, or on the host and pass it as a scalar",
        )
    else:
        sources = frozenset().union(*(x.sources for x in operands))
        result = Scalar(dtype, emit(*(x.value for x in operands)), sources, linear)
    result.operator, result.operands = operator, tuple(operands)
    return result


def op(
    name: str, dtype: DType, speculatable: bool = True, fastmath: str = "", **attributes: Any
) -> Callable[..., ir.Value]:
    """An `emit` for `apply` that builds one op."""

    def emit(*values: ir.Value) -> ir.Value:
        flags = {"fastmath": enum_attr("Arith_FastMathAttr", fastmath)} if fastmath else {}
        return current().value(name, values, dtype.mlir(), attributes | flags, speculatable)

    return emit


def intrinsic(name: str, dtype: DType) -> Callable[..., ir.Value]:
    """An `emit` for `apply` that calls a pure LLVM intrinsic."""

    def emit(*values: ir.Value) -> ir.Value:
        attributes = {
            "intrin": name,
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(values), 0]),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        }
        return current().value("llvm.call_intrinsic", values, dtype.mlir(), attributes)

    return emit
