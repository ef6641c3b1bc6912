"""The decorator, and TileLang's other way to start a search."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from tilewright.autotuner.function import Configs, TunedFunction
from tilewright.autotuner.method import Method
from tilewright.autotuner.search import Tuning
from tilewright.runtime.jit import JitFunction, OutIdx, PassConfigs, Settings


def autotune(*, configs: Configs, **method: Any) -> Callable[[Any], TunedFunction]:
    """Goes above `tw.jit`, and chooses the values of some of the function's parameters.

    A call that gives one of them itself is not tuned. The winning kernel has `config`, `latency`,
    `ref_latency` and `tuning`. It is checked again for other sizes, strides and scalars, and a
    new search follows if it fails. A configuration that faults or hangs is dropped.

    Args:
        configs: Dictionaries of keywords, or a dictionary of lists to take the product of, or a
            function of the call's arguments that gives either. The key `pass_configs` sets those.
        warmup, rep: Milliseconds to warm up and to measure each configuration for.
        timeout: Seconds that one may take to compile in the local pool, and to run on a GPU.
        ref_prog: A function of the kernel's arguments. A configuration that disagrees with it
            is dropped, unless `skip_check`.
        rtol, atol, max_mismatched_ratio: As `Profiler.assert_allclose` takes them.
        manual_check_prog: Compares the two lists of outputs instead. It raises or returns
            false if they differ.
        supply_type, supply_prog: Fill made-up arguments, or make them from the parameters.
        early_stop: Spends no more time on one whose first runs take over `early_stop_factor`
            times the best so far.
        executor: A `concurrent.futures.Executor` to compile on, instead of a local pool.
        timer: A function of a kernel and its arguments that gives a cost, instead of timing.
        do_not_specialize: Parameters for whose other values the winner is kept. A call that gives
            a tuned parameter which is named here is still tuned.
    """
    parsed = Method().amended(method)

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
        self.method = self.method.amended(method)
        return self

    def run(self, **method: Any) -> Tuning:
        function = TunedFunction(self.fn, self.settings, self.configs, self.method.amended(method))
        tuning = function.compile().tuning
        assert tuning is not None
        return tuning
