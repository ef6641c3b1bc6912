"""A baseline that version 1 wrote must go on accepting its findings. Never write it again."""

from pathlib import Path

from tilewright.cli.main import main

FILES = {
    "ops/fill.py": "class Filler:\n    def fill(self, y):\n        y[0] = block  # racy\n",
    "fill.cu": "void put(int* y) {\n  y[1] = block;\n}\nvoid fill(int* y) {\n  put(y);\n}\n",
    "fill.ptx": """.version 8.0 .target sm_90 .address_size 64
.file 1 "ops/fill.py"
.file 2 "fill.cu"
.entry _Z4fillILi8EEvPi(.param .u64 p) { .reg .b64 y; .reg .b32 block;
ld.param.u64 y, [p]; mov.u32 block, %ctaid.x;
st.global.u32 [y + 8], block;
.loc 1 3 9
st.global.u32 [y], block;
.loc 2 5 3
.loc 2 2 3, function_name put, inlined_at 2 5 3
st.global.u32 [y + 4], block;
ret; }""",
}
LAUNCH = ["fill.ptx", "--grid", "2", "--block", "1", "--args", "zeros:3:int32"]


def test_a_baseline_of_version_1(tmp_path, monkeypatch, capsys):
    stored = Path(__file__).with_name("baseline_v1.json").resolve()
    monkeypatch.chdir(tmp_path)
    Path("ops").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    assert main(["check", "--baseline", str(stored), *LAUNCH]) == 0
    assert capsys.readouterr().out.endswith("0 errors, 0 warnings; 3 in the baseline\n")
