"""Finds whether a configuration runs to its end and agrees with the reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright.autotuner.method import Method
from tilewright.autotuner.rehearsal import Rehearsal
from tilewright.cases import Case, outputs_of
from tilewright.errors import Error, LaunchError
from tilewright.runtime import driver
from tilewright.runtime.binding import passed_params
from tilewright.runtime.driver import Device
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.supply import supply

_LEAST_PATIENCE_SECONDS = 5
_PATIENCE_FACTOR = 50
"""One that takes so many times as long as another that works is lost anyway."""
_MOST_SIMULATED_ELEMENTS = 1 << 18


class Examiner:
    def __init__(self, method: Method, inputs: Sequence[Any] | None) -> None:
        """`inputs` are the arguments to examine on, or None to make them up."""
        self.method, self.inputs = method, inputs
        self.rehearsal = Rehearsal()
        self._arguments: dict[str, Sequence[Any]] = {}
        self._cases: dict[str, Case] = {}
        self._limit_seconds = method.timeout

    def close(self) -> None:
        self.rehearsal.close()

    def arguments(self, kernel: Kernel) -> Sequence[Any]:
        """Kernels with equal parameters share them."""
        if self.inputs is not None:
            return self.inputs
        if (key := _signature(kernel)) not in self._arguments:
            method, program = self.method, kernel.program
            args = method.supply_prog(passed_params(program)) if method.supply_prog else None
            self._arguments[key] = supply(program, method.supply_type, {}) if args is None else args
        return self._arguments[key]

    def is_put_off(self, kernel: Kernel) -> bool:
        """Whether to leave the run to the first call, as a simulation that nobody asked for."""
        if self.inputs is not None or self.method.judge:
            return False
        args = self.arguments(kernel)
        elements = sum(geometry.size for geometry in kernel.bind(args).bound.geometries.values())
        return elements > _MOST_SIMULATED_ELEMENTS and kernel.gpu_for(*args) is None

    def objection(self, kernel: Kernel, rehearsals: int = 1) -> str | None:
        """Why the kernel is unfit, if it is. On a GPU another process runs it so often first."""
        args, judge = self.arguments(kernel), self.method.judge
        try:
            device = kernel.gpu_for(*args)
        except LaunchError as error:
            return reason(error)
        if self.is_put_off(kernel):
            return None
        case = self._case(kernel, args) if judge else Case(args, [])
        seconds = math.inf
        try:
            if device and rehearsals:
                seconds = max(
                    self.rehearsal.run(kernel, each.args, device, rehearsals, self._limit_seconds)
                    for each in (case, case.cleared)
                    if each
                )
            if judge:
                case.check(kernel, judge)
            elif device is None:
                outputs_of(kernel, args)
        except Exception as error:  # The author's own check may raise anything.
            stop_if_faulted(kernel, device)
            return reason(error)
        patience = max(_PATIENCE_FACTOR * seconds, _LEAST_PATIENCE_SECONDS)
        self._limit_seconds = min(self._limit_seconds, patience)
        return None

    def proves_little(self, kernel: Kernel) -> bool:
        """Whether a wrong kernel would likely have met no objection either."""
        return bool(self.method.judge) and self._case(kernel, self.arguments(kernel)).proves_little

    def _case(self, kernel: Kernel, args: Sequence[Any]) -> Case:
        if (reference := self.method.ref_prog) is None:
            return Case(args, [])
        if (key := _signature(kernel)) not in self._cases:
            self._cases[key] = Case.of(kernel, args, reference)
        return self._cases[key]


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, Error | AssertionError) and str(error) else repr(error)


def stop_if_faulted(kernel: Kernel, device: Device | None) -> None:
    """After a fault in this process every call fails, so later configurations would be blamed."""
    if device:
        try:
            with device.current():
                driver.call("cuCtxSynchronize")
        except LaunchError as error:
            name = kernel.program.name
            raise LaunchError(
                f"{name} faulted on the GPU with {dict(kernel.config or {})}: {error}"
            ) from None


def _signature(kernel: Kernel) -> str:
    params = passed_params(kernel.program)
    layouts = [(getattr(p, "shape", ()), getattr(p, "strides", None) or ()) for p in params]
    spelled = [[list(map(str, sizes)) for sizes in layout] for layout in layouts]
    return str([spelled, [(param.dtype, param.name in kernel.written) for param in params]])
