"""The IR in the docstrings of passes.

An example under `Before:` and `After:` is run. Each line after must begin a line of the result, in
order. There `...` stands for any text, and a name for the same value throughout.
"""

import inspect
import re

import pytest
from mlir import ir

from tilewright_ir import attributes, new_context
from tilewright_ir.diagnostics import KernelError
from tilewright_passes.base import run_steps
from tilewright_passes.pipelines import PASSES

RUNNABLE = re.compile(r"^Before(?:, on (\w+))?:\n\n((?: .*\n)+)\nAfter:\n\n((?: .*\n?)+)", re.M)


def pattern_of(after):
    seen = set()

    def piece(token):
        if token == "...":
            return r"[^\n]*"
        if token.isspace():
            return r"(?s:.*?)" if "\n" in token else r"\s*"
        if not re.fullmatch(r"%\w+", token):
            return re.escape(token)
        if token in seen:
            return rf"(?P=v{token[1:]})\b"
        seen.add(token)
        return rf"(?P<v{token[1:]}>%[\w#-]+)(?![\w#-])"

    return "".join(map(piece, re.findall(r"\.\.\.|%\w+|\s+|.", after.strip())))


def result_of(kind, before, target):
    with new_context(), ir.Location.unknown():
        module = ir.Module.parse(before)
        module.operation.attributes[attributes.TARGET] = ir.StringAttr.get(target or "sm_90a")
        try:
            run_steps(module, [kind()], verify=True)
        except KernelError as error:
            return f"error: {error.message}"
        return module.operation.get_asm(use_local_scope=True)


@pytest.mark.parametrize("name", PASSES)
def test_each_pass_shows_ir_that_the_dialect_has(name):
    code = "\n".join(re.findall(r"^```mlir[^`]*|^    .*", inspect.getdoc(PASSES[name]), re.M))
    shown = set(re.findall(r"(?<![!#\w])(?:tile|scf|arith)\.\w+", code))
    assert shown
    context, declared = new_context(), {row.name for row in attributes.TABLE}
    assert [each for each in shown - declared if not context.is_registered_operation(each)] == []


@pytest.mark.parametrize(
    "name", [name for name, kind in PASSES.items() if RUNNABLE.search(inspect.getdoc(kind))]
)
def test_an_example_is_what_its_pass_does(name):
    target, before, after = RUNNABLE.search(inspect.getdoc(PASSES[name])).groups()
    result = result_of(PASSES[name], before, target)
    assert re.search(pattern_of(after), result), result
