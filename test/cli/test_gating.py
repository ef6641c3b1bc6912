"""Suppressions, baselines, SARIF and the other options by which `tilewright check` gates CI."""

import argparse
import json
import linecache
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tilewright.cli import check_options
from tilewright.cli.main import main
from tilewright.sim.rules import RULES

# Each line of a source file stands for this PTX.
MEANINGS = {
    "y[0] = block": "st.global.u32 [y], block;",
    "y[1] = block": "st.global.u32 [y + 4], block;",
    "y[2] = 1": "st.global.u32 [y + 8], 1; st.global.u32 [y + 8], 1;",
    "y[3] = 1": "st.global.u32 [y + 12], 1; st.global.u32 [y + 12], 1;",
    "abort()": "trap;",
    "sample(y)": "tex.1d.v4.u32.s32 {block, block, block, block}, [y, {block}];",
}


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    """Checks a kernel of these lines."""
    monkeypatch.chdir(tmp_path)

    def check(lines, *options, file="ops/fill.py", function="fill", grid=2):
        source = Path(file).resolve()
        source.parent.mkdir(exist_ok=True)
        source.write_text(f"def {function}(y):\n" + "".join(f"    {x}\n" for x in lines))
        linecache.checkcache()
        body = "".join(f".loc 1 {n} 5\n{MEANINGS.get(x, '')}\n" for n, x in enumerate(lines, 2))
        Path("k.ptx").write_text(
            f'.version 8.0\n.target sm_90\n.address_size 64\n.file 1 "{source}"\n'
            f".entry {function}(.param .u64 p) {{ .reg .b64 y; .reg .b32 block;\n"
            f"ld.param.u64 y, [p]; mov.u32 block, %ctaid.x;\n{body}ret; }}"
        )
        launch = ["k.ptx", "--grid", str(grid), "--block", "1", "--args", "zeros:4:int32"]
        return main(["check", *options, *launch]), *capfd.readouterr()

    return check


def suppress(text):
    Path("accepted.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "--suppressions", "accepted.txt"


def test_the_rules_are_listed_and_named_in_findings(check, capfd):
    assert main(["check", "--list-rules"]) == 0
    assert [line.split()[0] for line in capfd.readouterr().out.splitlines()] == list(RULES)
    assert "[data-race]" in check(["y[0] = block"])[1]
    assert json.loads(check(["y[0] = block"], "--json")[1])["findings"][0]["rule"] == "data-race"


def test_warnings_of_one_rule_are_one_and_fail_only_if_strict(check):
    status, out, _ = check(["y[2] = 1", "y[3] = 1"])
    assert (status, out.count("warning:"), "and at 1 other place" in out) == (0, 1, True)
    status, out, error = check(["y[2] = 1", "y[3] = 1"], "--strict", "--json")
    (finding,) = json.loads(out)["findings"]
    assert (status, "--strict" in error, finding["count"] > 1) == (1, True, True)
    assert finding["others"][0]["sites"][0]["source"][0]["line"] == 3
    one_place = suppress("same-value-stores source=fill.py:2 -- a flag")
    assert check(["y[2] = 1", "y[3] = 1"], "--strict", *one_place)[0] == 1


@pytest.mark.parametrize(
    ("entry", "matches"),
    [
        ("data-race", True),
        ("data-* kernel=f?ll source=ops/*.py", True),
        ('* source="./ops/fill.py:2"', True),
        ("proxy-fence", False),
        ("data-race kernel=fil", False),
        ("data-race source=ill.py", False),
        ("data-race source=fill.py:3", False),
    ],
)
def test_a_suppression(check, entry, matches):
    text = f"\ufeff# à revoir\r\n\r\n{entry}\t--\tit's known\r\n"
    status, out, _ = check(["y[0] = block"], *suppress(text))
    assert (status, "1 suppressed" in out) == (int(not matches), matches)
    assert ("accepted.txt:3: this suppression is unused" in out) != matches


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("data-rase -- x", "there is no rule 'data-rase' (did you mean data-race?)"),
        ("data-race", "an entry needs a rule and a reason"),
        ("data-race --  ", "an entry needs a rule and a reason"),
        ("data-race file=x -- y", "expected kernel=GLOB or source=GLOB"),
        ("data-race kernel=a kernel=b -- y", "kernel is given twice"),
        ('data-race source="a -- y', "No closing quotation"),
        ("interrupted -- y", "interrupted cannot be suppressed"),
        (b"\n\xff", "this is not UTF-8 text"),
    ],
)
def test_a_malformed_suppression(check, text, words):
    status, out, error = check([], *suppress(text if isinstance(text, bytes) else "\n" + text))
    assert (status, out, f"accepted.txt:2: {words}" in error) == (2, "", True), error


def test_waived_errors_do_not_count_towards_the_stop(check, monkeypatch):
    monkeypatch.setattr("tilewright.sim.check.findings.MAX_FINDINGS", 2)
    lines = ["y[0] = block", "y[1] = block"]
    assert "[too-many-errors]" in check(lines)[1]
    status, out, _ = check(lines, *suppress("data-race -- known"))
    assert (status, "ran 2 of 2" in out) == (0, True)


def test_a_run_that_stopped_at_a_waived_error_is_no_pass(check):
    for options in (suppress("* -- all"), ("--write-baseline", "b.json"), ("--baseline", "b.json")):
        status, out, _ = check(["abort()"], *options)
        assert (status, "[stopped-early]" in out) == (1, True)
    assert check(["sample(y)"], "--write-baseline", "b.json")[0] == 1
    status, out, _ = check(["abort()"], *suppress("trap -- known\nstopped-early -- known"))
    assert (status, "1 launch stopped early" in out) == (0, True)


