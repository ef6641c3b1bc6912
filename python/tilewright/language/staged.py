"""Splits the arguments of a `jit` function into those compiled in and those passed at launch."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from ..errors import CompileError, LaunchError
from ..program import TensorParam
from .builder import PrimFunc
from .dtypes import DType
from .entry import Argument, Entry, Probe, observe
from .keys import Captures, frozen
from .specs import StridedTensor, Tensor, TensorSpec, ptr
from .walker.source import find_source, own_nodes, surroundings

_KERNEL_WORDS = frozenset(("Kernel", "ClusterKernel", "const", "match_buffer"))
_ABSENT = object()


@dataclass(frozen=True)
class Binding:
    key: Hashable
    """Equal keys give equal functions."""
    arguments: tuple[Any, ...]
    """What to launch with. None stands for a tensor that was left out."""
    make: Callable[[], Any]


def _is_array(value: Any) -> bool:
    return isinstance(value, TensorSpec) or hasattr(value, "__dlpack__")


class Staged:
    """A function under `tw.jit`: a factory that returns a `PrimFunc`, or one that holds kernels."""

    def __init__(self, fn: Any) -> None:
        if not callable(fn):
            advice = "its settings are keywords, as in `@tw.jit(out_idx=[-1])`"
            raise CompileError(f"`tw.jit` goes on a function, not on {fn!r}; {advice}")
        self._fn = (lambda: fn) if isinstance(fn, PrimFunc) else fn
        self.signature = inspect.signature(self._fn)
        self._name = getattr(fn, "__name__", "the function")
        parameters = self.signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._is_simple = all(
            p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters
        )
        self._defaults = {
            p.name: _ABSENT if p.default is p.empty else p.default for p in parameters
        }
        self.captures = Captures(self._fn)
        self._made: set[Hashable] = set()
        self._probes: dict[Hashable, list[Probe]] = {}
        self._built: dict[Hashable, tuple[PrimFunc, list[str]]] = {}

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        source = find_source(self._fn)
        return [] if source is None else list(own_nodes(source.node.body))  # type: ignore[arg-type]

    @cached_property
    def _declared(self) -> frozenset[str]:
        """The parameters that the source marks as run-time arguments."""
        names = {
            node.target.id
            for node in self._nodes
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
            if node.value is None and ast.unparse(node.annotation) not in vars(builtins)
        }
        matches = (
            n for n in self._nodes if isinstance(n, ast.Call) and _called(n) == "match_buffer"
        )
        names |= {ast.unparse(call.args[0]) for call in matches if call.args}
        names |= {name for name in self._defaults if self._is_annotated(name)}
        return frozenset(names & self._defaults.keys())

    def _is_annotated(self, name: str) -> bool:
        annotation = self.signature.parameters[name].annotation
        if isinstance(annotation, str) and not isinstance(annotation, DType):
            first, *path = re.split(r"[(\[]", annotation)[0].split(".")
            found = surroundings(self._fn).get(first)
            annotation = reduce(lambda owner, part: getattr(owner, part, None), path, found)
        markers = (ptr, Tensor, StridedTensor)
        return isinstance(annotation, TensorSpec | DType) or any(annotation is m for m in markers)

    @cached_property
    def is_factory(self) -> bool:
        calls = {_called(node) for node in self._nodes if isinstance(node, ast.Call)}
        decorators = {
            ast.unparse(decorator).rpartition(".")[2]
            for node in self._nodes
            if isinstance(node, ast.FunctionDef)
            for decorator in node.decorator_list
        }
        holds_kernels = bool(calls & _KERNEL_WORDS or self._declared)
        return not self._nodes or "prim_func" in decorators or not holds_kernels

    def bind(self, /, *args: Any, **kwargs: Any) -> Binding:
        """Tensors may be left out or be `T.Tensor(...)`, and a `T.const` be given by keyword."""
        captured = self.captures.key()
        if self.is_factory:
            given = frozen(tuple(self._factory_values(args, kwargs)))
            if (given, captured) not in self._made:
                captured = self.captures.renewed_key()
            return Binding((given, captured), (), lambda: self._fn(*args, **kwargs))
        values, sizes = self._values(args, kwargs)
        passed = {
            name: None if value is _ABSENT else value
            for name, value in values.items()
            if value is not None and (name in self._declared or _is_array(value))
        }
        known = tuple([name in passed or frozen(value) for name, value in values.items()])
        family = (known, frozen(sizes) if sizes else None, captured)
        key = self._key(family, passed)
        if key not in self._built:
            family = (*family[:2], self.captures.renewed_key())
            key = self._key(family, passed)
        if key not in self._built:
            key = self._build(family, values, passed, sizes)
        func, names = self._built[key]
        arguments = tuple([_launchable(passed.get(name)) for name in names])
        return Binding(key, arguments, lambda: func)

    def build(self, binding: Binding) -> PrimFunc:
        func = binding.make()
        if not isinstance(func, PrimFunc):
            raise CompileError(
                f"`{self._name}` returned {type(func).__name__}, but under `jit` it must "
                "return a `T.prim_func` or hold `with T.Kernel(...)` itself"
            )
        self._made.add(binding.key)
        return func

    def _factory_values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LaunchError(f"`{self._name}` cannot take these arguments: {error}") from None
        bound.apply_defaults()
        return bound.arguments.values()

    def _values(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The value of each parameter, and the keywords that name none."""
        if not self._is_simple:
            raise CompileError(
                f"`{self._name}` holds kernels, so it cannot take `/`, `*args` or `**kwargs`"
            )
        if len(args) > len(self._positional):
            raise LaunchError(
                f"`{self._name}` takes {len(self._positional)} arguments, not {len(args)}"
            )
        given = dict(zip(self._positional, args, strict=False))
        sizes: dict[str, Any] = {}
        for name, value in kwargs.items():
            if name in given:
                raise LaunchError(f"`{self._name}` got two values for `{name}`")
            (given if name in self._defaults else sizes)[name] = value
        return self._defaults | given, sizes

    def _key(self, family: Hashable, passed: dict[str, Any]) -> Hashable:
        probes = self._probes.get(family, ())
        facts = [observe(passed[name], kind, dim) for name, kind, dim in probes]
        return family, tuple([fact if type(fact) is int else repr(fact) for fact in facts])

    def _build(
        self,
        family: Hashable,
        values: dict[str, Any],
        passed: dict[str, Any],
        sizes: dict[str, Any],
    ) -> Hashable:
        for name, value in values.items():
            if value is _ABSENT and name not in passed:
                raise LaunchError(f"`{self._name}` needs the argument `{name}`")
        probes = dict.fromkeys(self._probes.get(family, ()))
        arguments = {name: Argument(name, actual, probes) for name, actual in passed.items()}
        entry = Entry(self._fn, values | arguments, sizes)
        func = entry.build()
        if unknown := sizes.keys() - entry.constants:
            raise LaunchError(
                f"`{self._name}` has no parameter or `T.const` named `{min(unknown)}`"
            )
        self._probes[family] = list(probes)
        names = [
            param.name
            for param in func.program.params
            if not isinstance(param, TensorParam) or param.source == "argument"
        ]
        key = self._key(family, passed)
        self._built[key] = func, names
        return key


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _launchable(value: Any) -> Any:
    return None if isinstance(value, TensorSpec) else value
