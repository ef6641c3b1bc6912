"""Gives pipelined loops that run in turn the same rings."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark

from ...analysis.buffers import label_of, swizzle_of
from ...analysis.fetches import by_threads, inputs_of, pipelined_loop
from ...analysis.lifetimes import scope_of
from ...analysis.pool import Claim, Demand, Pool, blocks_by_memory
from ...analysis.slices import backward_slice
from ...analysis.structure import Op, identity, origin, threads_of, users, walk
from ...base import KernelPass


class ShareRings(KernelPass):
    """Replaces a ring by an earlier one with the same slots, whose loop is over by then.

        scf.for { tile.fetch %first }          scf.for { tile.fetch %first }
        scf.for { tile.fetch %second }   ->    scf.for { tile.fetch %first }

    The later loop's first fetches then run as soon as slots are free, beside the statements between
    the loops, and take no more memory. The ring stays live between the loops, so it does not fire
    if a buffer there needs the bytes.
    """

    name = "tile-share-rings"

    def apply(self, kernel: tile.KernelOp) -> None:
        loops = (pipelined_loop(op) for op in walk(kernel, tile.FetchOp))
        if len({identity(loop) for loop in loops if loop is not None}) < 2:
            return
        demand = Demand(kernel)
        rings = [claim for claim in demand.claims if claim.slots > 1]
        rings.sort(key=lambda ring: min(map(demand.lifetimes.position, _fetches(ring.buffer))))
        runs: dict[Hashable, list[list[Claim]]] = {}
        for ring in rings:
            alike = runs.setdefault(_kind(ring.buffer), [])
            over = (
                run for run in alike if demand.lifetimes.precedes(run[-1].lifetime, ring.lifetime)
            )
            if (run := next(over, None)) is None:
                alike.append(run := [])
            run.append(ring)
        shared = [run for alike in runs.values() for run in alike if len(run) > 1]
        claims = [claim for claim in demand.claims if not any(claim in run for run in shared)]
        for run in shared:
            lifetime = demand.lifetimes.of_statements(scope_of(ring.buffer for ring in run))
            claims.append(replace(run[0], lifetime=lifetime))
        if shared and _worth(kernel, demand.plan(claims)) >= _worth(kernel, demand.plan()):
            for first, *others in shared:
                for other in others:
                    _join(other.buffer, first.buffer)


def _fetches(ring: ir.Value) -> list[Op]:
    return users(ring, tile.FetchOp)


def _kind(ring: ir.Value) -> Hashable:
    """What the fetches of one ring must agree on. The axes decide which blocks can share them."""
    fetches = _fetches(ring)
    axes = frozenset(backward_slice(inputs_of(*fetches)).block_axes)
    fills = frozenset((by_threads(op), threads_of(op)) for op in fetches)
    return ring.type, swizzle_of(ring), fills, axes


def _worth(kernel: tile.KernelOp, pool: Pool) -> tuple[int, bool]:
    return blocks_by_memory(kernel, pool), not pool.stalls


def _join(later: ir.Value, earlier: ir.Value) -> None:
    text = f"`{label_of(later)}` goes on in the ring of the earlier loop's `{label_of(earlier)}`"
    remark(_fetches(later)[0], "memory", text)
    later.replace_all_uses_with(earlier)
    origin(later).erase()
