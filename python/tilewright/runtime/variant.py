"""One compilation of a program: for one machine, and one set of facts about the arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

from tilewright.runtime import cache, compiler, permission, ptxas
from tilewright.runtime.compiler import Job
from tilewright.runtime.machine import Machine
from tilewright.runtime.ptxas import Resources
from tilewright_ir.layout import Layout


class Variant:
    """It has its PTX from the start, and runs `ptxas` when first asked for more."""

    def __init__(self, job: Job, machine: Machine) -> None:
        self.job = job
        self.machine = machine
        with _naming(job):
            lowered = compiler.lower(job)
        self.ptx = lowered.ptx
        self.kernels = lowered.kernels
        self.scalar_bytes = lowered.scalar_bytes
        self.remarks = lowered.remarks

    @cached_property
    def assembly(self) -> ptxas.Assembly:
        with _naming(self.job):
            return ptxas.assemble(self.ptx, self.machine.architecture, self.job.options.ptxas_flags)

    def resources_of(self, symbol: str) -> Resources:
        return self.assembly.resources(symbol, self.kernels[symbol].shared_bytes)

    @property
    def resources(self) -> Resources:
        """The most that any of the program's kernels takes, and all their notes."""
        each = list(map(self.resources_of, self.kernels))
        return Resources(
            max(used.registers for used in each),
            max(used.spill_bytes for used in each),
            max(used.local_bytes for used in each),
            max(used.shared_bytes for used in each),
            tuple(dict.fromkeys(note for used in each for note in used.notes)),
        )

    @property
    def layouts(self) -> dict[str, Layout]:
        return {r.layout.name: r.layout.layout for r in self.remarks if r.layout}

    def mlir(self, stage: str, locations: bool = False) -> str:
        return compiler.stage_text(self.job, stage, locations)


supplier: ContextVar[Callable[[Job, Machine], Variant]] = ContextVar("supplier", default=Variant)
"""Gives the variants that calls need."""


def assembled(job: Job, machine: Machine, use_cache: bool) -> Variant:
    """What a worker process does. It needs no GPU, and shares no disk with the caller."""
    (cache.enable_cache if use_cache else cache.disable_cache)()
    return finished(job, machine, may_compile=True)


def finished(job: Job, machine: Machine, may_compile: bool) -> Variant:
    """With its binary. Unless it `may_compile`, it raises `Forbidden` for what the cache lacks."""
    with permission.in_this_thread(may_compile):
        variant = Variant(job, machine)
        variant.assembly  # noqa: B018
    return variant


@contextmanager
def _naming(job: Job) -> Iterator[None]:
    try:
        yield
    except permission.Forbidden as error:
        error.call = job.assumptions[0][0]
        raise
