"""Triton's benchmarks and autotuner, where nothing can be timed."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from triton import testing
from triton.runtime.autotuner import Autotuner

from tilewright.errors import Error
from tilewright.sim import stream
from tilewright.standins.triton.launcher import trial


def install() -> None:
    for name in [name for name in vars(testing) if name.startswith("do_bench")]:
        setattr(testing, name, _untimed(getattr(testing, name)))
    run, bench = Autotuner.run, Autotuner._bench

    def call(tuner: Any, *args: Any, **options: Any) -> Any:
        tuner.tilewright_trials_left = _most_trials()
        return run(tuner, *args, **options)

    def try_config(tuner: Any, *args: Any, config: Any, **options: Any) -> Any:
        if not (left := getattr(tuner, "tilewright_trials_left", math.inf)):
            return [math.inf] * 3
        token, running = trial.set(str(config)), list(stream.running())
        try:
            times = bench(tuner, *args, config=config, **options)
        finally:
            trial.reset(token)
            stream.running()[:] = running  # Each config overlaps what the chosen one will.
        tuner.tilewright_trials_left = left - (times[0] < math.inf)
        return times

    Autotuner.run, Autotuner._bench, Autotuner.do_bench = call, try_config, staticmethod(_tie)
    # Timings on disk would spare configs their check.
    Autotuner.check_disk_cache = lambda tuner, key, configs, tune: tune()


def _most_trials() -> float:
    text = os.environ.get("TILEWRIGHT_TRITON_CONFIGS")
    if text and not (text.isdecimal() and int(text)):
        raise Error(f"TILEWRIGHT_TRITON_CONFIGS is {text!r}, and must be a positive integer")
    return int(text) if text else math.inf


def _tie(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """Each config is checked once, and the first that fits the card wins."""
    launch()
    return [1.0 for _ in quantiles]


def _untimed(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(benchmark)
    def run_once(*args: Any, **options: Any) -> Any:
        given = inspect.signature(benchmark).bind(*args, **options).arguments
        given["fn"]()
        if len(quantiles := given.get("quantiles") or ()) > 1:
            return [math.nan for _ in quantiles]
        return [math.nan] if given.get("return_mode") == "all" else math.nan

    return run_once
