"""The decorator, and TileLang's other ways to start a search."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from types import NoneType
from typing import Any

from tilewright.autotuner.search import Config, Method, Recipe, Search, Tuning
from tilewright.errors import CompileError
from tilewright.language.builder import PrimFunc
from tilewright.runtime.jit import JitFunction, OutIdx, PassConfigs, Settings
from tilewright.runtime.kernel import Kernel

Space = Sequence[Config] | Mapping[str, Sequence[Any]]
Configs = Space | Callable[..., Space]

_PASS_CONFIGS = "pass_configs"
_TILELANG_ONLY = (
    "backend",
    "cache_input_tensors",
    "enable_grouped_compile",
    "group_compile_size",
    "use_pipeline",
)
"""They steer how TileLang spends its time, and change no outcome."""

_OPTION_TYPES: dict[str, Any] = {
    **dict.fromkeys(("warmup", "rep", "timeout", "early_stop_factor"), Real),
    **dict.fromkeys(("rtol", "atol", "max_mismatched_ratio"), Real),
    **dict.fromkeys(
        ("supply_prog", "ref_prog", "manual_check_prog", "timer"), (Callable, NoneType)
    ),
    "executor": (Executor, NoneType),
}

_inputs: ContextVar[Sequence[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Gives the arguments to tune on, for searches that are not started by a launch."""
    token = _inputs.set(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)
    try:
        yield
    finally:
        _inputs.reset(token)


class TunedFunction(JitFunction):
    """A `tw.jit` function whose tuned parameters are chosen by a search at its first call."""

    def __init__(self, fn: Any, settings: Settings, configs: Configs, method: Method) -> None:
        super().__init__(fn, settings)
        self._configs = configs
        self._method = method
        self._sample: Config | None = None
        self._winners: dict[Hashable, Kernel] = {}

    def resolve(self, *args: Any, **kwargs: Any) -> tuple[Kernel, tuple[Any, ...]]:
        staged, settings = self.staged, self.settings
        if (sample := self._open(args, kwargs)) is None:
            return super().resolve(*args, **kwargs)
        # With the tuned parameters held fixed, the key tells apart all else that a search sees.
        binding = staged.bind(*args, **kwargs, **sample)
        if binding.key not in self._winners:
            is_launch = not staged.is_factory and all(a is not None for a in binding.arguments)
            inputs = binding.arguments if is_launch and _inputs.get() is None else _inputs.get()

            def build(config: Config) -> Recipe:
                configs = {**(settings.pass_configs or {}), **config.get(_PASS_CONFIGS, {})}
                built = staged.build(staged.bind(*args, **kwargs, **_keywords(config)))
                return dataclasses.replace(settings, pass_configs=configs).apply(built)

            search = Search(getattr(self, "__name__", "the kernel"), self._method, inputs)
            self._winners[binding.key] = search.run(self._space(args, kwargs), build).kernel
        return self._winners[binding.key], binding.arguments

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        """In the first configuration, unless the call gives one."""
        return super().get_tir(*args, **kwargs, **self._open(args, kwargs) or {})

    def _open(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Config | None:
        """Some values for the tuned parameters, or None if the call gives any itself."""
        if self._sample is None:
            self._sample = _keywords(self._space(args, kwargs)[0])
        given = (*itertools.islice(self.staged.signature.parameters, len(args)), *kwargs)
        return self._sample if self._sample.keys().isdisjoint(given) else None

    def _space(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        space = self._configs(*args, **kwargs) if callable(self._configs) else self._configs
        if isinstance(space, Mapping) and all(isinstance(v, Iterable) for v in space.values()):
            rows = itertools.product(*space.values())
            space = [dict(zip(space, row, strict=True)) for row in rows]
        if not isinstance(space, Sequence) or not all(isinstance(c, Mapping) for c in space):
            raise CompileError("configs must be a list of dictionaries, or a dictionary of lists")
        if not space:
            raise CompileError("configs is empty, so there is nothing to choose from")
        return list(space)


def autotune(*, configs: Configs, **method: Any) -> Callable[[Any], TunedFunction]:
    """Goes above `tw.jit`, and chooses the values of some of the function's parameters.

    A call that gives one of them itself is not tuned. The winning kernel has `config`, `latency`,
    `ref_latency` and `tuning`.

    Args:
        configs: Dictionaries of keywords, or a dictionary of lists to take the product of, or a
            function of the call's arguments that gives either. The key `pass_configs` sets those.
        warmup, rep: Milliseconds to warm up and to measure each configuration for.
        timeout: Seconds that the local pool may spend compiling one.
        ref_prog: A function of the kernel's arguments. A configuration that disagrees with it
            beyond `rtol`, `atol` and `max_mismatched_ratio` is dropped, unless `skip_check`.
        manual_check_prog: Compares the two lists of outputs instead, and raises if they differ.
        supply_type, supply_prog: Fill made-up arguments, or make them from the parameters.
        early_stop: Spends no more time on one whose first runs take over `early_stop_factor`
            times the best so far.
        executor: A `concurrent.futures.Executor` to compile on, instead of a local pool.
        timer: A function of a kernel and its arguments that gives a cost, instead of timing.
    """
    parsed = _amended(Method(), method)

    def decorate(fn: Any) -> TunedFunction:
        if isinstance(fn, JitFunction):
            return TunedFunction(fn.fn, fn.settings, configs, parsed)
        return TunedFunction(fn, Settings(), configs, parsed)

    return decorate


@dataclasses.dataclass
class AutoTuner:
    """A search over a function that takes only the tuned parameters and returns a kernel."""

    fn: Callable[..., Any]
    configs: Configs
    settings: Settings = dataclasses.field(default_factory=Settings)
    method: Method = dataclasses.field(default_factory=Method)

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(
        self,
        out_idx: OutIdx = None,
        target: str = "auto",
        pass_configs: PassConfigs = None,
        **tilelang_settings: Any,
    ) -> AutoTuner:
        self.settings = Settings.of(out_idx, target, pass_configs, tilelang_settings)
        return self

    def set_profile_args(self, **method: Any) -> AutoTuner:
        """Takes the keywords of `autotune`, and so does `run`."""
        self.method = _amended(self.method, method)
        return self

    def run(self, **method: Any) -> Tuning:
        function = TunedFunction(
            self.fn, self.settings, self.configs, _amended(self.method, method)
        )
        tuning = function.compile().tuning
        assert tuning is not None
        return tuning


def _amended(method: Method, changes: Mapping[str, Any]) -> Method:
    known = [field.name for field in dataclasses.fields(Method)]
    if unknown := [name for name in changes if name not in (*known, *_TILELANG_ONLY)]:
        raise CompileError(f"autotune has no option `{unknown[0]}`; it has {', '.join(known)}")
    for name, kind in _OPTION_TYPES.items():
        if not isinstance(changes.get(name, getattr(method, name)), kind):
            raise CompileError(f"autotune cannot take {changes[name]!r} for `{name}`")
    return dataclasses.replace(method, **{n: changes[n] for n in known if n in changes})


def _keywords(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != _PASS_CONFIGS}
