"""`tilewright explain`: runs a script, and explains the kernels that it compiles."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.cli.scripts import run_script
from tilewright.errors import Error

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel


class _Enough(BaseException):
    """Ends the script. It is no `Exception`, so that the script does not catch it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file", type=Path, help="a .py script; if it compiles nothing, its own `T.prim_func`s count"
    )
    add("--args", nargs=argparse.REMAINDER, default=[], help="the rest are the script's arguments")
    add("--html", type=Path, metavar="FILE", help="write a page with pictures instead of text")
    add("--first", action="store_true", help="stop at the first kernel, before it is launched")


def run(args: argparse.Namespace) -> int:
    from tilewright.explain import page, text

    explained = [(k.program, variant) for k in _kernels(args) for variant in k.variants]
    if not explained:
        raise Error(f"{args.file} compiled no kernel, so there is nothing to explain")
    if args.html:
        args.html.write_text(page.render(explained), encoding="utf-8")
    else:
        print("\n\n".join(text.render(*each) for each in explained))
    return 0


def _kernels(args: argparse.Namespace) -> list[Kernel]:
    from tilewright.language.builder import PrimFunc
    from tilewright.runtime.jit import compile
    from tilewright.runtime.kernel import observing

    kernels: list[Kernel] = []

    def observe(kernel: Kernel) -> None:
        kernels.append(kernel)
        if args.first:
            raise _Enough

    with contextlib.suppress(_Enough), observing(observe), contextlib.redirect_stdout(sys.stderr):
        defined = run_script(args.file, args.args)
        for value in () if kernels else defined.values():
            if isinstance(value, PrimFunc):
                compile(value)
    return kernels
