"""Launches that are saved to files, and run again."""

import struct

import ml_dtypes
import numpy as np
import pytest

from tilewright import sim
from tilewright.errors import LaunchError

from .test_allocations import ADD, HEAD, REGISTERS, SCATTER


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Gives the launches so far, and saves no more."""
    monkeypatch.setenv("TILEWRIGHT_SAVE_LAUNCHES", str(tmp_path / "launches"))

    def launches():
        monkeypatch.delenv("TILEWRIGHT_SAVE_LAUNCHES")
        return [sim.SavedLaunch(path) for path in sorted((tmp_path / "launches").iterdir())]

    return launches


def test_each_replay_starts_from_the_memory_before_the_launch(saved):
    x = np.arange(8, dtype=np.int32)
    assert sim.run(ADD, [(np.int8(1), x, x, 5)], grid=1, block=8).ok
    [launch] = saved()
    for _ in range(2):
        [memory] = launch.run().memory
        assert memory.view(np.int32).tolist() == x.tolist() == list(range(5, 13))
    [memory] = launch.run(ADD.replace("add.u32", "mul.lo.u32"), block=2).memory
    assert memory.view(np.int32).tolist() == [0, 5, 2, 3, 4, 5, 6, 7]


def test_a_replay_has_the_findings_of_aliases_strides_and_unwritten_bytes(saved):
    x, y = np.arange(16, dtype=np.int32), np.zeros(8, np.int32)
    unwritten = sim.Allocation(np.zeros(8, np.int32), 0x1000, "unwritten", is_written=False)
    raw = struct.pack("bPPi4x", 0, unwritten.address, y.ctypes.data, 5)
    reports = [
        sim.run(ADD, [(True, x, x[1:], 0)], grid=1, block=8),
        sim.run(ADD, [(True, x[::2], y, 0)], grid=1, block=8),
        sim.run(ADD, [(True, y, x, 0)], grid=1, block=8, fresh=[sim.Fresh("y", y)]),
        sim.run(ADD, raw, grid=1, block=8, allocations=[unwritten, y]),
    ]
    assert not any(report.ok for report in reports)
    assert [launch.run().report.findings for launch in saved()] == [r.findings for r in reports]


def test_only_the_allocations_that_were_reached_are_saved(saved):
    target, other = np.zeros(2, np.int32), np.zeros(1 << 20, np.int32)
    pointers = np.array([target.ctypes.data + 4, target.ctypes.data], np.uint64)
    assert sim.run(SCATTER, [pointers], grid=1, block=2, allocations=[target, other]).ok
    [launch] = saved()
    assert [each.tobytes() for each in launch.run().memory] == [
        pointers.tobytes(),
        target.tobytes(),
    ]


def test_variables_tensor_maps_and_chosen_blocks_are_saved(saved):
    ptx = f"""{HEAD}.const .u32 c;
    .entry k(.param .align 64 .b8 map[128], .param .u64 p, .param .b16 h) {{ {REGISTERS}
      ld.param.u64 %d1, [p]; ld.const.u32 %r1, [c]; mov.u32 %r2, %ctaid.x; ld.param.u16 %r3, [h];
      ld.param.u32 %r4, [map+32]; st.global.v4.u32 [%d1], {{%r1, %r2, %r3, %r4}}; }}"""
    variables, out = sim.Variables(ptx), np.zeros(4, np.uint32)
    variables["c"].bytes[0] = 7
    tiles = sim.TensorMap(np.zeros((8, 64), ml_dtypes.bfloat16), (8, 64), 128)
    args = [tiles, out, ml_dtypes.bfloat16(1)]
    assert sim.run(ptx, args, grid=9, block=1, blocks=[4], variables=variables).ok
    assert out.tolist() == [7, 4, 0x3F80, 63]
    assert out.tobytes() in [each.tobytes() for each in saved()[0].run().memory]


def test_a_dependent_launch_overlaps_the_one_that_it_runs_after(saved):
    x, y = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    waiting = ADD.replace("ld.u32", "griddepcontrol.wait; ld.u32")
    sim.run(ADD, [(True, x, y, 1)], grid=1, block=8)
    sim.run(waiting, [(True, y, x, 1)], grid=1, block=8)
    first, second = saved()
    assert second.run(after=first).report.ok
    assert second.run(ADD).report.ok
    assert {f.rule for f in second.run(ADD, after=first).report.findings} == {"dependent-launch"}


@pytest.mark.parametrize("kept_bytes", [0, 3, 300])
def test_a_damaged_file_is_refused(saved, kept_bytes):
    sim.run(SCATTER, [0], grid=1, block=1)
    path = saved()[0].path
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(LaunchError, match="is not a saved launch, or is damaged"):
        sim.SavedLaunch(path)


def test_a_folder_that_cannot_be_written_is_named(saved, tmp_path):
    (tmp_path / "launches").touch()
    with pytest.raises(LaunchError, match=r"cannot save a launch in .*launches: File exists"):
        sim.run(SCATTER, [0], grid=1, block=1)
