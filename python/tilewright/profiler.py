"""Timing and checking kernels, with the names and defaults of TileLang's profiler."""

from __future__ import annotations

import functools
import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.cases import Case, Judge, outputs_of, within
from tilewright.comparison import Tolerance, as_numpy
from tilewright.errors import Error, LaunchError
from tilewright.runtime import driver, machine
from tilewright.runtime.frameworks import current_stream
from tilewright.runtime.poison import leftovers
from tilewright.runtime.supply import TensorSupplyType, supply
from tilewright.runtime.timing import Effort, times_ms

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]

_BACKENDS = ("event", "cupti", "cudagraph")
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
}


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    cache_size: int = 256,
    *,
    device: Any = None,
    early_stop_baseline: float | None = None,
) -> Any:
    """The milliseconds that `fn` keeps the current stream busy, from a cold L2 cache.

    Args:
        warmup, rep: Milliseconds to warm up and to measure for.
        _n_warmup, _n_repeat: Counts of runs, to use instead.
        quantiles: Gives these quantiles instead, as a list if there are several.
        backend: `cupti` counts only the time in which kernels run, in a program that uses PyTorch.
            The others time with CUDA events, and the flush hides the host's time to launch.
        fast_flush, early_stop_baseline: Taken for TileLang's sake.
        return_mode: `min`, `max`, `mean` or `median`.
        cache_size: MiB to write before each run.
        device: A number or a `torch.device`. By default the current GPU.
    """
    for name, value, known in (
        ("backend", backend, _BACKENDS),
        ("return_mode", return_mode, _SUMMARIES),
    ):
        if value not in known:
            raise Error(f"{name} is {value!r}, and must be one of {', '.join(known)}")
    ordinal = device if isinstance(device, int | None) else device.index
    if machine.is_checking():
        fn()
        times = [math.nan]
    elif (gpu := driver.default_device()) is None:
        raise LaunchError(f"timing needs a GPU, and {driver.absence()}")
    else:
        gpu = gpu if ordinal is None else driver.device(ordinal)
        traces = backend == "cupti" and "torch" in sys.modules
        effort = Effort(warmup, rep, _n_warmup, _n_repeat, cache_size * 2**20, kernels_only=traces)
        times = times_ms(fn, gpu, current_stream(gpu.ordinal), effort)
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found


class Profiler:
    """Runs a kernel on made-up arguments, unless `input_tensors` are given."""

    def __init__(self, kernel: Kernel, supply_type: TensorSupplyType | None = None) -> None:
        self.func = kernel
        self.supply_type = supply_type or TensorSupplyType.Auto

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        max_mismatched_ratio: float | None = None,
    ) -> None:
        """As `testing.assert_close`, with up to 0.01 for `atol` and 1% of rounding outliers."""
        judge = within(Tolerance(rtol, atol, max_mismatched_ratio))
        self.manual_assert_close(reference_program, input_tensors, judge)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Judge | None = None,
    ) -> None:
        """Gives `manual_check_prog` the kernel's outputs and the reference's, as two lists.

        It raises or returns false if they differ.
        """
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        case = Case.of(self.func, inputs, reference_program)
        case.check(self.func, manual_check_prog or within(Tolerance()))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Demands the same outputs from every run, which an element left unwritten would not be."""
        inputs = self._get_inputs()
        case = Case(inputs, outputs_of(self.func, inputs))
        for name, output in zip(self.func.program.returns, case.expected, strict=False):
            if len(unwritten := np.argwhere(leftovers(as_numpy(output)))):
                raise AssertionError(
                    f"nothing wrote {len(unwritten)} elements of `{name}`, so they hold whatever "
                    f"the memory did; the first is at {unwritten[0].tolist()}"
                )
        for _ in range(repeat):
            case.check(self.func, within(Tolerance(0, 0)))

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        """Times the kernel, or `func` on the kernel's arguments. `options` go to `do_bench`."""
        if input_tensors is None:
            input_tensors = self._get_inputs(dynamic_symbolic_constraints)
        if func is not None and func is not self.func:
            run = functools.partial(func, *input_tensors)
            return do_bench(run, warmup, rep, n_warmup, n_repeat, **options)
        with self.func.repeated(*input_tensors) as repeated:
            return do_bench(repeated.run, warmup, rep, n_warmup, n_repeat, **options)

    def _get_inputs(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        return supply(self.func.program, self.supply_type, sizes or {})