def test_a_baseline_accepts_what_moved_and_nothing_new(check, monkeypatch):
    known, use = ["y[0] = block", "y[2] = 1"], ("--strict", "--baseline", "b.json")
    assert check(known, "--write-baseline", "b.json")[0] == 0
    Path("elsewhere").mkdir()
    shutil.copy("b.json", "elsewhere")
    monkeypatch.chdir("elsewhere")
    status, out, _ = check(["pass", "# moved", *known], *use, grid=5)
    assert (status, "2 in the baseline" in out) == (0, True)
    assert "1 finding in it did not occur" in check(known[:1], *use)[1]
    for new in ("y[1] = block", "y[3] = 1", "y[0] = block"):
        assert check([*known, new], *use)[0] == 1
    assert check(known, *use, function="fill_too")[0] == 1
    assert check(known, *use, file="ops/more/fill.py")[0] == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{\n<<<<<<< HEAD", "b.json:2: this is not JSON"),
        ("[" * 100_000, "is no baseline"),
        ('{"format": "tilewright-baseline", "version": 2}', "of version 2"),
        ('{"format": "tilewright-baseline", "version": 1}', 'no list of "findings"'),
        ('{"format": "tilewright-baseline", "version": 1, "findings": [3]}', "finding 1 needs"),
    ],
    ids=range(5),
)
def test_a_malformed_baseline(check, text, words):
    Path("b.json").write_text(text)
    status, _, error = check([], "--baseline", "b.json")
    assert (status, words in error) == (2, True), error


def test_sarif(check):
    lines, accepted = ["y[0] = block", "y[2] = 1"], suppress("same-value-stores -- a flag")
    assert check(lines, "--sarif", "o.sarif", *accepted, file="my ops/é.py")[0] == 1
    log = json.loads(Path("o.sarif").read_text())
    (run,) = log["runs"]
    race, flag = run["results"]
    rule = run["tool"]["driver"]["rules"][race["ruleIndex"]]
    assert (log["version"], race["ruleId"], rule["id"]) == ("2.1.0", "data-race", "data-race")
    place = race["locations"][0]["physicalLocation"]
    assert place["artifactLocation"]["uri"] == "my%20ops/%C3%A9.py"
    assert place["region"] == {"startLine": 2, "startColumn": 5}
    links = re.findall(r"\]\((\d)\)", race["message"]["text"])
    assert links == [str(each["id"]) for each in race["relatedLocations"]] == ["1", "2"]
    assert race["partialFingerprints"] != flag["partialFingerprints"]
    assert (race["suppressions"], flag["suppressions"][0]["justification"]) == ([], "a flag")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--full", "--budget", "5"], "--full and --budget exclude each other"),
        (["--sarif", "absent/o.sarif"], "cannot write absent/o.sarif"),
        (["--write-baseline", "ops"], "it is a folder"),
        (["--baseline", "absent"], "cannot read absent"),
        (["--save-launches", "k.ptx"], "cannot make the folder k.ptx"),
        (["--only=-1"], "a block of --only must be"),
        (["--target", "sm_70"], "the target is 'sm_70'"),
    ],
)
def test_bad_options_are_refused_before_the_run(check, options, words):
    status, out, error = check([], *options)
    assert (status, out, words in error) == (2, "", True), error


@pytest.mark.parametrize(
    ("words", "own"),
    [
        ("--sarif o --strict --only=1 sh -c --json", "-c --json"),
        ("--step 9 sh -x", "-x"),
        ("x.py --json --args 1 2", ""),
        ("x.py 1 --json", "1 --json"),
        ("x.py --size 1", "--size 1"),
        ("x.py --json -- --json", "--json"),
        ("--json -- x.py --json", "--json"),
        ("--args 1 -2 --grid 1 k.txt --block 1", ""),
    ],
)
def test_where_our_options_end(words, own):
    parser = argparse.ArgumentParser()
    check_options.add_arguments(parser)
    ours, rest = check_options.split_command(parser, words.split())
    assert (parser.parse_args(ours).file in ("sh", "x.py", "k.txt"), rest) == (True, own.split())


def test_a_struct_argument(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("k.ptx").write_text(
        """.version 8.0 .target sm_90 .address_size 64
        .entry k(.param .align 64 .b8 p[192]) { .reg .b64 out, wide; .reg .b32 n, x;
        ld.param.u32 n, [p + 128]; ld.param.u64 out, [p + 136]; ld.param.u64 wide, [p + 144];
        ld.param.u32 x, [p + 152]; st.global.v2.u32 [out], {n, x};
        st.global.u64 [out + 8], wide; }"""
    )
    launch = ["check", "k.ptx", "--grid", "1", "--block", "1", "--save", "a.npz", "--args"]
    fields = "{map:4x4:0:zeros:8x8:float32, 7, zeros:4:int32, {int64:9, bytes:02000000}}"
    assert main([*launch, fields]) == 0
    assert np.load("a.npz")["arg0.2"].tolist() == [7, 2, 9, 0]
    for bad, words in (("{7,", "so quote it"), ("{" * 99, "may nest"), ("{7}}", "expected")):
        assert (main([*launch, bad]), words in capfd.readouterr().err) == (2, True)
