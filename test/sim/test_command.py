"""`tilewright check`."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from tilewright import sim
from tilewright.cli.main import main

from .kernels import aligned, kernel, wait

SCALE = """.version 8.0
.target sm_80
.address_size 64
.entry scale(.param .u64 x, .param .u64 y, .param .f32 by, .param .u32 stride) {
    .reg .b64 d<3>; .reg .b32 r<5>;
    ld.param.u64 d0, [x]; ld.param.u64 d1, [y]; ld.param.f32 r1, [by]; ld.param.u32 r2, [stride];
    mov.u32 r0, %ctaid.x; mad.wide.u32 d0, r0, 4, d0; mad.wide.u32 d1, r0, r2, d1;
    ld.global.f32 r3, [d0]; mul.f32 r3, r3, r1; st.global.f32 [d1], r3;
}"""
LAUNCH = ["scale.ptx", "--grid", "3", "--block", "1", "--args", "données.npy", "zeros:3:float32"]


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("scale.ptx").write_text(SCALE)
    np.save("données.npy", np.array([1, 2, 3], ">f4"))

    def check(*args):
        return main(["check", *args]), *capfd.readouterr()

    return check


def test_a_clean_kernel_and_its_results(check):
    status, out, _ = check(*LAUNCH, "-1.5", "0x4", "--save", "after.npz")
    assert (status, out.splitlines()[-1]) == (0, "clean: no findings")
    assert np.load("after.npz")["arg1"].tolist() == [-1.5, -3, -4.5]


def test_an_argument_that_looks_like_an_option(check):
    assert check(*LAUNCH, "--args=-1e1", "--args", "0X4", "--save", "after.npz")[0] == 0
    assert np.load("after.npz")["arg1"].tolist() == [-10, -20, -30]


def test_a_race_as_text_and_json_and_on_one_block(check):
    status, out, _ = check(*LAUNCH, "2", "0")
    assert (status, out[:11]) == (1, "error: race")
    status, out, _ = check(*LAUNCH, "2", "0", "--json")
    assert (status, json.loads(out)["findings"][0]["kind"]) == (1, "race")
    status, out, _ = check(*LAUNCH, "2", "0", "--only", "1")
    assert (status, "only these were chosen: (1, 0, 0)" in out) == (0, True)


def test_a_tensor_map_argument(check):
    body = f"""mbarrier.init.shared.b64 [smem + 256], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [smem + 256], 256;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [smem], [arg0, {{0, 0}}], [smem + 256]; {wait("smem + 256", 0)}"""
    Path("tma.ptx").write_text(kernel(body, [sim.TensorMap(aligned(np.zeros(2)), [2])]))
    launch = ["tma.ptx", "--grid", "1", "--block", "1", "--shared", "264", "--args"]
    assert check(*launch, "map:8x16:32:zeros:64x64:bfloat16")[0] == 0
    assert "128 of 256 bytes" in check(*launch, "map:4x16:32:zeros:64x64:bfloat16")[1]
    packed = "map:4x256:128:element=b4x16:atom=32:element_strides=2x1:zeros:64x128:uint8"
    assert check(*launch, packed)[0] == 0
    assert "given an im2col" in check(*launch, "map:8x16:0:corners=-1/0:zeros:2x4x16:int8")[1]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["missing.ptx"], "No such file"),
        (["missing.py"], "no file missing.py"),
        (["scale.ptx"], "needs --grid and --block"),
        (LAUNCH, "takes 4 arguments"),
        ([*LAUNCH, "two"], "cannot read the argument 'two'"),
        ([*LAUNCH, "zeros:3:float33"], "float33"),
        ([*LAUNCH, "zeros:999999x999999:float32"], "an array must have"),
        ([*LAUNCH, "map:4:0:colour=1:données.npy"], "a map has no colour; it has atom"),
        ([*LAUNCH, "map:3:0:données.npy"], "multiple of 16"),
        ([*LAUNCH, "int8:1.5"], "1.5 is not an integer"),
        ([*LAUNCH, "zeros:4:i4,("], "not a type of number"),
        ([*LAUNCH, "zeros:4:U1"], "not a type of number"),
        ([*LAUNCH, "map:8:0:" * 2000 + "1"], "expected a .npy file or zeros"),
        ([*LAUNCH, "absent.npy"], "No such file"),
        (["données.npy", "--grid", "1", "--block", "1"], "données.npy:1:1: expected `.version`"),
        ([__file__, "--grid", "1"], "--grid is for a PTX file"),
    ],
)
def test_bad_usage(check, args, words):
    status, out, error = check(*args)
    assert (status, out) == (2, "")
    assert words in error


SCRIPT = """import sys
import numpy as np
from tilewright import sim

for stride in map(int, sys.argv[1:]):
    print("launching")
    arrays = np.arange(6, dtype=np.float32).reshape(2, 3)
    sim.run(open("scale.ptx").read(), [*arrays, 2.0, stride], grid=3, block=1)
"""


def test_a_race_in_a_tile_kernel_names_its_lines_and_element(check):
    page = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text()
    script = page.split("```python\n")[1].split("```")[0]
    Path("handoff.py").write_text(script)
    status, out, error = check("handoff.py")
    assert (status, "failed" in error) == (1, False)
    quoted = page.split("$ tilewright check handoff.py\n")[1].split("```")[0]
    varying = re.compile(r"PTX line \d+: \S+|[\d,]+ steps|\(\d+ times\)|\S*/")
    assert varying.sub("", out).split() == varying.sub("", quoted).split()
    Path("handoff.py").write_text(re.sub(r"(.*# too early\n)(.*\n.*\n)", r"\2\1", script))
    assert check("handoff.py")[0] == 0


def test_every_launch_of_a_script(check):
    Path("script.py").write_text(SCRIPT)
    before = dict(os.environ)
    status, out, _ = check("script.py", "--json", "--args", "4", "0", "4")
    assert (status, len(json.loads(out)["launches"])) == (1, 3)
    assert check("script.py", "--args", "4")[0] == 0
    assert "limit of 2 steps" in check("script.py", "--args", "4", "--step-limit", "2")[1]
    assert check("script.py")[0] == 2
    status, out, error = check("script.py", "--args", "4", "four")
    assert (status, "clean" in out, "ValueError" in error) == (1, True, True)
    assert dict(os.environ) == before
