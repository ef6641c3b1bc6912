"""Arguments, launch shapes, tensor maps and reports."""

import gc
import json
import re

import ml_dtypes
import numpy as np
import pytest

from tilewright import sim
from tilewright.errors import LaunchError

from .kernels import aligned, kernel, kinds, run, wait

SCALARS = """.version 8.0
.target sm_80
.address_size 64
.entry scalars(.param .u64 out, .param .s32 i, .param .f32 x, .param .b16 h, .param .b8 raw[4]) {
    .reg .b64 d; .reg .b32 r<4>;
    ld.param.u64 d, [out]; ld.param.b32 r0, [i]; ld.param.b32 r1, [x]; ld.param.u16 r2, [h];
    ld.param.s8 r3, [raw + 1]; st.v4.b32 [d], {r0, r1, r2, r3};
}"""


def test_scalars_take_the_type_of_their_parameter():
    out = aligned(np.zeros(4, np.int32))
    args = [out, -7, 2, ml_dtypes.bfloat16(1), b"\0\xfe\0\0"]
    assert sim.run(SCALARS, args, grid=1, block=1).ok
    assert out.tolist() == [-7, 0x40000000, 0x3F80, -2]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"args": []}, "takes 5 arguments (.u64, .s32, .f32, .b16, .b8[4]), and was given 0"),
        ({1: 2**32}, "does not fit 32 bits"),
        ({1: 1.5}, "argument 1 (float) cannot fill the parameter i"),
        ({1: np.zeros(1)}, "argument 1 (ndarray) has 8 bytes"),
        ({0: [1, 2]}, "argument 0 (list)"),
        ({0: np.zeros(1, object)}, "holds object"),
        ({"grid": 0}, "grid must be one to three integers"),
        ({"grid": "ab"}, "grid must be one to three integers"),
        ({"grid": (1, 70000)}, "may be at most"),
        ({"block": (64, 32)}, "2048 threads"),
        ({"shared_bytes": 300_000}, "may have 232,448"),
        ({"grid": 3, "cluster": 2}, "not a whole number of clusters"),
        ({"entry": "other"}, "choose an entry from: scalars"),
        ({"blocks": [5]}, "outside the grid"),
        ({"blocks": []}, "no block is chosen"),
        ({"blocks": 0}, "blocks must be a list"),
        ({"step_limit": 0}, "step_limit must be"),
    ],
)
def test_a_bad_launch_is_refused(change, words):
    out = aligned(np.zeros(4, np.int32))
    args = [change.get(i, arg) for i, arg in enumerate([out, 1, 1.0, 1, b"abcd"])]
    options = {"args": args, "grid": 1, "block": 1}
    options |= {key: value for key, value in change.items() if isinstance(key, str)}
    with pytest.raises(LaunchError, match=re.escape(words)):
        sim.run(SCALARS, **options)
    assert not out.any()


def test_a_tensor_map_lists_every_rule_that_it_breaks():
    with pytest.raises(LaunchError) as caught:
        sim.TensorMap(aligned(np.zeros((4, 50), np.float16))[:, 1:], (300, 36), swizzle=64)
    assert str(caught.value).splitlines()[1:] == [
        "  the address is 2 past a multiple of 16 bytes",
        "  dimension 0 has a stride of 100 bytes, "
        "and must have a multiple of 16 from 0 up to 2**40",
        "  box dimension 0 is 300, and must be 1 to 256",
        "  a row of the box has 72 bytes, and must have a multiple of 16",
        "  a row of the box has 72 bytes, more than the swizzle of 64",
    ]


@pytest.mark.parametrize(
    ("array", "box", "words"),
    [
        (np.zeros((1,) * 6), (1,) * 6, "the rank is 6"),
        (np.zeros((8, 8)), (8,), "the array's rank of 2"),
        (np.zeros((8, 8)).T, (8, 8), "the last stride is 64"),
        (np.zeros((0, 8)), (8, 8), "has size 0"),
        (np.zeros((8, 8), complex), (8, 8), "an element has 16 bytes"),
        (np.zeros((8, 8)), (256, 256), "the box has 524,288 bytes"),
        (np.zeros(8), 8, "list of integers"),
        ([0.0], (8,), "needs a NumPy array"),
    ],
)
def test_other_tensor_map_rules(array, box, words):
    with pytest.raises(LaunchError, match=words):
        sim.TensorMap(array, box)


