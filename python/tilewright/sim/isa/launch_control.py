"""clusterlaunchcontrol, by which a cluster takes over the work of one that has not started."""

from __future__ import annotations

import numpy as np

from tilewright.sim.check.events import Completion, Unit
from tilewright.sim.isa.decoder import Decoder, in_turn, rule
from tilewright.sim.isa.elementwise import elementwise
from tilewright.sim.machine import access, mbarrier
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import with_rank
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.threads import Threads

# The answer is opaque. Here it is four words: the first block's x, y and z, and 1 on success.
_ANSWER_BYTES = 16
_QUERIES = {"is_canceled": 3, **{f"get_first_ctaid::{axis}": i for i, axis in enumerate("xyz")}}


@rule("clusterlaunchcontrol.try_cancel.async")
def _try_cancel(d: Decoder) -> Step:
    d.ignore("b128", "mbarrier::complete_tx::bytes")
    space, to_all = d.space(), d.flag("multicast::cluster::all")
    target, signal = d.pointer(space), d.pointer(space)
    space = "shared::cluster" if space == "shared" else space

    def step(block: Block, threads: Threads) -> None:
        for thread in threads.groups(1):
            first = block.machine.cancel_cluster()
            answer = np.array([[*first, 1] if first else [0] * 4], np.uint32).view(np.uint8)
            for rank in range(len(block.cluster.blocks)) if to_all else [block.rank]:
                address, at = (with_rank(p.uniform(block, thread), rank) for p in (target, signal))
                barrier = mbarrier.find(block, thread, space, at)
                actor = block.actor(thread, Unit.BULK_COPY, Completion("a wait on its mbarrier"))
                rows = access.Rows.per_thread(space, np.array([address]), _ANSWER_BYTES, thread)
                access.store(block, actor, rows, answer)
                barrier.track(actor, thread.bits)
                barrier.complete_bytes(block, thread, _ANSWER_BYTES)

    return step


@rule("clusterlaunchcontrol.query_cancel")
def _query(d: Decoder) -> Step:
    d.ignore("b128", "v4")
    first, t = _QUERIES.get(d.choice([*_QUERIES, "get_first_ctaid"]), 0), d.type()
    results = [d.result(t, item) for item in d.items()[:4]]
    halves = d.halves(d.source).operands

    def word(index: int) -> Step:
        shift = 32 * ((first + index) % 2)
        half = halves[(first + index) // 2 % 2]
        return elementwise(lambda bits: (bits >> shift).astype(np.uint32), results[index], half)

    return in_turn(*map(word, range(len(results))))
