"""Keeps the variants of a program, and picks the one that suits a call."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.errors import CompileError, LaunchError
from tilewright.program import Program, TensorParam
from tilewright.runtime import assumptions, machine, magnitudes
from tilewright.runtime.assumptions import ByKernel
from tilewright.runtime.binding import Bound
from tilewright.runtime.compiler import Job
from tilewright.runtime.driver import Device
from tilewright.runtime.machine import Machine
from tilewright.runtime.options import Options
from tilewright.runtime.permission import Forbidden
from tilewright.runtime.variant import Variant, supplier
from tilewright.symbolic import all_of, any_of, because


def usual_job(program: Program, target: str, options: Options) -> tuple[Job, Machine]:
    """The compilation for aligned arguments that do not overlap, on the default GPU."""
    chosen = machine.choose(target, machine.default_device())
    return _job(program, options, chosen, assumptions.usual(program)), chosen


class Selector:
    def __init__(self, program: Program, target: str, usual: Variant) -> None:
        self.program = program
        self.target = target
        """As requested, so possibly `auto`."""
        self.usual = usual
        self.variants = {(usual.machine, usual.job.assumptions): usual}
        self._written = {
            call.symbol: [call.arguments[index] for index in usual.kernels[call.symbol].written]
            for call in program.calls
        }
        self.written = frozenset(program.cleared).union(*self._written.values())

    def select(
        self,
        bound: Bound,
        device: Device | None,
        addresses: Mapping[str, int],
        assumes_nothing: bool = False,
    ) -> Variant:
        """With `assumes_nothing`, one that suits any addresses and strides."""
        chosen = machine.choose(self.target, device)
        if assumes_nothing:
            aligned, aliased = list[str](), list(self._written)
        elif any_of(all_of(size != 0 for size in grid) for grid in bound.grids):
            aligned = assumptions.aligned(bound, addresses)
            aliased = assumptions.aliased(bound, self._written, addresses)
        else:  # Nothing will run, so any variant will do.
            return self._variant(chosen, self.usual.job.assumptions)
        with because("a size, a tensor or the grid is larger than its kernels can count"):
            assumed = assumptions.by_kernel(
                self.program, aligned, aliased, magnitudes.of_call(bound)
            )
        try:
            return self._variant(chosen, assumed)
        except Forbidden:
            raise
        except CompileError as error:
            reasons = [
                f"`{param.name}`: {reason}"
                for param in self.program.params
                if isinstance(param, TensorParam)
                for holds, reason in assumptions.irregularities(
                    param, bound.geometries[param.name], addresses[param.name]
                )
                if holds
            ]
            reasons += magnitudes.excesses(bound)
            if aliased:
                reasons.append("a tensor that it writes overlaps another")
            heading = f"{self.program.name} cannot be compiled for these arguments:"
            raise LaunchError("\n  ".join([heading, *reasons]) + f"\n{error}") from None

    def _variant(self, chosen: Machine, assumed: ByKernel) -> Variant:
        if (chosen, assumed) not in self.variants:
            job = _job(self.program, self.usual.job.options, chosen, assumed)
            self.variants[chosen, assumed] = supplier.get()(job, chosen)
        return self.variants[chosen, assumed]


def _job(program: Program, options: Options, chosen: Machine, assumed: ByKernel) -> Job:
    return Job(program.ir, chosen.card, chosen.sm_count, options, assumed)
