"""A kernel is built from the text that Python compiled, whatever happens to its file later."""

import runpy

import pytest

import tilewright as tw

HEAD = "import tilewright as tw\nimport tilewright.language as T\n"
FACTORY = """
def make():
    @T.macro
    def amount():
        return 5

    @T.prim_func
    def main(out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            out[0] = amount()

    return main
"""
HOLDER = """
@tw.jit
def store():
    out = T.empty(1, "int32")
    with T.Kernel(1, threads=1):
        out[0] = 5
    return out
"""
EDITS = {
    "changed": lambda text: text.replace("5", "66"),
    "moved": lambda text: "# A remark.\n\n" + text,
    "broken": lambda text: "def (" + text,
}


def edited(tmp_path, text, edit):
    (path := tmp_path / "kernels.py").write_text(text)
    names = runpy.run_path(str(path))
    path.write_text(EDITS[edit](text))
    return names


@pytest.mark.parametrize("edit", EDITS)
def test_one_decorator_keeps_the_whole_file(launch, tmp_path, edit):
    names = edited(tmp_path, HEAD + HOLDER + FACTORY, edit)
    assert launch(names["store"])[0] == 5
    assert launch(names["make"](), out_idx=0)[0] == 5


def test_a_plain_factory_is_found_where_it_has_moved(launch, tmp_path):
    assert launch(edited(tmp_path, HEAD + FACTORY, "moved")["make"](), out_idx=0)[0] == 5


@pytest.mark.parametrize("edit", ["changed", "broken"])
def test_text_that_was_lost_before_its_first_use_is_refused(tmp_path, edit):
    with pytest.raises(tw.CompileError, match="was edited after it was imported"):
        edited(tmp_path, HEAD + FACTORY, edit)["make"]()


def test_a_file_that_is_run_again_gives_its_new_text(launch, tmp_path):
    old = edited(tmp_path, HEAD + HOLDER, "changed")["store"]
    new = runpy.run_path(str(tmp_path / "kernels.py"))["store"]
    assert [launch(old)[0], launch(new)[0]] == [5, 66]


def test_only_a_function_that_holds_kernels_needs_source(launch):
    with pytest.raises(tw.CompileError, match="cannot find the source of `store`"):
        exec(HEAD + HOLDER, {})
    built = """
@tw.jit(out_idx=0)
def make(amount):
    with T.Builder() as builder:
        out = builder.tensor("out", 1, "int32")
        with T.Kernel(1, threads=1):
            out[0] = amount
    return builder.finish()
"""
    exec(HEAD + built, names := {})
    assert launch(names["make"](4))[0] == 4
