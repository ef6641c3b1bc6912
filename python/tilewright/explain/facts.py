"""What both forms of an explanation say: resources by kernel, and remarks by source line."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright.program import Program
from tilewright.runtime.ptxas import Resources
from tilewright.runtime.variant import Variant
from tilewright_ir.diagnostics import Remark, Span
from tilewright_ir.targets import (
    REGISTER_FILES,
    REGISTER_GRAIN,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    WARP_THREADS,
    Target,
)

_COSTLIEST = 5
_LEAST_COST = 0.01


@dataclass(frozen=True, order=True)
class Line:
    file: str
    number: int

    @staticmethod
    def of(spans: Iterable[Span]) -> Line | None:
        return next((Line(span.file, span.line) for span in spans), None)

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).rstrip().expandtabs(4)

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def by_line(remarks: Iterable[Remark]) -> list[tuple[Line | None, list[Remark]]]:
    """In source order, with each thing said once, and with what has no line first."""
    groups: dict[Line | None, dict[tuple[str, str], Remark]] = {}
    explained = set()
    for remark in remarks:
        if remark.layout and (remark.layout, remark.text) in explained:
            continue  # A later value of a fragment, in the same layout for the same reason.
        explained.add((remark.layout, remark.text))
        groups.setdefault(Line.of(remark.spans), {}).setdefault((remark.topic, remark.text), remark)
    ordered = sorted(groups, key=lambda line: line or Line("", 0))
    return [(line, list(groups[line].values())) for line in ordered]


def costliest(remarks: Iterable[Remark]) -> list[tuple[Line | None, Remark]]:
    """The few declined optimisations that are estimated to lose the most speed, worst first."""
    costly = (remark for remark in remarks if not remark.taken and remark.cost >= _LEAST_COST)
    once = by_line(sorted(costly, key=lambda remark: -remark.cost))
    found = [(line, remark) for line, own in once for remark in own]
    return sorted(found, key=lambda each: -each[1].cost)[:_COSTLIEST]


def summaries(program: Program, variant: Variant) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """For each kernel, its symbol and rows of a name and a value."""
    target, assumptions = variant.machine.card, dict(variant.job.assumptions)
    conflicts = {Line.of(remark.spans) for remark in variant.remarks if remark.topic == "banks"}
    # A remark knows its line, but not its kernel.
    scope = ", in this kernel or another" * (bool(conflicts) and len(program.calls) > 1)
    for call in program.calls:
        info, used = variant.kernels[call.symbol], variant.resources_of(call.symbol)
        launch = f"{' x '.join(map(str, call.grid))} blocks of {info.threads} threads"
        launch += f", in clusters of {info.cluster}" * (info.cluster > 1)
        launch += ", walked by persistent blocks" * info.persistent
        assumed = assumptions[call.symbol]
        aligned = ", ".join(call.arguments[index] for index in assumed.aligned) or "nothing"
        overlap = "may overlap" if assumed.may_alias else "do not overlap"
        spills = f"{used.spill_bytes:,} bytes spilled" if used.spill_bytes else "no spills"
        spills += f", {used.local_bytes:,} bytes of local memory" * bool(used.local_bytes)
        rows = [
            ("launch", launch),
            ("arguments", f"aligned to 16 bytes: {aligned}; written tensors {overlap} others"),
            ("registers", f"{used.registers} a thread at launch, {spills}"),
            ("shared memory", f"{used.shared_bytes:,} of {target.shared_bytes:,} bytes"),
            ("occupancy", occupancy(used, info.threads, target)),
            ("bank conflicts", ", ".join(sorted(map(str, conflicts))) + scope or "none found"),
        ]
        yield call.symbol, rows + [("ptxas", note) for note in used.notes]


def block_limits(used: Resources, threads: int, target: Target) -> dict[str, int]:
    """How many blocks each resource lets onto an SM."""
    warps, sm_warps = -(-threads // WARP_THREADS), target.sm_threads // WARP_THREADS
    warp_registers = max(-(-used.registers // REGISTER_GRAIN), 1) * REGISTER_GRAIN * WARP_THREADS
    file_warps = REGISTERS_PER_SM // REGISTER_FILES // warp_registers
    sm_bytes = target.shared_bytes + RESERVED_SHARED_BYTES
    return {
        "registers": REGISTER_FILES * file_warps // warps,
        "shared memory": sm_bytes // (used.shared_bytes + RESERVED_SHARED_BYTES),
        "threads": sm_warps // warps,
        "the count of blocks": target.sm_blocks,
    }


def occupancy(used: Resources, threads: int, target: Target) -> str:
    warps, sm_warps = -(-threads // WARP_THREADS), target.sm_threads // WARP_THREADS
    limits = block_limits(used, threads, target)
    blocks = min(limits.values())
    causes = " and ".join(name for name, limit in limits.items() if limit == blocks)
    return (
        f"{blocks} block{'s' * (blocks != 1)} an SM, {blocks * warps} of {sm_warps} warps, "
        f"limited by {causes}"
    )
