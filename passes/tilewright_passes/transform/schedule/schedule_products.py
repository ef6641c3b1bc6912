"""Decides who issues the tcgen05 products, and where threads wait for them."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.tensor_layout import COLUMNS, allocation_columns
from tilewright_ir.types import integer, space_of

from ...analysis.buffers import SCRATCH
from ...analysis.effects import accesses
from ...analysis.issuer import READERS, ring_operands, thread_uses, why_no_issuer
from ...analysis.pool import blocks_per_sm, placed_pool
from ...analysis.registers import launch_registers, peak_registers
from ...analysis.structure import (
    LOOPS,
    Op,
    ancestors,
    block_of,
    definer,
    enclosing,
    identity,
    ops,
    threads_of,
    walk,
)
from ...analysis.tensor_memory import (
    Claim,
    Timeline,
    pack_columns,
    stretch,
    tensor_allocs,
    tensor_layout,
    touches,
)
from ...base import KernelPass
from ...edit import after, at_start, before, following, new_barriers, set_attribute, variable
from ..control.promote import Promote
from .hand_over import Exchange, Tenancy, aliases_of

_SLOTS = 2
_SPARE_REGISTERS = 16


@dataclass(frozen=True)
class ScheduleProducts(KernelPass):
    """Replaces each blocking `tile.tensor_mma` by its start, a commit and a wait.

    It runs after barriers are in place. In a kernel with a producer, the products are marked for a
    warp of their own, which `tile-specialize-products` makes. That warp runs ahead of the author's
    threads as far as its inputs and the columns allow, so an accumulator that is used again and
    again gets two slots if they fit. Otherwise one of the author's threads issues, and all wait.
    """

    name = "tile-schedule-products"

    def apply(self, kernel: tile.KernelOp) -> None:
        products = [op for op in walk(kernel, tile.TensorMmaOp) if op.blocking]
        if not products:
            return
        reason = why_no_issuer(kernel, products)
        if reason is None and any(SCRATCH not in op.attributes for op in tensor_allocs(kernel)):
            reason = "the author places tiles in tensor memory"
        homes = [] if reason else _homes(kernel, products)
        if (needed := _columns(homes)) > COLUMNS:
            reason = f"running ahead would take {needed} columns of tensor memory"
        if reason:
            text = f"the threads wait for each product, because {reason}"
            remark(products[0], "schedule", text, taken=False)
            for product in products:
                _await_at_once(product, kernel)
        else:
            _give_to_issuer(kernel, products, homes)
        for product in products:
            del product.attributes["blocking"]
        Promote(fragments=False).apply(kernel)


def _await_at_once(product: Op, kernel: tile.KernelOp) -> None:
    assert not product.pair, "tile-pair-products pairs only what an issuer can run"
    with at_start(kernel), product.location:
        done, phase = new_barriers("product done", 1, 1), variable("phase", integer(32))
    with before(product):
        # It also keeps the commit from overtaking a thread that has yet to see the last one.
        tile.sync()
    with after(product):
        tile.tensor_commit(done, constant(0))
        parity = tile.load(phase, [])
        tile.wait(done, constant(0), parity)
        tile.store(arith.xori(parity, constant(1)), phase, [])


@dataclass
class _Home:
    """Accumulators of one type that take turns in the same slots."""

    tenancies: list[Tenancy] = field(default_factory=list)
    slots: int = 1

    @property
    def products(self) -> list[Op]:
        return [op for tenancy in self.tenancies for op in tenancy.products]

    @property
    def claims(self) -> list[Claim[None]]:
        operands = {str(op.a.type): op.a for op in self.products if space_of(op.a) == "tmem"}
        sums = self.slots * tensor_layout(self.tenancies[0].buffer).columns
        return [
            Claim(None, n) for n in (sums, *(tensor_layout(a).columns for a in operands.values()))
        ]


def _columns(homes: list[_Home]) -> int:
    return pack_columns(claim for home in homes for claim in home.claims)[1]


def _homes(kernel: tile.KernelOp, products: list[Op]) -> list[_Home]:
    """Copies of one product share slots. Other accumulators do only if they must."""
    timeline, tenancies = Timeline(kernel), []
    for buffer in dict.fromkeys(op.d for op in products):
        own = [op for op in products if op.d == buffer]
        statements = stretch([definer(buffer), *touches(buffer)])
        tenancies.append(
            (Tenancy(buffer, own, statements), timeline.lifetime(statements, threads_of(own[0])))
        )
    for by_place in (True, False):
        groups: list[list[int]] = []
        for number, (tenancy, lifetime) in enumerate(tenancies):
            for group in groups:
                first = tenancies[group[0]][0].buffer
                alike = first.type == tenancy.buffer.type
                if by_place:
                    alike = alike and first.owner.location == tenancy.buffer.owner.location
                if alike and not any(lifetime.meets(tenancies[n][1]) for n in group):
                    group.append(number)
                    break
            else:
                groups.append([number])
        homes = [_Home([tenancies[n][0] for n in group]) for group in groups]
        if _columns(homes) <= COLUMNS:
            break
    return homes


def _sharers(kernel: tile.KernelOp, columns: int) -> int:
    """How many blocks an SM can hold with their columns, a producer and an issuer."""
    most = min(blocks_per_sm(kernel, placed_pool(kernel)), COLUMNS // allocation_columns(columns))
    if "tile.blocks_per_sm" not in kernel.attributes:
        threads, needed = kernel.threads.value + 2 * WARP_THREADS, peak_registers(kernel)
        while most > 1 and launch_registers(threads, most) < needed + _SPARE_REGISTERS:
            most -= 1
    return max(most, 1)


def _give_to_issuer(kernel: tile.KernelOp, products: list[Op], homes: list[_Home]) -> None:
    sharers, by_threads = _sharers(kernel, _columns(homes)), thread_uses(kernel)
    set_attribute(kernel, "tile.blocks_per_sm", sharers)
    changed = {root for root, writes in by_threads.items() if writes}
    remark(products[0], "roles", "a warp of its own issues the products, and runs ahead")
    for home in homes:
        again = any(enclosing(t.statements[0], LOOPS) for t in home.tenancies)
        if again and any(t.starts_alone(changed) for t in home.tenancies):
            home.slots = _SLOTS
            if allocation_columns(needed := _columns(homes)) * sharers <= COLUMNS:
                text = "the accumulator has two slots, so one fills while threads read the other"
                remark(home.products[0], "schedule", text)
            else:
                home.slots, room = 1, COLUMNS // sharers
                text = f"the accumulator has one slot, as two would take {needed} of {room} columns"
                remark(home.products[0], "schedule", text, taken=False)
    rings = dict.fromkeys(ring for op in products for ring in ring_operands(op))
    aliases = {ring: aliases_of(ring, kernel) for ring in rings}
    for release in walk(kernel, tile.ReleaseOp):
        if release.ring in rings and release.ring not in by_threads:
            _hoist(release)
    awaited: set[int] = set()
    for home in homes:
        exchange = Exchange(kernel, home.tenancies[0], home.slots)
        for tenancy in home.tenancies:
            awaited |= exchange.arrange(tenancy, changed, aliases)
    for ring in rings:
        fetches = [op for op in walk(kernel, tile.FetchOp) if op.ring == ring]
        # Before they reuse its bytes, the threads must know that every copy has landed.
        unseen = aliases[ring] and not all(_is_followed(op, awaited) for op in fetches)
        set_attribute(definer(ring), READERS, "both" if ring in by_threads or unseen else "issuer")


def _hoist(release: Op) -> None:
    """A commit waits for all earlier products, so it goes right after the last that matters."""
    statements = ops(block_of(release))
    for op in reversed(statements[: statements.index(release)]):
        if any(access.root == release.ring for access in accesses(op, "shared")):
            release.move_after(op)
            return


def _is_followed(fetch: Op, awaited: set[int]) -> bool:
    return any(identity(op) in awaited for op in (*ancestors(fetch), *following(fetch)))
