"""A tuned function: which winner serves a call, and when to search again."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from tilewright.autotuner.method import Method
from tilewright.autotuner.search import Config, Recipe, Search
from tilewright.autotuner.winner import TunedKernel, free_places
from tilewright.errors import CompileError, LaunchError
from tilewright.language.builder import PrimFunc
from tilewright.language.captures.watch import Watch
from tilewright.language.keys import frozen
from tilewright.language.specs import TensorSpec
from tilewright.language.staged import Binding
from tilewright.runtime.binding import passed_params
from tilewright.runtime.frameworks import is_jax_tracer
from tilewright.runtime.jit import JitFunction, Settings
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.placeholders import Placeholder
from tilewright.runtime.recording import Place, Values
from tilewright.runtime.routes import Router
from tilewright.runtime.torch_state import is_in_dynamo, is_tracing, is_wrapper
from tilewright.tables import remember

Space = Sequence[Config] | Mapping[str, Sequence[Any]]
Configs = Space | Callable[..., Space]
Arguments = tuple[Any, ...]

_PASS_CONFIGS = "pass_configs"
_MOST_WATCHED_ITEMS = 256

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
        self.configs, self.method = configs, method
        self._sample: Config | None = None
        self._winning_configs: dict[str, Config] = {}
        self._winners: dict[tuple[str, Hashable], TunedKernel] = {}
        """By the text of its configuration, and its trace."""
        self._family_winners: dict[Hashable, Config] = {}
        self._traces: dict[Hashable, Hashable] = {}
        self._served: dict[Hashable, TunedKernel] = {}
        """By the outline of a call. It only says which to try first."""
        self._judges = _Judges(method.ref_prog, method.manual_check_prog, configs)
        self._objects: list[Mapping[str, Any]] = []
        """Those in each winning configuration that has some, and which no route knows of."""
        self._object_states: list[Hashable] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_in_dynamo():
            return JitFunction.__call__(self, *args, **kwargs)
        if self._judges.have_changed():
            self._forget()
        if self._objects:
            states = list(map(self.staged.watch.key, self._objects))
            if None in states or states != self._object_states:
                self.routes, self._object_states = Router(self.name), states
        return JitFunction.__call__(self, *args, **kwargs)

    def _run(self, given: Values, shown: Values, state: Hashable, passed: list[Place]) -> Any:
        """A search and its checks need the values, so the route is added after the call."""
        kernel, arguments = self.resolve(*given.args, **given.keywords)
        if not isinstance(kernel, TunedKernel):
            return super()._run(given, shown, state, passed)
        result = kernel(*arguments)
        if any(map(_is_placeholder, arguments)) or not (server := kernel.server_for(arguments)):
            return result
        positions = dict(zip(self.signature.parameters, range(len(given.args)), strict=False))
        places = [positions.get(param.name, param.name) for param in passed_params(kernel.program)]
        defaults = {at: x for at, x in zip(places, arguments, strict=True) if at not in passed}

        def perform(*args: Any, **kwargs: Any) -> Any:
            values = dict[Place, Any](enumerate(args)) | kwargs | defaults
            return server.perform(*[values[place] for place in places])

        free = () if self.pins_scalars else free_places(kernel.program, places)
        self.routes.learn(perform, shown, state, free, pins=True)
        return result

    @property
    def has_varying_configs(self) -> bool:
        """Whether they may depend on what a kernel is launched with."""
        return callable(self.configs) and not self.staged.is_factory

    @property
    def pins_scalars(self) -> bool:
        return bool(self.method.judge) or self.has_varying_configs

    def resolve(self, *args: Any, **kwargs: Any) -> tuple[Kernel, Arguments]:
        if self._judges.have_changed():
            self._forget()
        if self.method.do_not_specialize:
            args, kwargs = self._without_seeds(args, kwargs)
        try:
            if self._open(args, kwargs) is None:
                return super().resolve(*args, **kwargs)
            outline, call = _outline(args, kwargs), _Call(self, args, kwargs)
            with _untraced():
                kernel, binding = self.choose(call, _inputs.get(), self._served.get(outline))
            remember(self._served, outline, kernel)
            return kernel, binding.arguments
        finally:
            self._judges.have_changed()  # What they change themselves, such as a count, is no news.

    def _without_seeds(self, args: Arguments, kwargs: Config) -> tuple[Arguments, dict[str, Any]]:
        """Less the tuned parameters that `do_not_specialize` names."""
        loose = self.method.do_not_specialize or ()
        seeds = _keywords(self.space(args, kwargs)[0]).keys() & loose
        given = dict(zip(self.staged.signature.parameters, args, strict=False))
        if seeds & given.keys():
            args, kwargs = (), {**given, **kwargs}
        return args, {name: value for name, value in kwargs.items() if name not in seeds}

    def _family(self, call: _Call) -> Hashable:
        """What tells apart the calls that `do_not_specialize` leaves to search for themselves."""
        loose = self.method.do_not_specialize or ()
        given = dict(zip(self.staged.signature.parameters, call.args, strict=False)) | {
            **call.kwargs
        }
        kept = {name: given[name] for name in sorted(given) if name not in loose}
        return _outline((), kept) if len(kept) < len(given) else None

    def choose(
        self,
        call: _Call,
        given: Sequence[Any] | None,
        served: TunedKernel | None = None,
        is_launch: bool = False,
    ) -> tuple[TunedKernel, Binding]:
        """A winner that passes on the `given` inputs, or else on the call's if it has any."""
        refusal = None
        for kernel, binding in self._winners_for(call, served):
            inputs = call.inputs(kernel.config or {}, binding) if given is None else given
            if kernel is served:
                if inputs is None or kernel.passes(inputs):
                    return kernel, binding
            elif call.lists(kernel):
                try:
                    if inputs is not None:
                        kernel.bind(inputs)
                except LaunchError as error:  # Another configuration may have a smaller grid.
                    refusal = error
                    continue
                if inputs is None or kernel.passes(inputs, is_launch):
                    kernel.adopt(call.origin_of(kernel, binding))
                    return kernel, binding
        try:
            return self._search(call, given)
        except CompileError as error:
            raise (refusal or error) from None

    def _winners_for(
        self, call: _Call, served: TunedKernel | None
    ) -> Iterator[tuple[TunedKernel, Binding]]:
        """Those whose trace is what this call would give today."""
        first = [served.config or {}] if served else []
        for config in (*first, *self._winning_configs.values()):
            try:
                binding = call.binding(config)
                kernel = self._winners.get((repr(config), self.built(binding)))
            except Exception:  # A search will say why, if no configuration takes the call.
                continue
            if kernel:
                yield kernel, binding

    def built(self, binding: Binding) -> Hashable:
        """What the binding builds. Its own key may change while that stays the same."""
        if (trace := self._traces.get(binding.key)) is None:
            func = self.staged.build(binding)
            trace = remember(self._traces, binding.key, (func.program, repr(func.pass_configs)))
        return trace

    def _search(self, call: _Call, given: Sequence[Any] | None) -> tuple[TunedKernel, Binding]:
        staged, settings = self.staged, self.settings
        space, family = self.space(call.args, call.kwargs), self._family(call)
        if (kept := self._family_winners.pop(family, None)) in space:
            space = [kept or {}]
        # If no configuration can take the call, the first one says why.
        sample = next(filter(call.can_take, space), space[0])
        inputs = call.inputs(sample, call.binding(sample)) if given is None else given

        def build(config: Config) -> Recipe:
            configs = {**(settings.pass_configs or {}), **config.get(_PASS_CONFIGS, {})}
            built = staged.build(call.binding(config))
            return dataclasses.replace(settings, pass_configs=configs).apply(built)

        name = getattr(self, "__name__", "the kernel")
        tuning = Search(name, self.method, inputs).run(space, build)
        kernel, text, binding = tuning.kernel, repr(tuning.config), call.binding(tuning.config)
        kernel.adopt(call.origin_of(kernel, binding))
        self._winners[text, self.built(binding)] = kernel
        objects = staged.objects(_keywords(tuning.config).items())
        if objects and text not in self._winning_configs:
            self._objects.append(objects)
        self._winning_configs[text] = tuning.config
        if family is not None:
            remember(self._family_winners, family, tuning.config)
        return kernel, binding

    def _forget(self) -> None:
        self.routes, self._served = Router(self.name), {}
        for kernel in list(self._winners.values()):
            kernel.forget()

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        """In the first configuration, unless the call gives one."""
        return super().get_tir(*args, **kwargs, **self._open(args, kwargs) or {})

    def _open(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Config | None:
        """Some values for the tuned parameters, or None if the call gives any itself."""
        if self._sample is None:
            self._sample = _keywords(self.space(args, kwargs)[0])
        given = (*itertools.islice(self.staged.signature.parameters, len(args)), *kwargs)
        return self._sample if self._sample.keys().isdisjoint(given) else None

    def space(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        space = self.configs(*args, **kwargs) if callable(self.configs) else self.configs
        if isinstance(space, Mapping) and all(isinstance(v, Iterable) for v in space.values()):
            rows = itertools.product(*space.values())
            space = [dict(zip(space, row, strict=True)) for row in rows]
        if not isinstance(space, Sequence) or not all(isinstance(c, Mapping) for c in space):
            raise CompileError("configs must be a list of dictionaries, or a dictionary of lists")
        if not space:
            raise CompileError("configs is empty, so there is nothing to choose from")
        return list(space)


class _Judges:
    """Watches what the functions that accept a winner read."""

    def __init__(self, *functions: object) -> None:
        self._watches = [
            Watch(each, _summary, despite_doubt=True) for each in functions if callable(each)
        ]
        self._keys: list[Hashable] = []

    def have_changed(self) -> bool:
        """Since it was last asked. Every launch runs this."""
        keys = [watch.last() or watch.key() for watch in self._watches]
        if keys == self._keys:
            return False
        # For one that has no key at all, to check every call would be too slow.
        self._watches = [watch for watch, key in zip(self._watches, keys, strict=True) if key]
        self._keys = list(filter(None, keys))
        return True


@dataclasses.dataclass(frozen=True)
class _Call:
    function: TunedFunction
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def binding(self, config: Config) -> Binding:
        return self.function.staged.bind(*self.args, **self.kwargs, **_keywords(config))

    def can_take(self, config: Config) -> bool:
        with suppress(Exception):  # The author's own assertions rule configurations out too.
            return bool(self.binding(config))
        return False

    def inputs(self, config: Config, binding: Binding) -> Arguments | None:
        """What the kernel is launched with, unless tensors are left out or have no values."""
        staged, arguments = self.function.staged, binding.arguments
        if staged.is_factory or any(map(_is_placeholder, (*self.args, *self.kwargs.values()))):
            return None
        if all(argument is not None for argument in arguments):
            return arguments
        with suppress(TypeError):  # If nothing is left out, None is given for an unused tensor.
            staged.signature.bind(*self.args, **self.kwargs, **_keywords(config))
            return arguments if any(hasattr(each, "__dlpack__") for each in arguments) else None
        return None

    def lists(self, kernel: Kernel) -> bool:
        """Whether the kernel's configuration is among those for this call."""
        function = self.function
        return not callable(function.configs) or repr(kernel.config) in map(
            repr, function.space(self.args, self.kwargs)
        )

    def launching(self, kernel: Kernel, arguments: Iterable[Any]) -> _Call:
        """The same call, with these in place of what it passes to the kernel."""
        staged = self.function.staged
        params = [] if staged.is_factory else passed_params(kernel.program)
        new = dict(zip((param.name for param in params), arguments, strict=False))
        names = itertools.chain(staged.signature.parameters, itertools.repeat(""))
        args = [new.get(name, arg) for arg, name in zip(self.args, names, strict=False)]
        return _Call(self.function, args, {n: new.get(n, arg) for n, arg in self.kwargs.items()})

    def origin_of(self, kernel: Kernel, binding: Binding) -> _Origin:
        """It keeps no array alive."""
        call, function = self.launching(kernel, itertools.repeat(None)), self.function
        return _Origin(function.method, function.pins_scalars, call, function.built(binding))


@dataclasses.dataclass(frozen=True)
class _Origin:
    method: Method
    pins_scalars: bool
    call: _Call
    trace: Hashable

    def offers(self, kernel: Kernel, args: Sequence[Any]) -> bool:
        varies = self.call.function.has_varying_configs
        return not varies or self.call.launching(kernel, args).lists(kernel)

    def replacement(self, kernel: Kernel, args: Sequence[Any]) -> TunedKernel:
        call = self.call.launching(kernel, args)
        if call.function.built(call.binding(kernel.config or {})) != self.trace:
            raise LaunchError(
                f"{kernel.program.name} with {kernel.config} does not suit these arguments, and "
                "no other configuration can stand in, since values that it was compiled with "
                "have changed; call the tuned function again"
            )
        return call.function.choose(call, args, is_launch=True)[0]


def _summary(value: Any) -> Hashable:
    """Reads little of large data, which would cost more than the launch."""
    if isinstance(value, dict | list | tuple | set):
        items = value.items() if isinstance(value, dict) else value
        return len(value), *itertools.islice(items, _MOST_WATCHED_ITEMS)
    if isinstance(value, np.ndarray) and value.size > _MOST_WATCHED_ITEMS:
        return value.ctypes.data, value.shape
    return frozen(value)


def _is_placeholder(value: Any) -> bool:
    """Whether it stands for a tensor whose values only the launch itself will see."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return is_wrapper(value) or torch._C._functorch.is_functorch_wrapped_tensor(value)
    return isinstance(value, TensorSpec | Placeholder) or is_jax_tracer(value)


def _untraced() -> AbstractContextManager[object]:
    """Keeps what a search computes out of a graph that PyTorch is recording."""
    if "torch" in sys.modules and is_tracing():
        return sys.modules["torch"].utils._python_dispatch._disable_current_modes()
    return nullcontext()


def _outline(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    def outlined(value: Any) -> Hashable:
        if hasattr(value, "__dlpack__"):
            return str([getattr(value, fact, None) for fact in ("dtype", "shape", "strides")])
        try:
            return frozen(value)
        except TypeError:
            return id(value)

    return *map(outlined, (*args, *kwargs.values())), *kwargs


def _keywords(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != _PASS_CONFIGS}
