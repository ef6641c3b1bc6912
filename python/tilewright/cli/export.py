"""`tilewright export`: writes a kernel or an operator as a library that needs no Tilewright."""

from __future__ import annotations

import argparse
import ast
import contextlib
import re
import sys
from pathlib import Path
from typing import Any

from tilewright.cli.scripts import run_script
from tilewright.errors import Error

_TENSOR = re.compile(r"\s*(\w+)\s*\[(.*)\]\s*")
_SIZE = re.compile(r"\s*(?:(\d+)|(?:(\d+)\s*\*\s*)?([^\W\d]\w*)(?:\s*\+\s*(\d+))?)\s*")
_RANGE = re.compile(r"(\w+)=(?:(\d+):(\d+)(?::([1-9]\d*))?|(\d+(?:,\d+)*))")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="an operator, such as ops.matmul, or SCRIPT.py:NAME")
    add(
        "arguments",
        nargs="*",
        metavar="[NAME=]VALUE",
        help="those of a call: an array such as 'bfloat16[M,4096]', a Python literal, or a word",
    )
    add("-o", "--output", type=Path, required=True, metavar="FILE.so")
    add("--target", action="append", help="an architecture, such as sm_90a; it may be repeated")
    add(
        "--range",
        action="append",
        default=[],
        metavar="SIZE=FIRST:LAST[:STEP]",
        help="the values of a size, LAST included, or a list such as M=1,2,4; it may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    from tilewright.serving.exporting import export

    ranges, sizes = dict(map(_range, args.range)), dict[str, Any]()
    positional, keywords = [], {}
    for word in args.arguments:
        name, has_name, text = word.partition("=")
        if has_name and name.isidentifier():
            keywords[name] = _value(text, sizes)
        else:
            positional.append(_value(word, sizes))
    if taken := keywords.keys() & {"ranges", "targets"}:
        raise Error(f"give {min(taken)} by --range and --target")
    function = _function(args.source)
    try:
        print(
            export(
                args.output, function, *positional, ranges=ranges, targets=args.target, **keywords
            )
        )
    except TypeError as error:
        raise Error(f"{args.source} cannot take these arguments: {error}") from None
    return 0


def _function(source: str) -> Any:
    from tilewright import ops

    script, has_name, name = source.rpartition(":")
    if has_name:
        with contextlib.redirect_stdout(sys.stderr):
            defined = run_script(Path(script), [], Path(script).stem)
        if name not in defined:
            raise Error(f"{script} defines no `{name}`")
        return defined[name]
    if (name := source.removeprefix("tw.").removeprefix("ops.")) not in ops.__all__:
        raise Error(f"there is no operator `{source}`; name one as ops.matmul, or SCRIPT.py:NAME")
    return getattr(ops, name)


def _range(text: str) -> tuple[str, Any]:
    if not (found := _RANGE.fullmatch("".join(text.split()))):
        raise Error(f"--range is {text!r}, and must be like M=1:8192, M=16:8192:16 or M=1,2,4")
    name, first, last, step, listed = found.groups()
    if listed:
        return name, list(map(int, listed.split(",")))
    return name, range(int(first), int(last) + 1, int(step or 1))


def _value(text: str, sizes: dict[str, Any]) -> Any:
    import tilewright.language as T

    def size(part: str) -> Any:
        if not (found := _SIZE.fullmatch(part)):
            raise Error(f"{text} has the size {part!r}, and one is like 4096, M, 2*N or B+1")
        number, factor, name, addend = found.groups()
        if number:
            return int(number)
        return sizes.setdefault(name, T.dynamic(name)) * int(factor or 1) + int(addend or 0)

    if found := _TENSOR.fullmatch(text):
        return T.Tensor([size(part) for part in found[2].split(",") if found[2].strip()], found[1])
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
