"""The search itself: build, compile in parallel, check, time, choose and remember."""

from __future__ import annotations

import functools
import json
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from tilewright.autotuner.pool import CompilerPool
from tilewright.errors import CompileError, Error, LaunchError
from tilewright.program import Program
from tilewright.runtime import cache, compiler, driver, machine, ptxas
from tilewright.runtime.binding import passed_params
from tilewright.runtime.compiler import Job
from tilewright.runtime.frameworks import current_stream
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.machine import Machine
from tilewright.runtime.options import Options
from tilewright.runtime.selection import usual_job
from tilewright.runtime.supply import TensorSupplyType, supply
from tilewright.runtime.timing import Effort, times_ms
from tilewright.runtime.variant import Variant
from tilewright.testing import assert_outputs_close, outputs_of, spare_copies

Config = Mapping[str, Any]
Recipe = tuple[Program, str, Options]
"""The arguments of `Kernel`."""

_log = logging.getLogger("tilewright")


@dataclass(frozen=True)
class Method:
    """How to tune. `autotune` documents the fields."""

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[[list[Any]], Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    skip_check: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    executor: Executor | None = None
    timer: Callable[[Kernel, Sequence[Any]], float] | None = None


@dataclass
class Trial:
    config: Config
    latency: float | None = None
    """In milliseconds."""
    dropped: str | None = None
    """Why it is out of the running."""

    def __str__(self) -> str:
        time = "not timed" if self.latency is None else f"{self.latency:.4f} ms"
        outcome = f"dropped: {self.dropped}".partition("\n")[0] if self.dropped else time
        return f"{', '.join(f'{name}={value}' for name, value in self.config.items())}: {outcome}"


@dataclass
class Tuning:
    """The outcome of a search. `str` gives a line for each configuration."""

    kernel: Kernel
    config: Config
    latency: float | None
    ref_latency: float | None
    trials: list[Trial]

    def __str__(self) -> str:
        return "\n".join(map(str, sorted(self.trials, key=lambda trial: trial.latency or math.inf)))


@dataclass
class Search:
    name: str
    method: Method
    inputs: Sequence[Any] | None
    """The arguments to tune on, or None to make them up."""
    trials: list[Trial] = field(default_factory=list)
    _made_up: dict[object, tuple[Sequence[Any], list[Any] | None]] = field(default_factory=dict)

    def run(self, configs: Sequence[Config], build: Callable[[Config], Recipe]) -> Tuning:
        self.trials = [Trial(config) for config in configs]
        recipes: dict[int, Recipe] = {}
        for index, trial in enumerate(self.trials):
            try:
                recipes[index] = build(trial.config)
            except Exception as error:  # The author's own assertions rule configurations out too.
                trial.dropped = _reason(error)
        jobs = {index: usual_job(*recipe) for index, recipe in recipes.items()}
        key = self._key(jobs)
        if key and (entry := cache.load("tuning", key)):
            index, ref_latency, outcomes = json.loads(entry)
            self.trials = [Trial(c, *outcome) for c, outcome in zip(configs, outcomes, strict=True)]
            return self._tuning(index, Kernel(*recipes[index]), ref_latency)
        kernels = {index: Kernel(*recipes[index], usual) for index, usual in self._compile(jobs)}
        index = self._race(dict(sorted(kernels.items())))
        ref_latency = self._time_reference(kernels[index])
        if key:
            outcomes = [(trial.latency, trial.dropped) for trial in self.trials]
            cache.store("tuning", key, json.dumps([index, ref_latency, outcomes]).encode())
        return self._tuning(index, kernels[index], ref_latency)

    def _key(self, jobs: Mapping[int, tuple[Job, Machine]]) -> object:
        """None where nothing is measured, so that nothing is remembered."""
        method, device = self.method, machine.default_device()
        if device is None and method.timer is None:
            return None
        functions = (method.timer, method.ref_prog, method.manual_check_prog, method.supply_prog)
        names = list(map(_identity, functions))
        check = (method.skip_check, method.rtol, method.atol, method.max_mismatched_ratio)
        shapes = [tuple(arg.shape) for arg in self.inputs or () if hasattr(arg, "shape")]
        tools = compiler.fingerprint(), ptxas.identity()
        return device and device.name, len(self.trials), jobs, shapes, names, check, tools

    def _compile(self, jobs: Mapping[int, tuple[Job, Machine]]) -> Iterator[tuple[int, Variant]]:
        given = self.method.executor
        with nullcontext(given) if given else CompilerPool(self.method.timeout) as executor:
            futures = {
                executor.submit(_assembled, *job, cache.is_enabled()): index
                for index, job in jobs.items()
            }
            for future in self._progress("compiling", as_completed(futures), len(futures)):
                try:
                    yield futures[future], future.result()
                except CompileError as error:
                    self.trials[futures[future]].dropped = _reason(error)

    def _race(self, kernels: Mapping[int, Kernel]) -> int:
        """The index of the winner."""
        winner, best = None, math.inf
        for index, kernel in self._progress("timing", kernels.items(), len(kernels)):
            trial, (args, expected) = self.trials[index], self._case(kernel)
            try:
                self._check(kernel, args, expected)
                trial.latency = self._time(kernel, args, best)
            except (AssertionError, Error) as error:
                trial.dropped = _reason(error)
                _stop_if_faulted(self.name, trial)
                continue
            if trial.latency is None:
                _log.warning("tilewright: with no GPU to time %s on, it uses %s", self.name, trial)
                return index
            if winner is None or trial.latency < best:
                winner, best = index, trial.latency
        dropped = "".join(f"\n  {trial}" for trial in self.trials if trial.dropped)
        if winner is None:
            raise CompileError(f"no configuration of {self.name} works:{dropped}")
        if dropped:
            _log.warning(
                "tilewright: some configurations of %s are left out:%s", self.name, dropped
            )
        return winner

    def _case(self, kernel: Kernel) -> tuple[Sequence[Any], list[Any] | None]:
        """Arguments, and the reference's outputs. Kernels with equal parameters share them."""
        method, params = self.method, passed_params(kernel.program)
        key = str([(param.dtype, list(map(str, getattr(param, "shape", ())))) for param in params])
        if key not in self._made_up:
            args = self.inputs
            if args is None and method.supply_prog:
                args = method.supply_prog(params)
            if args is None:
                args = supply(kernel.program, method.supply_type, {})
            checked = method.ref_prog and not method.skip_check
            self._made_up[key] = (
                args,
                outputs_of(kernel, args, method.ref_prog) if checked else None,
            )
        return self._made_up[key]

    def _check(self, kernel: Kernel, args: Sequence[Any], expected: list[Any] | None) -> None:
        if expected is None:
            return
        method, actual = self.method, outputs_of(kernel, args)
        if method.manual_check_prog:
            method.manual_check_prog(actual, expected)
        else:
            tolerances = method.rtol, method.atol, method.max_mismatched_ratio
            assert_outputs_close(actual, expected, *tolerances)

    def _time(self, kernel: Kernel, args: Sequence[Any], best: float) -> float | None:
        method, copies = self.method, spare_copies(kernel, args)
        if method.timer:
            return float(method.timer(kernel, copies))
        limit = best * method.early_stop_factor if method.early_stop else math.inf
        with kernel.repeated(*copies) as call:
            if call.device is None:
                return None
            effort = Effort(method.warmup, method.rep, give_up_ms=limit)
            return statistics.median(times_ms(call.run, call.device, call.stream, effort))

    def _time_reference(self, kernel: Kernel) -> float | None:
        method, device = self.method, machine.default_device()
        if not method.ref_prog or method.timer or device is None:
            return None
        run = functools.partial(method.ref_prog, *spare_copies(kernel, self._case(kernel)[0]))
        effort = Effort(method.warmup, method.rep)
        return statistics.median(times_ms(run, device, current_stream(device.ordinal), effort))

    def _tuning(self, index: int, kernel: Kernel, ref_latency: float | None) -> Tuning:
        trial = self.trials[index]
        kernel.config, kernel.latency, kernel.ref_latency = trial.config, trial.latency, ref_latency
        kernel.tuning = Tuning(kernel, trial.config, trial.latency, ref_latency, self.trials)
        return kernel.tuning

    def _progress(self, doing: str, items: Any, total: int) -> Any:
        return tqdm(items, f"{self.name}: {doing}", total, leave=False, disable=None, unit="config")


def _assembled(job: Job, chosen: Machine, use_cache: bool) -> Variant:
    """What a worker does. It needs no GPU, and shares no disk with the caller."""
    (cache.enable_cache if use_cache else cache.disable_cache)()
    variant = Variant(job, chosen)
    variant.assembly  # noqa: B018
    return variant


def _identity(function: Any) -> object:
    """Its name and its own code, but not that of what it calls."""
    if (code := getattr(function, "__code__", None)) is None:
        return getattr(function, "__qualname__", bool(function))
    numbers = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return function.__qualname__, code.co_code, code.co_names, numbers


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Error | AssertionError) and str(error) else repr(error)


def _stop_if_faulted(name: str, trial: Trial) -> None:
    """After a fault on the GPU every call fails, so the later configurations would be blamed."""
    if device := machine.default_device():
        try:
            with device.current():
                driver.call("cuCtxSynchronize")
        except LaunchError as error:
            raise LaunchError(
                f"{name} faulted on the GPU with {dict(trial.config)}: {error}"
            ) from None
