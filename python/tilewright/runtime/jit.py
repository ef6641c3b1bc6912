"""`compile`, `jit` and `check`: the ways from source to a kernel."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from tilewright import collector
from tilewright.errors import CompileError, LaunchError
from tilewright.language.builder import PrimFunc
from tilewright.language.keys import frozen, is_constant
from tilewright.language.staged import Staged
from tilewright.program import Program, TensorParam
from tilewright.runtime import _launcher
from tilewright.runtime.kernel import CHECK_OPTIONS, Kernel
from tilewright.runtime.machine import target_named
from tilewright.runtime.options import Options, PassConfigKey, flag_words
from tilewright.runtime.placeholders import recording_of
from tilewright.runtime.recording import Place, Values, is_number
from tilewright.runtime.routes import Router
from tilewright.runtime.torch_state import is_in_dynamo, outside_dynamo, token_for
from tilewright.tables import remember

if TYPE_CHECKING:
    from tilewright.sim import Report
    from tilewright.timeline import Timeline

OutIdx = int | Sequence[int] | None
PassConfigs = Mapping[Any, Any] | None

_TILELANG_SETTINGS = ("execution_backend", "target_host", "verbose", "compile_flags")
"""All but the last steer TileLang's tool chain, and have no effect."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of `compile` and `jit`."""

    out_idx: OutIdx = None
    target: str = "auto"
    pass_configs: PassConfigs = None

    @staticmethod
    def of(out_idx: OutIdx, target: str, configs: PassConfigs, rest: Mapping[str, Any]) -> Settings:
        if unknown := [name for name in rest if name not in _TILELANG_SETTINGS]:
            known = "out_idx, target and pass_configs"
            raise CompileError(f"there is no setting `{unknown[0]}`; there are {known}")
        Options.parse(configs)
        flags = {PassConfigKey.TL_DEVICE_COMPILE_FLAGS: rest.get("compile_flags")}
        return Settings(out_idx, target_named(target), _merged(configs or {}, flags))

    def apply(self, func: PrimFunc | Program) -> tuple[Program, str, Options]:
        """The arguments of `Kernel`."""
        if isinstance(func, JitFunction):
            raise CompileError("a `tw.jit` function compiles itself; call its `.compile(...)`")
        if isinstance(func, Program):
            func = PrimFunc(func, {}, {})
        if not isinstance(func, PrimFunc):
            name = getattr(func, "__name__", None) or f"a value of type {type(func).__name__}"
            raise CompileError(f"cannot compile {name}: it is not a `T.prim_func`")
        configs = _merged(func.pass_configs, self.pass_configs or {})
        return _with_outputs(func.program, self.out_idx), self.target, Options.parse(configs)


def _merged(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> dict[Any, Any]:
    """The second's switches win, and flags for C++ add up."""
    key = PassConfigKey.TL_DEVICE_COMPILE_FLAGS
    return {**first, **second, key: flag_words(first.get(key)) + flag_words(second.get(key))}


def compile(
    func: PrimFunc | Program,
    out_idx: OutIdx = None,
    target: str = "auto",
    pass_configs: PassConfigs = None,
    **tilelang_settings: Any,
) -> Kernel:
    """Compiles a `T.prim_func`, or the `program` of one after a pass of your own.

    Args:
        out_idx: The parameters that a call allocates and returns, instead of taking them.
        target: `auto`, or an architecture such as `sm_90a`, `sm_100a` or `sm_89`.
        pass_configs: Switches, by `PassConfigKey`.

    Raises:
        CompileError: If the kernel is ill-formed or does not fit the target.
    """
    return Kernel(*Settings.of(out_idx, target, pass_configs, tilelang_settings).apply(func))


class JitFunction:
    """A function under `tw.jit`. It is traced again when a value that it reads has changed.

    If the function returns a `T.prim_func`, a call gives the kernel. If it holds `T.Kernel`
    itself, a call launches it.
    """

    def __init__(self, fn: Callable[..., Any], settings: Settings) -> None:
        self.fn = fn
        self.staged = Staged(fn)
        self.watch = self.staged.watch
        self.settings = settings
        self.name = getattr(fn, "__name__", "the function")
        self.token = token_for(self)
        self.routes = Router(self.name)
        self._kernels: dict[Hashable, Kernel] = {}
        self._by_source: MutableMapping[Hashable, Kernel] = weakref.WeakValueDictionary()
        functools.update_wrapper(self, fn, updated=())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, token=token_for(self))

    @property
    def signature(self) -> inspect.Signature:
        return self.staged.signature

    @property
    def out_idx(self) -> OutIdx:
        return self.settings.out_idx

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        staged = self.staged
        if is_in_dynamo():
            from tilewright.runtime import torch_compile

            if staged.is_factory:
                return torch_compile.Made(self.token, args, kwargs)
            return torch_compile.call(self.token, args, kwargs)
        if staged.is_factory:
            return self.resolve(*args, **kwargs)[0]
        if (result := self.routes.take(args, kwargs, staged.watch.last())) is not NotImplemented:
            return result
        return self._call(args, kwargs)

    @outside_dynamo
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that passes objects, or is like no earlier one."""
        staged, given = self.staged, Values(args, kwargs)
        names = dict[Place, str](enumerate(staged.signature.parameters))
        places = [(at, names.get(at, str(at)), value) for at, value in given.items()]
        objects = staged.objects((name, value) for _, name, value in places)
        if (state := staged.watch.key(objects)) is None:
            if recording := recording_of([value for *_, value in places]):
                recording.hinder("what its function reads cannot be watched")
            return self._perform(*args, **kwargs)
        # The state stands for what the launcher cannot compare, so a route need not keep that.
        passed = [place for place, name, value in places if staged.is_passed(name, value)]
        hidden = {
            place: None if name in objects else frozen(value)
            for place, name, value in places
            if place not in passed and not _is_literal(value)
        }
        if hidden:
            state = state, *hidden.items()
            args = tuple([None if place in hidden else x for place, x in enumerate(args)])
            kwargs = {name: None if name in hidden else x for name, x in kwargs.items()}
        if (result := self.routes.take(args, kwargs, state)) is not NotImplemented:
            return result
        return self._run(given, Values(args, kwargs), state, passed)

    def _run(self, given: Values, shown: Values, state: Hashable, passed: list[Place]) -> Any:
        """`shown` is what routes see of the call, and `passed` what its kernel takes."""
        kept = given.mapped(lambda place, value: None if place in passed else value)

        def perform(*args: Any, **kwargs: Any) -> Any:
            return self._perform(
                *[args[at] if at in passed else x for at, x in enumerate(kept.args)],
                **{name: (kwargs if name in passed else kept.keywords)[name] for name in kwargs},
            )

        return self.routes.run(perform, *shown, state, passed)

    def _perform(self, /, *args: Any, **kwargs: Any) -> Any:
        kernel, arguments = self.resolve(*args, **kwargs)
        return kernel(*arguments)

    def compile(self, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel, not launched. Tensors may be left out, and `T.const` sizes given by name."""
        return self.resolve(*args, **kwargs)[0]

    def trace(self, *args: Any, **kwargs: Any) -> Timeline:
        """Runs a call, and records a timeline. It also takes the keywords of `Kernel.trace`."""
        from tilewright.timeline.recording import record_function

        return record_function(self, args, kwargs)

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        """The function as built, before any pass. TileLang's name for it."""
        return self.staged.build(self.staged.bind(*args, **kwargs))

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def resolve(self, *args: Any, **kwargs: Any) -> tuple[Kernel, tuple[Any, ...]]:
        """The kernel of a call, and the arguments that it takes."""
        binding = self.staged.bind(*args, **kwargs)
        if (kernel := self._kernels.get(binding.key)) is None:
            with collector.paused():
                recipe = self.settings.apply(self.staged.build(binding))
                kernel = self._by_source.get(recipe) or Kernel(*recipe)
            self._by_source[recipe] = remember(self._kernels, binding.key, kernel)
        return kernel, binding.arguments


