"""The search itself: build, compile in parallel, check, time, choose and remember."""

from __future__ import annotations

import functools
import json
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from tilewright.autotuner.examiner import Examiner, reason, stop_if_faulted
from tilewright.autotuner.method import Method
from tilewright.autotuner.pool import CompilerPool
from tilewright.autotuner.winner import Situation, TunedKernel
from tilewright.cases import reference_copies, spare_copies
from tilewright.errors import CompileError, Error, LaunchError
from tilewright.program import Program
from tilewright.runtime import cache, compiler, machine, permission, ptxas
from tilewright.runtime.compiler import Job
from tilewright.runtime.frameworks import current_stream
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.machine import Machine
from tilewright.runtime.options import Options
from tilewright.runtime.selection import usual_job
from tilewright.runtime.timing import Effort, times_ms
from tilewright.runtime.variant import Variant, assembled

Config = Mapping[str, Any]
Recipe = tuple[Program, str, Options]
"""The arguments of `Kernel`."""

_log = logging.getLogger("tilewright")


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

    kernel: TunedKernel
    config: Config
    latency: float | None
    ref_latency: float | None
    trials: list[Trial]

    def __str__(self) -> str:
        return "\n".join(map(str, sorted(self.trials, key=lambda trial: trial.latency or math.inf)))


class Search:
    def __init__(self, name: str, method: Method, inputs: Sequence[Any] | None) -> None:
        """`inputs` are the arguments to tune on, or None to make them up."""
        self.name, self.method = name, method
        self.trials: list[Trial] = []
        self._examiner = Examiner(method, inputs)

    def run(self, configs: Sequence[Config], build: Callable[[Config], Recipe]) -> Tuning:
        self.trials = [Trial(config) for config in configs]
        recipes: dict[int, Recipe] = {}
        for index, trial in enumerate(self.trials):
            try:
                recipes[index] = build(trial.config)
            except Exception as error:  # The author's own assertions rule configurations out too.
                trial.dropped = reason(error)
        jobs = {index: usual_job(*recipe) for index, recipe in recipes.items()}
        key = self._key(jobs)
        with closing(self._examiner):
            if key and (remembered := self._recall(key, recipes)):
                return remembered
            if machine.default_device():
                self._examiner.rehearsal.start()
            kernels = {i: TunedKernel(*recipes[i], usual) for i, usual in self._compile(jobs)}
            index = self._race(dict(sorted(kernels.items())))
        ref_latency = self._time_reference(kernels[index])
        if key:
            outcomes = [(trial.latency, trial.dropped) for trial in self.trials]
            entry = [index, self._situation(kernels[index]), ref_latency, outcomes]
            cache.store("tuning", key, json.dumps(entry).encode())
        return self._tuning(index, kernels[index], ref_latency)

    def _key(self, jobs: Mapping[int, tuple[Job, Machine]]) -> object:
        """None where nothing is measured, so that nothing is remembered."""
        method, device = self.method, machine.default_device()
        if device is None and method.timer is None:
            return None
        shapes = [tuple(arg.shape) for arg in self._examiner.inputs or () if hasattr(arg, "shape")]
        tools = compiler.fingerprint(), ptxas.identity()
        return device and device.name, len(self.trials), jobs, shapes, method.key, tools

    def _recall(self, key: object, recipes: Mapping[int, Recipe]) -> Tuning | None:
        """The outcome of an earlier search, if its winner passes with today's arguments."""
        if (entry := cache.load("tuning", key)) is None:
            return None
        index, situation, ref_latency, outcomes = json.loads(entry)
        kernel = TunedKernel(*recipes[index])
        kernel.config = self.trials[index].config
        try:
            has_run = self._situation(kernel) == situation
        except LaunchError:
            return None
        if self._examiner.objection(kernel, rehearsals=0 if has_run else 1):
            return None
        pairs = zip(self.trials, outcomes, strict=True)
        self.trials = [Trial(trial.config, *outcome) for trial, outcome in pairs]
        return self._tuning(index, kernel, ref_latency)

    def _situation(self, kernel: Kernel) -> str:
        return repr(Situation.of(kernel.bind(self._examiner.arguments(kernel))))

    def _compile(self, jobs: Mapping[int, tuple[Job, Machine]]) -> Iterator[tuple[int, Variant]]:
        if permission.is_forbidden():  # The cache must have them all.
            yield from ((index, Variant(*job)) for index, job in jobs.items())
            return
        given = self.method.executor
        with nullcontext(given) if given else CompilerPool(self.method.timeout) as executor:
            futures = {
                executor.submit(assembled, *job, cache.is_enabled()): index
                for index, job in jobs.items()
            }
            for future in self._progress("compiling", as_completed(futures), len(futures)):
                try:
                    yield futures[future], future.result()
                except CompileError as error:
                    self.trials[futures[future]].dropped = reason(error)

    def _race(self, kernels: Mapping[int, Kernel]) -> int:
        """The index of the winner."""
        winner, best = None, math.inf
        # Timing launches it again on what it wrote, and some kernels fail only then.
        rehearsals = 1 if self.method.timer else 2
        for index, kernel in self._progress("timing", kernels.items(), len(kernels)):
            trial = self.trials[index]
            kernel.config = trial.config
            trial.dropped = self._examiner.objection(kernel, rehearsals)
            if trial.dropped:
                continue
            args = self._examiner.arguments(kernel)
            try:
                trial.latency = self._time(kernel, args, best)
            except (AssertionError, Error) as error:
                trial.dropped = reason(error)
                stop_if_faulted(kernel, kernel.gpu_for(*args))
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

    def _time(self, kernel: Kernel, args: Sequence[Any], best: float) -> float | None:
        method, copies = self.method, spare_copies(kernel, args)
        if method.timer:
            if math.isnan(cost := float(method.timer(kernel, copies))):
                raise Error("the timer gave NaN")
            return cost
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
        copies = reference_copies(kernel, self._examiner.arguments(kernel))
        run, effort = functools.partial(method.ref_prog, *copies), Effort(method.warmup, method.rep)
        return statistics.median(times_ms(run, device, current_stream(device.ordinal), effort))

    def _tuning(self, index: int, kernel: TunedKernel, ref_latency: float | None) -> Tuning:
        if not self._examiner.is_put_off(kernel):
            kernel.approve(self._examiner)
        trial = self.trials[index]
        kernel.latency, kernel.ref_latency = trial.latency, ref_latency
        kernel.tuning = Tuning(kernel, trial.config, trial.latency, ref_latency, self.trials)
        return kernel.tuning

    def _progress(self, doing: str, items: Any, total: int) -> Any:
        return tqdm(items, f"{self.name}: {doing}", total, leave=False, disable=None, unit="config")