def test_threads_and_blocks_know_where_they_are():
    out = np.zeros((2, 4, 3, 2, 3, 5), np.uint32)
    steps = ["mov.u32 r0, 0;"]
    for name in ("ctaid.z", "ctaid.y", "ctaid.x", "tid.z", "tid.y", "tid.x"):
        steps.append(f"mov.u32 r1, %n{name}; mov.u32 r2, %{name}; mad.lo.u32 r0, r0, r1, r2;")
    steps.append("mad.wide.u32 d0, r0, 4, arg0; mov.u32 r1, %cluster_ctarank; st.b32 [d0], r1;")
    assert run("\n".join(steps), out, grid=(3, 4, 2), block=(5, 3, 2), cluster=(1, 2, 2)).ok
    z, y = np.indices(out.shape)[:2]
    assert (out == 2 * z + y % 2).all()


MARK = "mad.wide.u32 d0, block, 4, arg0; @first st.global.b32 [d0], 1;"


def test_chosen_blocks_bring_their_clusters_and_are_stated():
    out = np.zeros(8, np.uint32)
    report = run(MARK, out, grid=2**31 - 2, cluster=2, blocks=[0, (5, 0, 0)])
    assert out.tolist() == [1, 1, 0, 0, 1, 1, 0, 0]
    assert "ran 4 of 2,147,483,646 blocks" in str(report)
    assert "only these were chosen: (0, 0, 0), (1, 0, 0), (4, 0, 0), (5, 0, 0)" in str(report)


def test_a_block_can_take_over_blocks_that_have_not_started():
    body = f"""mbarrier.init.shared.b64 [smem + 16], 1; mov.u32 r0, block; mov.u32 r1, 0;
    work: mad.wide.u32 d0, r0, 4, arg0; add.u32 r2, block, 1; st.global.b32 [d0], r2;
    mbarrier.arrive.expect_tx.shared.b64 _, [smem + 16], 16; fence.proxy.async;
    clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128
        [smem], [smem + 16];
    {wait("smem + 16", "r1")} xor.b32 r1, r1, 1; .reg .b128 answer; ld.shared.b128 answer, [smem];
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p0, answer;
    clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{r0, _, _, _}}, answer;
    @p0 bra work;"""
    out = np.zeros(6, np.uint32)
    report = run(body, out, grid=6, block=1, shared_bytes=200_000, sm_count=2, target="sm_100a")
    assert kinds(report) == []
    assert out.tolist() == [1, 2, 1, 1, 1, 1]


def test_reports_are_recorded_merged_and_given_as_json():
    with sim.recording() as reports:
        for body in ("", "st.shared.b32 [smem], tid;", "st.shared.b32 [smem], tid;"):
            run(body)
    run("")
    assert [report.ok for report in reports] == [True, False, False]
    assert str(reports[0]).endswith("clean: no findings")
    data = json.loads(sim.Report.merge(reports).to_json())
    (finding,) = data["findings"]
    assert (data["ok"], len(data["launches"])) == (False, 3)
    assert (finding["kind"], finding["count"], finding["sites"][0]["warps"]) == ("race", 2, [0, 1])


def test_a_long_run_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("tilewright.sim.progress._FIRST_LINE_SECONDS", 0)
    sim.run(kernel(""), [], grid=3, block=1, progress=True)
    assert "/3" in capsys.readouterr().err


TAKES_A_FLOAT = """.version 8.0 .target sm_90 .address_size 64
.entry k(.param .u64 out, .param .f32 x) {
.reg .b64 d; .reg .b32 r; ld.param.u64 d, [out]; ld.param.f32 r, [x]; st.global.f32 [d], r; }"""


def test_a_numpy_integer_is_converted_for_a_float_parameter():
    out = np.zeros(1, np.float32)
    assert sim.run(TAKES_A_FLOAT, [out, np.int32(3)], grid=np.array(1), block=1, sm_count=2**80).ok
    assert out[0] == 3


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        (1e300, {}, "does not fit a float of 32 bits"),
        (10**400, {}, "does not fit a float of 32 bits"),
        (1, {"labels": ["x"]}, "list of Label"),
        (1, {"entry": ["k"]}, "entry must be a name"),
        (1, {"cluster": b"1"}, "one to three integers"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_values_of_the_wrong_size_or_kind(value, options, words):
    with pytest.raises(LaunchError, match=words):
        sim.run(TAKES_A_FLOAT, [np.zeros(1), value], grid=1, block=1, **options)


@pytest.mark.parametrize(("box", "swizzle"), [([[1], [2, 3]], 0), ((8, 8), np.zeros(2))])
def test_a_tensor_map_of_the_wrong_kinds(box, swizzle):
    with pytest.raises(LaunchError, match="must be"):
        sim.TensorMap(np.zeros((8, 8), np.float32), box, swizzle)


def test_a_launch_leaves_the_garbage_collector_as_it_was():
    before = gc.get_threshold()
    with pytest.raises(sim.PtxError):
        run("add.u32 r0;")
    assert run("").ok and gc.get_threshold() == before