_launcher.call_by_routes(JitFunction, True)


@overload
def jit(fn: Callable[..., Any], /) -> JitFunction: ...
@overload
def jit(
    *, out_idx: OutIdx = ..., target: str = ..., pass_configs: PassConfigs = ..., **rest: Any
) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    out_idx: OutIdx = None,
    target: str = "auto",
    pass_configs: PassConfigs = None,
    **tilelang_settings: Any,
) -> JitFunction | Callable[[Callable[..., Any]], JitFunction]:
    """Makes a function compile on demand. It takes the keywords of `compile`."""
    settings = Settings.of(out_idx, target, pass_configs, tilelang_settings)
    return (
        functools.partial(JitFunction, settings=settings)
        if fn is None
        else JitFunction(fn, settings)
    )


def check(kernel: Kernel | JitFunction | PrimFunc, *args: Any, **options: Any) -> Report:
    """Simulates a call on copies of its arguments, and reports races, deadlocks and the like.

    Args:
        kernel: A kernel, a `T.prim_func`, or a `tw.jit` function that holds `T.Kernel`.
        options: `blocks`, `step_limit` and `progress`, as `tw.sim.run` takes them. Other keywords
            go to the `tw.jit` function.
    """
    passed = {n: options.pop(n) for n in CHECK_OPTIONS if n in options}
    if isinstance(kernel, JitFunction):
        if kernel.staged.is_factory:
            raise LaunchError("this function makes kernels; call it, and check the one it gives")
        compiled, arguments = kernel.resolve(*args, **options)
        return compiled.check(*arguments, **passed)
    compiled = kernel if isinstance(kernel, Kernel) else compile(kernel)
    return compiled.check(*args, **passed, **options)


def _is_literal(value: Any) -> bool:
    """Whether the launcher tells it from any value that could compile differently."""
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or is_number(value) or (is_constant(value) and _is_named(value))


def _is_named(value: Any) -> bool:
    return isinstance(value, str | np.dtype) or type(value).__name__ == "dtype"


def _with_outputs(program: Program, out_idx: OutIdx) -> Program:
    indices = [] if out_idx is None else out_idx if isinstance(out_idx, Sequence) else [out_idx]
    if indices and program.returns:
        raise CompileError(f"{program.name} returns its outputs itself, so it takes no out_idx")
    params, returns = list(program.params), list(program.returns)
    count = sum(getattr(param, "source", "argument") == "argument" for param in params)
    for index in indices:
        if not isinstance(index, numbers.Integral) or not -count <= index < count:
            raise CompileError(f"out_idx has {index!r}, and {program.name} has {count} parameters")
        param = params[index % count]
        if not isinstance(param, TensorParam) or param.source != "argument":
            fault = " twice" if isinstance(param, TensorParam) else ", which is a scalar"
            raise CompileError(f"out_idx names `{param.name}` of {program.name}{fault}")
        params[index % count] = dataclasses.replace(param, source="output")
        returns.append(param.name)
    return dataclasses.replace(program, params=tuple(params), returns=tuple(returns))
