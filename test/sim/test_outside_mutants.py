"""`benchmarks/outside` calls a mutant harmless only for a reason, which no error ever has."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from tilewright import sim

WAIT = "{{ again: mbarrier.try_wait.parity.shared.b64 p, [full], {}; @!p bra again; }}".format
# Each line says what its removal is. No reason is known for the last two: they count as missed.
PTX = f""".version 8.0
.target sm_90
.address_size 64
.entry k(.param .u64 out) {{
  .reg .b32 tid, own, other, v; .reg .b64 at; .reg .pred p, first;
  .shared .align 16 .b8 row[256]; .shared .b64 full;
  mov.u32 tid, %tid.x; setp.eq.u32 first, tid, 0; ld.param.u64 at, [out];
  mad.wide.u32 at, tid, 4, at; shl.b32 own, tid, 2; xor.b32 other, own, 128;
  @first mbarrier.init.shared.b64 [full], 64;
  fence.mbarrier_init.release.cluster;  // harmless
  bar.sync 0;  // error
  {WAIT(1)}  // harmless
  bar.sync 0;  // harmless
  mov.u32 v, row; add.u32 own, own, v; add.u32 other, other, v; st.shared.u32 [own], tid;
  fence.proxy.async;  // harmless
  mbarrier.arrive.shared.b64 _, [full];
  {WAIT(0)}  // error
  ld.shared.u32 v, [other];
  bar.sync 0;  // error
  cp.async.wait_all;  // harmless
  cp.async.ca.shared.global [own], [at], 4;
  cp.async.wait_all;  // error
  bar.sync 0;  // error
  ld.shared.u32 v, [other];
  bar.warp.sync -1;  // harmless
  bar.sync 0;  // missed
  st.global.u32 [at], v;
  membar.gl;  // missed
  ret;
  bar.sync 0;
}}"""


@pytest.fixture
def mutate(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    with monkeypatch.context() as saving:
        saving.setenv("TILEWRIGHT_SAVE_LAUNCHES", str(tmp_path))
        assert not sim.run(PTX, [np.arange(64, dtype=np.int32)], grid=1, block=64).findings
    mutants = importlib.import_module("benchmarks.outside.mutants")
    return lambda count, seed: mutants.mutate(tmp_path, count, seed)


def test_each_removal_that_runs_gets_its_verdict(mutate):
    outcomes, lines = mutate(100, 0), enumerate(PTX.splitlines(), 1)
    expected = {number: line.split("// ")[1] for number, line in lines if "// " in line}
    assert {each.line: each.verdict for each in outcomes} == expected
    assert all(bool(each.reason) == (each.verdict == "harmless") for each in outcomes)


def test_a_seed_fixes_the_sample(mutate):
    assert mutate(3, 1) == mutate(3, 1) != mutate(3, 2)
    assert len(mutate(3, 1)) == 3
