"""Channels order what they promise to, as the simulator's race checker sees it."""

import numpy as np
import pytest
from mlir import ir

from tilewright_ir import new_context, tile
from tilewright_passes.analysis.structure import walk
from tilewright_passes.edit import set_attribute
from tilewright_passes.transform.control.promote import Promote
from tilewright_passes.transform.schedule.lower_channels import LowerChannels

BARRIERS_FROM, TRIPS = 1024, (0, 1, 7)


def lowered(text, target="sm_90a"):
    with new_context():
        module = ir.Module.parse(f'module attributes {{tile.target = "{target}"}} {{{text}}}')
        LowerChannels().run(module)
        Promote().run(module)
        kernel, end = module.body.operations[0], BARRIERS_FROM
        for op in walk(kernel, tile.AllocBarriersOp):
            set_attribute(op, "offset", end)
            end += 8 * len(op.arrivals)
        set_attribute(kernel, "tile.shared_bytes", end)
        return str(kernel)


def ring(depth, producer, consumer):
    """Each consumer sums what the producer of the same number sends. Then the slots are reused."""
    slots = f"!tile.shared<{depth}x64xi32>"

    def side(first, last, statements, ending=""):
        return f"""tile.role {first} to {last} {{
          %first = arith.constant {first} : i32
          %i = arith.subi %thread, %first : i32
          scf.for %k = %c0 to %trips step %c1 : i32 {{ {statements} }}
          {ending} }}"""

    fill = f"""%free = tile.acquire %rows
        %value = arith.addi %k, %i : i32
        tile.store %value, %ring[%free, %i] : {slots}
        tile.commit %rows[%free]"""
    use = f"""%full = tile.await %rows
        %value = tile.load %ring[%full, %i] : {slots}
        tile.release %rows : !tile.channel
        tile.store %value, %out[%k, %i] : !tile.global<7x64xi32>"""
    wipe = f"""tile.drain %rows : !tile.channel
        %depth = arith.constant {depth} : i32
        scf.for %slot = %c0 to %depth step %c1 : i32 {{
          tile.store %c0, %ring[%slot, %i] : {slots} }}"""
    return f"""tile.kernel @k(%out: !tile.global<7x64xi32>, %trips: i32) threads(128) grid(1) {{
      %c0 = arith.constant 0 : i32
      %c1 = arith.constant 1 : i32
      %thread = tile.thread_id
      %ring = tile.alloc "ring" {{offset = 0, swizzle = 0}} : {slots}
      %rows = tile.channel "rows" depth {depth} of %ring : {slots}
      {side(*producer, fill, wipe)}
      {side(*consumer, use)} }}"""


@pytest.mark.parametrize(
    "target, depth, producer, consumer",
    [
        ("sm_90a", 1, (64, 128), (0, 64)),
        ("sm_90a", 3, (64, 104), (8, 48)),
        ("sm_80", 4, (0, 40), (72, 112)),
    ],
    ids=str,
)
def test_slots_pass_in_order_and_a_drain_frees_them_all(run_ir, target, depth, producer, consumer):
    text, count = lowered(ring(depth, producer, consumer), target), consumer[1] - consumer[0]
    for trips in TRIPS:
        out = np.zeros((7, 64), np.int32)
        run_ir(text, out, np.int32(trips), target=target, assemble=not trips)
        np.testing.assert_array_equal(out[:trips, :count], np.add.outer(range(trips), range(count)))


@pytest.mark.parametrize("names_any_barrier", [False, True])
def test_warpgroups_take_turns_in_rotation(run_ir, names_any_barrier):
    """In its turn each appends its number to one list for each lane, with plain accesses."""
    unknown = "tile.role 0 to 32 { tile.sync id %id {count = 32} }" if names_any_barrier else ""
    text = lowered(f"""
      tile.kernel @k(%log: !tile.global<128xi64>, %trips: i32, %id: i32) threads(384) grid(1) {{
        %turn = tile.channel "turn" depth 3 {{scope = "turns"}}
        %c0 = arith.constant 0 : i32
        %c1 = arith.constant 1 : i32
        %c4 = arith.constant 4 : i64
        %c128 = arith.constant 128 : i32
        %thread = tile.thread_id
        %lane = arith.remui %thread, %c128 : i32
        {unknown}
        scf.for %k = %c0 to %trips step %c1 : i32 {{
          %group = tile.await %turn
          %old = tile.load %log[%lane] : !tile.global<128xi64>
          %moved = arith.muli %old, %c4 : i64
          %digit = arith.extui %group : i32 to i64
          %new = arith.addi %moved, %digit : i64
          tile.store %new, %log[%lane] : !tile.global<128xi64>
          tile.release %turn : !tile.channel
        }}
      }}""")
    for trips in TRIPS:
        log = np.zeros(128, np.int64)
        ptx = run_ir(text, log, np.int32(trips), np.int32(1), assemble=not trips)
        assert ("mbarrier" in ptx) == names_any_barrier
        assert set(log) == {int("0" + "012" * trips, 4)}
