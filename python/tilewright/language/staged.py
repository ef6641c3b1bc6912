"""Splits the arguments of a `jit` function into those compiled in and those passed at launch."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ..errors import CompileError, LaunchError
from ..program import TensorParam
from ..tables import remember
from .builder import PrimFunc
from .captures.watch import Watch
from .dtypes import DType
from .entry import Argument, Entry, Probe, observe
from .keys import frozen
from .specs import StridedTensor, Tensor, TensorSpec, ptr
from .walker.source import find_source, own_nodes, source_of, surroundings

_KERNEL_WORDS = frozenset(("Kernel", "ClusterKernel", "const", "match_buffer"))
_FACTORY_WORDS = frozenset(("prim_func", "Builder"))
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
            p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters
        )
        self._keywords = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self._absent = dict.fromkeys(self.signature.parameters, _ABSENT)
        source = find_source(self._fn)
        nodes = [] if source is None else list(own_nodes(source.node.body))  # type: ignore[arg-type]
        self._declared = self._declared_names(nodes)
        """The parameters that are marked as run-time arguments."""
        self.is_factory = not self._holds_kernels(None if source is None else nodes)
        if not self.is_factory:
            source_of(self._fn)
        self.watch = Watch(self._fn, is_traced=True)
        self._probes: dict[Hashable, tuple[Probe, ...]] = {}
        self._built: dict[Hashable, PrimFunc] = {}

    def _declared_names(self, nodes: list[ast.AST]) -> frozenset[str]:
        names = {
            node.target.id
            for node in nodes
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
            if node.value is None and ast.unparse(node.annotation) not in vars(builtins)
        }
        matches = (n for n in nodes if isinstance(n, ast.Call) and _called(n) == "match_buffer")
        names |= {ast.unparse(call.args[0]) for call in matches if call.args}
        names |= {name for name in self._absent if self._is_annotated(name)}
        return frozenset(names & self._absent.keys())

    def _is_annotated(self, name: str) -> bool:
        annotation = self.signature.parameters[name].annotation
        if isinstance(annotation, str) and not isinstance(annotation, DType):
            first, *path = re.split(r"[(\[]", annotation)[0].split(".")
            function = inspect.unwrap(self._fn)
            found = surroundings(function).get(first) if hasattr(function, "__code__") else None
            annotation = reduce(lambda owner, part: getattr(owner, part, None), path, found)
        markers = (ptr, Tensor, StridedTensor)
        return isinstance(annotation, TensorSpec | DType) or any(annotation is m for m in markers)

    def _holds_kernels(self, nodes: list[ast.AST] | None) -> bool:
        """`nodes` is None for a function with no source, of which only the names are known."""
        if nodes is not None:
            words = {_called(node) for node in nodes if isinstance(node, ast.Call)}
            words |= {
                ast.unparse(decorator).rpartition(".")[2]
                for node in nodes
                if isinstance(node, ast.FunctionDef)
                for decorator in node.decorator_list
            }
        elif inspect.isfunction(self._fn):
            words = set(self._fn.__code__.co_names)
        else:
            return False
        return bool(words & _KERNEL_WORDS or self._declared) and words.isdisjoint(_FACTORY_WORDS)

    def bind(self, /, *args: Any, **kwargs: Any) -> Binding:
        """Tensors may be left out or be `T.Tensor(...)`, and a `T.const` be given by keyword."""
        if self.is_factory:
            family = self._family(self._factory_values(args, kwargs))
            binding = Binding(family, (), lambda: self._fn(*args, **kwargs))
            return binding if family is not None else _by_content(self.build(binding), ())
        values, sizes = self._values(args, kwargs)
        passed = {
            name: None if value is _ABSENT else value
            for name, value in values.items()
            if self.is_passed(name, value)
        }
        family = self._family({n: v for n, v in (values | sizes).items() if n not in passed})
        probes = self._probes.get(family, ())
        key = family, probes, _facts(probes, passed)
        if family is None or (func := self._built.get(key)) is None:
            func, probes = self._build(probes, values, passed, sizes)
            if family is None:
                return _by_content(func, _launch_arguments(func, passed))
            key = family, remember(self._probes, family, probes), _facts(probes, passed)
            remember(self._built, key, func)
        return Binding(key, _launch_arguments(func, passed), lambda: func)

    def build(self, binding: Binding) -> PrimFunc:
        with self.watch.tracing():
            func = binding.make()
        if not isinstance(func, PrimFunc):
            raise CompileError(
                f"`{self._name}` returned {type(func).__name__}, but under `jit` it must "
                "return a `T.prim_func` or hold `with T.Kernel(...)` itself"
            )
        return func

    def objects(self, given: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Those of a call's compile-time arguments that are not plain data."""
        return {n: v for n, v in given if not self.is_passed(n, v) and _plain_key(v) is None}

    def is_passed(self, name: str, value: Any) -> bool:
        return value is not None and (name in self._declared or _is_array(value))

    def _family(self, constants: Mapping[str, Any]) -> Hashable:
        """A key for all that a trace can read but the tensors, or None if there is none."""
        keys = {name: _plain_key(value) for name, value in constants.items()}
        state = self.watch.key({name: constants[name] for name in keys if keys[name] is None})
        return None if state is None else (state, *keys.items())

    def _factory_values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LaunchError(f"`{self._name}` cannot take these arguments: {error}") from None
        bound.apply_defaults()
        return bound.arguments

    def _values(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The value of each parameter, and the keywords that name none."""
        if not self._is_simple:
            raise CompileError(f"`{self._name}` holds kernels, so it cannot take `/` or `*args`")
        if len(args) > len(self._positional):
            raise LaunchError(
                f"`{self._name}` takes {len(self._positional)} arguments, not {len(args)}"
            )
        given = dict(zip(self._positional, args, strict=False))
        sizes: dict[str, Any] = {}
        for name, value in kwargs.items():
            if name in given:
                raise LaunchError(f"`{self._name}` got two values for `{name}`")
            (given if name in self._absent and name != self._keywords else sizes)[name] = value
        if self._keywords:
            given[self._keywords] = dict(sizes)
        return self._absent | self._defaults() | given, sizes

    def _defaults(self) -> dict[str, Any]:
        """As they are now, since they can be reassigned."""
        function = inspect.unwrap(self._fn)
        last = zip(reversed(self._positional), reversed(function.__defaults__ or ()), strict=False)
        return dict(last, **(function.__kwdefaults__ or {}))

    def _build(
        self,
        known: tuple[Probe, ...],
        values: dict[str, Any],
        passed: dict[str, Any],
        sizes: dict[str, Any],
    ) -> tuple[PrimFunc, tuple[Probe, ...]]:
        """The function, and the `known` probes with those that it made."""
        for name, value in values.items():
            if value is _ABSENT and name not in passed:
                raise LaunchError(f"`{self._name}` needs the argument `{name}`")
        probes = dict.fromkeys(known)
        arguments = {name: Argument(name, actual, probes) for name, actual in passed.items()}
        entry = Entry(self._fn, values | arguments, sizes)
        with self.watch.tracing():
            func = entry.build()
        if not self._keywords and (unknown := sizes.keys() - entry.constants):
            raise LaunchError(
                f"`{self._name}` has no parameter or `T.const` named `{min(unknown)}`"
            )
        return func, tuple(probes)


def _plain_key(value: Any) -> Hashable:
    """None for an object, and for an array, of which a factory may read only the shape."""
    try:
        return None if type(value) is np.ndarray else frozen(value)
    except TypeError:
        return None


def _facts(probes: Iterable[Probe], passed: Mapping[str, Any]) -> Hashable:
    facts = [observe(passed[name], kind, dim) for name, kind, dim in probes]
    return tuple([fact if type(fact) is int else repr(fact) for fact in facts])


def _by_content(func: PrimFunc, arguments: tuple[Any, ...]) -> Binding:
    return Binding((func.program, repr(func.pass_configs)), arguments, lambda: func)


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _launch_arguments(func: PrimFunc, passed: Mapping[str, Any]) -> tuple[Any, ...]:
    given = [
        passed.get(param.name)
        for param in func.program.params
        if not isinstance(param, TensorParam) or param.source == "argument"
    ]
    return tuple([None if isinstance(value, TensorSpec) else value for value in given])
