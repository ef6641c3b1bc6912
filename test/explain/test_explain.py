import copy
import inspect
import re

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.explain import facts, listings, pictures
from tilewright.runtime.ptxas import Resources
from tilewright_ir.diagnostics import NamedLayout, Remark, Span
from tilewright_ir.layout import Layout
from tilewright_ir.targets import TARGETS


def product(depth):
    @T.prim_func
    def main(
        a: T.Tensor((64, depth), "float16"),
        b: T.Tensor((depth, 32), "float16"),
        c: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a_tile = T.alloc_shared((64, 32), "float16")
            b_tile = T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.clear(acc)  # </pre><script>document.title = "run"</script> &amp; "é"
            for step in T.Pipelined(T.ceildiv(depth, 32), num_stages=3):
                T.copy(a[0, step * 32], a_tile)
                T.copy(b[step * 32, 0], b_tile)
                T.gemm(a_tile, b_tile, acc)
            T.copy(acc, c)

    return tw.compile(main, target="sm_90a", pass_configs={"tw.disable_more_stages": True})


def line_of(text):
    lines, first = inspect.getsourcelines(product)
    return first + next(index for index, line in enumerate(lines) if text in line)


def said_of(explanation, code):
    """What the text says under one source line."""
    after = str(explanation).partition(f": {code}")[2]
    return after.partition(f"\n{__file__}")[0]


def test_choices_stand_under_their_source_lines():
    explanation = product(256).explain()
    assert "wgmma m64n32k16" in said_of(explanation, "T.gemm(")
    assert "TMA" in said_of(explanation, "T.copy(a[")
    assert "ring of 3 slots" in said_of(explanation, "T.copy(a[")
    assert f"the gemm at {__file__}:{line_of('T.gemm')}" in said_of(explanation, "T.clear(")
    assert "no spills" in str(explanation)


def test_what_was_declined_says_why():
    said = said_of(product(250).explain(), "T.copy(a[")
    assert "declined" in said
    assert "a stride of 500 bytes, not a positive multiple of 16" in said


def test_a_bank_conflict_is_found_at_its_line():
    @T.prim_func
    def column(x: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            flat, thread = T.alloc_shared((1024,), "float32"), T.get_thread_binding()
            flat[thread * 32] = x[0, thread]
            x[1, thread] = flat[(31 - thread) * 32]

    explanation = tw.compile(column).explain()
    assert "32-way bank conflict" in said_of(explanation, "flat[thread * 32]")
    assert f"bank conflicts  {__file__}:" in str(explanation)


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "threads", "expected"),
    [
        (168, 0, 384, "1 block an SM, 12 of 64 warps, limited by registers"),
        (33, 0, 160, "9 blocks an SM, 45 of 64 warps, limited by registers"),
        (32, 115_712, 128, "2 blocks an SM, 8 of 64 warps, limited by shared memory"),
        (32, 115_713, 128, "1 block an SM, 4 of 64 warps, limited by shared memory"),
        (16, 0, 1024, "2 blocks an SM, 64 of 64 warps, limited by threads"),
        (16, 0, 1, "32 blocks an SM, 32 of 64 warps, limited by the count of blocks"),
    ],
)
def test_occupancy(registers, shared_bytes, threads, expected):
    used = Resources(registers, 0, 0, shared_bytes, ())
    assert facts.occupancy(used, threads, TARGETS["sm_90a"]) == expected


def test_pictures_show_the_first_owner_and_no_padding():
    layout = Layout.parse("registers = [2: d1*2], threads = [2: d1*1, 2: all, 2: d0*1]")
    threads, registers = pictures.owners(NamedLayout("x", (2, 3), layout))
    np.testing.assert_array_equal(threads, [[0, 1, 0], [4, 5, 4]])
    np.testing.assert_array_equal(registers, [[0, 0, 1], [0, 0, 1]])


def test_every_listing_traces_the_product_to_its_line():
    found = listings.walk_through(product(256).variants[0]).listings
    marks = {"source": "tile.gemm", "scheduled": "tile.gemm", "PTX": "wgmma.mma_async"}
    for stage, mark in {**marks, "threads": "wgmma.mma_async"}.items():
        assert {line.number for text, line in found[stage] if mark in text} == {line_of("T.gemm")}
    assert [line.number for text, line in found["source"] if "scf.for" in text] == [line_of("for ")]


@pytest.mark.parametrize(("width", "in_notebook"), [(1280, False), (420, False), (1280, True)])
def test_the_page_in_a_browser(browser, tmp_path, width, in_notebook):
    explanation, path, trouble = product(256).explain(), tmp_path / "page.html", []
    explanation.save(path)
    if in_notebook:
        path.write_text(f"<meta charset=utf-8>{explanation._repr_html_()}", encoding="utf-8")
    tab = browser.new_page(viewport={"width": width, "height": 800})
    tab.on("pageerror", trouble.append)
    tab.on("request", lambda request: request.url == path.as_uri() or trouble.append(request))
    tab.goto(path.as_uri())
    page = tab.frames[-1]

    page.locator(".source span", has_text="T.gemm(").click()
    assert "tile.gemm" in page.locator(".listing:visible .chosen").first.inner_text()
    assert "wgmma a_tile, b_tile" in page.locator(".pipeline .chosen").all_inner_texts()
    page.get_by_role("button", name="PTX").click()
    page.locator(".listing:visible span", has_text="cp.async.bulk.tensor").first.click()
    assert "T.copy(" in page.locator(".source .chosen").inner_text()

    roles = page.locator(".pipeline > .lanes > .role").all_inner_texts()
    assert ["tma load a → a_tile" in role for role in roles] == [False, True]
    assert page.locator("title", has_text="row 9, column 2: thread 5, register 2").count() == 1
    assert page.get_by_label("The map of shared memory").get_by_text("3x64x32").is_visible()
    assert '</pre><script>document.title = "run"</script> &amp; "é"' in page.inner_text(".source")
    assert page.title() == "main · Tilewright"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert trouble == []


def test_conflicts_are_not_pinned_on_one_of_several_kernels():
    @T.prim_func
    def main(out: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=32):
            flat, thread = T.alloc_shared(1024, "float32"), T.get_thread_binding()
            flat[thread * 32] = out[thread]
            out[thread] = flat[(31 - thread) * 32]
        with T.Kernel(1, threads=32):
            T.fill(out, 1)

    assert str(tw.compile(main).explain()).count("in this kernel or another") == 2


def test_it_opens_with_the_costliest_declined_and_their_ways_out():
    explanation = product(256).explain()
    declined = [
        Remark(
            (Span(__file__, line, 1, line, 2),),
            "copy",
            f"no {line}",
            False,
            None,
            f"try {line}",
            cost,
        )
        for line, cost in enumerate([0.1, 0.5, 0.001, 0.2, 0.3, 0.05, 0.4], 1)
    ]
    explanation.variant = copy.copy(explanation.variant)
    vars(explanation.variant)["remarks"] = (*declined, declined[1])
    opening = str(explanation).partition("\n\n")[0].splitlines()[1:]
    assert [line.strip() for line in opening[:3]] == [
        "50%  no 2",
        f"at {__file__}:2",
        "help: try 2",
    ]
    assert [line[-1] for line in opening[::3]] == list("27541")
    first_section = explanation.html().split("<section>")[1]
    assert re.findall(r"Help: try (\d)", first_section) == list("27541")
