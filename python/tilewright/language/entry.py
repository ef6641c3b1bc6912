"""From a Python function and its arguments to a `PrimFunc`."""

from __future__ import annotations

import ast
import inspect
import operator
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..errors import LaunchError
from .builder import Builder, PrimFunc
from .dtypes import DType, float32, int32
from .places import refusal
from .scalars import Symbol, split_names
from .specs import TensorSpec, ptr
from .walker.expressions import evaluate
from .walker.frames import Frame, Lessons, Restart, Slot, Walk
from .walker.functions import new_frame, run_body, until_settled
from .walker.source import source_of, surroundings

Probe = tuple[str, str, int | None]
"""A fact about an argument: a name, `shape`, `strides`, `ndim` or `dtype`, and perhaps an axis."""


def observe(actual: Any, kind: str, dim: int | None) -> Any:
    """The fact that a probe asks of an array or a `T.Tensor(...)`, or None if there is none."""
    if kind == "ndim":
        return None if (shape := getattr(actual, "shape", None)) is None else len(shape)
    if kind != "strides" or isinstance(actual, TensorSpec):
        fact = getattr(actual, kind, None)
    elif hasattr(actual, "stride"):
        fact = actual.stride()
    else:
        fact = [step // actual.itemsize for step in getattr(actual, "strides", ())]
    if kind == "dtype" or fact is None:
        return fact
    # PyTorch's tracers give sizes as tensors or symbols.
    number = operator.index if hasattr(actual, "__dlpack__") else lambda size: size
    if dim is None:
        return tuple(map(number, fact))
    return number(fact[dim]) if dim < len(fact) else None


@dataclass(frozen=True, eq=False)
class Argument:
    """A run-time argument that no annotation has declared yet."""

    name: str
    actual: Any
    probes: dict[Probe, None]

    def fact(self, kind: str, dim: int | None = None) -> Any:
        self.probes[self.name, kind, dim] = None
        return observe(self.actual, kind, dim)

    def _needed(self, kind: str) -> Any:
        if (fact := self.fact(kind)) is None:
            raise refusal(f"this needs the {kind} of `{self.name}`, but no tensor was given for it")
        return fact

    @property
    def shape(self) -> Any:
        return self._needed("shape")

    @property
    def ndim(self) -> int:
        return int(self._needed("ndim"))

    @property
    def dtype(self) -> DType:
        return DType(self._needed("dtype"))

    def __getitem__(self, key: Any) -> Any:
        raise self.undeclared()

    def __setitem__(self, key: Any, value: Any) -> None:
        raise self.undeclared()

    def undeclared(self) -> Exception:
        advice = f"first write `{self.name}: T.Tensor(shape, dtype)`"
        return refusal(f"`{self.name}` is used before it is declared", help=advice)


class _Unsolved(Symbol):
    """A `T.const` whose annotation has not been reached."""


class Entry:
    """Builds one function for one set of arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        values: Mapping[str, Any],
        sizes: Mapping[str, Any] | None = None,
        defining: Mapping[str, Any] | None = None,
        is_annotated: bool = False,
    ) -> None:
        """With `is_annotated`, the signature must declare every parameter."""
        if hasattr(function, "__wrapped__"):
            raise refusal(
                f"another decorator hides the source of `{function.__name__}`",
                help="put that decorator above this one",
            )
        self._is_annotated = is_annotated
        self._function, self._source = function, source_of(function)
        self._values, self._sizes = values, dict(sizes or {})
        self._outer = ChainMap(dict(defining or {}), surroundings(function))  # type: ignore[arg-type]
        self._unsolved: set[str] = set()
        self._left_out: set[str] = set()
        """The `T.const` sizes of tensors for which None was passed. They may stay unknown."""
        self.constants: set[str] = set()

    def build(self) -> PrimFunc:
        token = _building.set(self)
        try:
            func: PrimFunc = until_settled(self._walk)
        finally:
            _building.reset(token)
        return func

    def _walk(self, lessons: Lessons) -> PrimFunc:
        node, self._lessons, self._unsolved = self._source.node, lessons, set()
        walk = Walk(lessons, False, self.declare, self._check_sizes, lambda: bool(self._unsolved))
        self._builder = Builder(self._function.__name__)
        with self._builder, new_frame(self._source, self._outer, walk) as frame:
            frame.is_entry = True
            frame.slots.update((name, Slot(value)) for name, value in self._values.items())
            for arg in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
                self._declare_parameter(arg, frame)
            frame.cursor.node = node
            result = run_body(node, frame)
            if lessons.are_new:
                raise Restart
            if result is not None:
                frame.cursor.node = _last_return(node)
                self._builder.returns(*(result if isinstance(result, tuple | list) else [result]))
                frame.cursor.node = node
            return self._builder.finish({name: n for n, name in enumerate(self._values)})

    def _declare_parameter(self, arg: ast.arg, frame: Frame) -> None:
        frame.cursor.node, value = arg, self._values[arg.arg]
        if not isinstance(value, Argument):
            return
        annotation = self._function.__annotations__.get(arg.arg)
        if arg.annotation is not None and type(annotation) is str:
            annotation = evaluate(arg.annotation, frame)
            annotation = DType(annotation) if isinstance(annotation, str) else annotation
        declared = self.declare(arg.arg, value, annotation)
        if self._is_annotated and declared is value and annotation is not ptr:
            raise refusal(
                f"the parameter `{arg.arg}` is declared as neither a tensor nor a scalar",
                help="annotate it with `T.Tensor(shape, dtype)`, or a type such as `T.int32`",
            )
        frame.slots[arg.arg] = Slot(declared)

    def declare(self, name: str, value: Any, annotation: Any) -> Any:
        """What a parameter is, once it has this annotation."""
        if not isinstance(annotation, TensorSpec | DType) or name not in self._values:
            return value
        if value is not None and not isinstance(value, Argument):
            raise refusal(f"`{name}` is already declared, or has been assigned to")
        if isinstance(annotation, DType):
            return self._builder.scalar(name, annotation)
        for kind, sizes in (("shape", annotation.shape), ("strides", annotation.strides or ())):
            for dim, size in enumerate(sizes):
                if not isinstance(size, _Unsolved) or size.name in self._sizes:
                    continue
                if value is None:
                    self._left_out.add(size.name)
                else:
                    self._solve(size.name, value, kind, dim, annotation)
        return self._builder.tensor(name, annotation)

    def _solve(self, name: str, argument: Argument, kind: str, dim: int, spec: TensorSpec) -> None:
        ndim, rank = observe(argument.actual, "ndim", None), len(spec.shape)
        if ndim is None and argument.actual is not None:
            raise LaunchError(
                f"{self._function.__name__} cannot take `{argument.name}`: "
                f"it must be an array, and is of type {type(argument.actual).__name__}"
            )
        if ndim not in (None, rank):
            raise refusal(f"`{argument.name}` has {ndim} dimensions, but is declared with {rank}")
        if (number := argument.fact(kind, dim)) is not None:
            if (dim == rank - 1) == (kind == "shape") and not isinstance(
                argument.actual, TensorSpec
            ):
                number = number * (2 if spec.dtype.bits == 4 else 1) // spec.dtype.lanes
            self._sizes[name], self._lessons.are_new = number, True

    def constant(self, name: str) -> Any:
        self.constants.add(name)
        if name in self._sizes:
            return self._sizes[name]
        self._unsolved.add(name)
        return _Unsolved(name, int32, is_size=True)

    def _check_sizes(self) -> None:
        if self._lessons.are_new and self._unsolved:
            raise Restart
        if missing := self._unsolved - self._left_out:
            name = min(missing)
            raise refusal(
                f"no argument gives `{name}`, which is a `T.const`",
                help=f"make it a size or stride of a tensor, or pass `{name}=` to `compile`",
            )


def _last_return(node: ast.AST) -> Any:
    return max((n for n in ast.walk(node) if isinstance(n, ast.Return)), key=lambda n: n.lineno)


_building: ContextVar[Entry | None] = ContextVar("entry", default=None)


def _entry(what: str) -> Entry:
    if (entry := _building.get()) is None:
        raise refusal(f"{what} belongs in a `@tw.jit` function that holds `with T.Kernel(...)`")
    return entry


def const(name: str, dtype: object = int32) -> Any:
    """A size that is read from the arguments and compiled in. `"m, n"` gives a tuple."""
    sizes = tuple(map(_entry("`T.const`").constant, split_names(name)))
    return sizes[0] if len(sizes) == 1 else sizes


def match_buffer(param: Any, shape: Any, dtype: object = float32, strides: Any = None) -> Any:
    """Declares a parameter as a tensor, as an annotation statement does. None stays None."""
    if param is None:
        return None
    if not isinstance(param, Argument):
        raise refusal("this needs a parameter of the function that has not been declared yet")
    return _entry("`T.match_buffer`").declare(
        param.name, param, TensorSpec.of(shape, dtype, strides)
    )


def prim_func(function: Callable[..., Any]) -> PrimFunc:
    """Builds a function whose parameters are annotated as tensors and scalars."""
    source_of(function)
    values = {name: Argument(name, None, {}) for name in inspect.signature(function).parameters}
    # Postponed annotations may name variables of the caller that the body never mentions.
    caller = sys._getframe(1)
    is_nested = (
        function.__code__ in caller.f_code.co_consts and caller.f_locals is not caller.f_globals
    )
    return Entry(
        function, values, None, caller.f_locals if is_nested else None, is_annotated=True
    ).build()
