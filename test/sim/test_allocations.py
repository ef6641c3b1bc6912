"""Raw parameters, structs, and memory that outlives a launch."""

import struct

import numpy as np
import pytest

from tilewright import sim
from tilewright.errors import LaunchError

HEAD = ".version 8.0\n.target sm_90\n.address_size 64\n"
REGISTERS = ".reg .b32 %r<9>; .reg .b64 %d<9>; mov.u32 %r0, %tid.x; mul.wide.u32 %d0, %r0, 4;"
# struct { char tag; int* in; int* out; int add; }
ADD = f"""{HEAD}.entry add(.param .align 8 .b8 p[32]) {{ {REGISTERS}
  ld.param.u64 %d1, [p+8]; ld.param.u64 %d2, [p+16]; ld.param.u32 %r1, [p+24];
  add.u64 %d1, %d1, %d0; add.u64 %d2, %d2, %d0;
  ld.u32 %r2, [%d1]; add.u32 %r2, %r2, %r1; st.u32 [%d2], %r2; }}"""
# Thread i stores i where entry i of a table points.
SCATTER = f"""{HEAD}.entry scatter(.param .u64 p) {{ {REGISTERS}
  ld.param.u64 %d1, [p]; mad.wide.u32 %d1, %r0, 8, %d1;
  ld.global.u64 %d2, [%d1]; st.global.u32 [%d2], %r0; }}"""


def add(source, target, table, threads=8):
    raw = struct.pack("bPPi4x", 0, source.address, target.address, 5)
    return sim.run(ADD, raw, grid=1, block=threads, allocations=table)


def messages(report):
    return [finding.message for finding in report.findings if finding.severity == "error"]


def test_a_tuple_is_laid_out_as_a_struct():
    x, y = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    assert sim.run(ADD, [(np.int8(1), (x, y), -2)], grid=1, block=8).ok
    assert y.tolist() == (x - 2).tolist()
    [message] = messages(sim.run(ADD, [(True, x, y[:7], 0)], grid=1, block=8))
    assert "byte 28 of argument 0.2, which has 28 bytes" in message


def test_the_fields_of_a_kernel_s_only_parameter_need_no_tuple():
    x, y = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    assert sim.run(ADD, [np.int8(1), x, y, 3], grid=1, block=8).ok
    assert y.tolist() == (x + 3).tolist()


def test_an_overrun_and_a_removed_allocation_are_out_of_bounds():
    x = sim.Allocation(np.arange(9, dtype=np.int32), 0x1000, "x")
    y = sim.Allocation(np.zeros(8, np.int32), 0x7000_0000, "y")
    table = sim.Allocations([x, y])
    assert add(x, y, table).ok
    assert y.array.tolist() == list(range(5, 13))
    assert messages(add(x, y, table, 9)) == [
        "a write of 4 bytes at byte 32 of y, which has 32 bytes"
    ]
    table.remove(y)
    assert "is in no allocation" in messages(add(x, y, table))[0]


def test_one_instruction_reaches_many_allocations():
    targets = [np.full(1, -1, np.int32) for _ in range(32)]
    pointers = np.array([each.ctypes.data for each in targets], np.uint64)
    assert sim.run(SCATTER, [pointers], grid=1, block=32, allocations=targets).ok
    assert [int(each[0]) for each in targets] == list(range(32))


def test_an_argument_and_its_allocation_are_one_memory():
    both = np.zeros(2, np.uint64)
    both[:] = both.ctypes.data
    report = sim.run(SCATTER, [both], grid=2, block=1, allocations=[both])
    assert "race" in {finding.kind for finding in report.findings}


def test_written_bytes_are_followed_across_launches():
    x, y, z = (sim.Allocation(np.zeros(8, np.int32), is_written=n == 0) for n in range(3))
    table = sim.Allocations([x, y, z])
    assert not add(x, y, table, 4).findings
    assert not add(y, z, table, 4).findings
    assert "never written" in messages(add(y, z, table, 5))[0]


def test_the_padding_of_a_struct_may_be_copied_and_stays_unwritten():
    ptx = f"""{HEAD}.entry copy(.param .u64 a, .param .u64 b) {{ {REGISTERS}
      ld.param.u64 %d1, [a]; ld.param.u64 %d2, [b];
      ld.v2.u32 {{%r1, %r2}}, [%d1]; st.v2.u32 [%d2], {{%r1, %r2}}; }}"""
    x, y = (sim.Allocation(np.zeros(1, np.int64), is_written=False) for _ in range(2))
    x.fresh.written[:4] = True
    assert sim.run(ptx, [x.address, y.address], grid=1, block=1, allocations=[x, y]).ok
    assert y.fresh.written.tolist() == [True] * 4 + [False] * 4


def test_variables_outlive_a_launch():
    ptx = f"""{HEAD}.global .u32 total = 7; .global .u64 where = generic(total); .const .u32 step;
      .entry direct() {{ {REGISTERS} ld.const.u32 %r1, [step]; red.global.add.u32 [total], %r1; }}
      .entry indirect() {{ {REGISTERS} ld.global.u64 %d1, [where]; red.add.u32 [%d1], 100; }}"""
    variables = sim.Variables(ptx)
    for step, entry in [(1, "direct"), (0, "indirect"), (10, "direct")]:
        variables["step"].bytes.view(np.int32)[0] = step
        assert sim.run(ptx, [], grid=1, block=2, entry=entry, variables=variables).ok
    assert variables["total"].bytes.view(np.int32)[0] == 229


X = np.zeros(8, np.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sim.Allocations([X, X[4:]]), "overlaps"),
        (lambda: sim.Allocation(X[::2]), "must be contiguous"),
        (lambda: sim.Allocation([1]), "needs an array"),
        (lambda: sim.Allocation(X, 1 << 38), "not global"),
        (lambda: sim.Variables(ADD)["x"], "no .global or .const variable named x"),
        (lambda: sim.run(ADD, bytes(24), grid=1, block=1), "takes 32 bytes of parameters"),
        (lambda: sim.run(ADD, [(X, X)], grid=1, block=1), "has 16 bytes"),
        (lambda: sim.run(ADD, [(X, 1 << 40)], grid=1, block=1), "argument 0.1 is"),
        (lambda: sim.run(ADD, [], grid=1, block=1, allocations=X), "must be a list"),
        (lambda: sim.run(ADD, [], grid=1, block=1, variables=sim.Variables(SCATTER)), "same PTX"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(LaunchError, match=message):
        call()
