"""Until griddepcontrol.wait, a dependent launch runs beside the kernels before it."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright import sim

from .kernels import rules, run

WAIT, TRIGGER = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"
READ, WRITE = "ld.global.b32 r0, [arg0];", "@first st.global.b32 [arg0], 1;"
RACE = ["dependent-launch"]


def last_of(*bodies, between=lambda: None, **options):
    data = np.zeros(4, np.uint32)
    with sim.recording() as reports:
        for body in bodies[:-1]:
            assert run(body, data).ok
        between()
        run(bodies[-1], data[:2], **options)
    return rules(reports[-1])


@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        ([WRITE, WAIT + READ], []),
        ([WRITE, READ + WAIT], RACE),
        ([WRITE + TRIGGER, WRITE + WAIT], RACE),
        ([WRITE, READ.replace("0]", "0 + 4]") + WAIT], []),
        ([TRIGGER + READ, READ + WAIT], []),
        ([TRIGGER + READ, WRITE + WAIT], RACE),
        ([READ, WRITE + WAIT], []),
        ([WRITE, f"@first {WAIT} {READ}"], RACE),
        ([WRITE, f"@first {WAIT} bar.sync 0; {READ}"], []),
        ([WRITE, READ], []),
        ([WRITE, WAIT + TRIGGER, READ + WAIT], []),
        ([WRITE, TRIGGER + WAIT, READ + WAIT], RACE),
        ([WRITE, TRIGGER, READ + WAIT], []),
    ],
)
def test_accesses_before_the_wait(bodies, expected):
    assert last_of(*bodies) == expected


def test_the_launch_says_whether_it_is_dependent():
    assert last_of(WRITE, READ, dependent=True) == RACE
    assert last_of(WRITE, READ + WAIT, dependent=False) == []


def test_the_host_may_wait_between_them():
    assert last_of(WRITE, READ + WAIT, between=sim.synchronize) == []


def test_a_flag_may_stand_in_for_the_wait():
    signal = TRIGGER + WRITE + "@first st.release.gpu.global.b32 [arg0 + 4], 1;"
    spin = "spin: ld.acquire.gpu.global.b32 r1, [arg0 + 4]; setp.eq.u32 p0, r1, 0; @p0 bra spin;"
    assert last_of(signal, spin + READ, dependent=True) == []


def two_steps(waits_first):
    @T.prim_func
    def main(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            T.pdl_trigger()
            for i in T.Parallel(128):
                x[i] += 1
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((128,), "float32")
            if waits_first:
                T.pdl_sync()
            T.copy(x, held)
            T.pdl_sync()
            T.copy(held, y)

    return tw.compile(main, target="sm_90a")


@pytest.mark.parametrize(("waits_first", "expected"), [(True, []), (False, RACE)])
def test_the_kernels_of_one_call(waits_first, expected):
    report = tw.check(two_steps(waits_first), *np.zeros((2, 128), np.float32))
    assert rules(report) == expected
    assert waits_first or "T.copy(x, held)" in str(report)


def test_the_kernels_of_two_calls(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")

    @T.prim_func
    def early(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((128,), "float32")
            T.copy(x, held)
            T.pdl_sync()
            T.copy(held, y)

    kernel, (x, y, z) = tw.compile(early, target="sm_90a"), np.zeros((3, 128), np.float32)
    with sim.recording():
        kernel(x, y)
        kernel(x, z)
        with pytest.raises(tw.LaunchError, match="may still be running"):
            kernel(z, y)
