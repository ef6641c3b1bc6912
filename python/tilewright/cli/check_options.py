"""The options of `tilewright check`, and where they end and the checked command begins."""

from __future__ import annotations

import argparse
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from tilewright.errors import Error

DEFAULT_BUDGET = 2_000_000
KERNEL_SUFFIXES = (".ptx", ".launch")
_USAGE = """\
tilewright check [OPTIONS] [--] COMMAND...
       tilewright check [OPTIONS] SCRIPT.py [ARG...]
       tilewright check [OPTIONS] KERNEL.ptx --grid X,Y,Z --block X,Y,Z --args ARG..."""
_EPILOG = """\
arguments of a PTX kernel:
  x.npy                    a pointer to the array in that file, which is not changed
  zeros:128x64:float32     a pointer to a zeroed array
  map:64x32:128:ARRAY      a tensor map with that box and swizzle, over either of the above
  map:8x128:128:element=b4x16:ARRAY   the same, with keywords of tw.sim.TensorMap
  7, 0x10, 1.5             a number, converted to the parameter's type
  bfloat16:1.5             a number of a given type
  bytes:00ff               those bytes
  '{x.npy, 7, int64:9}'    a struct of any of these, laid out as in C

exit status:
  0  no error
  1  an error, or the command failed
  2  bad usage, or nothing was launched
  3  no error, but the command failed after a launch whose results were not computed"""


class UsageError(Error):
    """The command was given something that it cannot check."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = _USAGE, _EPILOG
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("file", nargs="?", metavar="COMMAND",
        help="a command such as pytest or ./a.out, a script, PTX or a saved launch")  # fmt: skip
    add("--args", nargs="+", action="extend", default=[], metavar="ARG",
        help="the kernel's arguments, or the script's; write --args=-x for a dash")  # fmt: skip
    add("--list-rules", action="store_true", help="list the rules, and exit")

    add = parser.add_argument_group("what runs").add_argument
    add("--target", metavar="ARCH", help="the simulated card, such as sm_90a or sm_100a")
    add("--sm-count", type=_positive, metavar="N", help="the SMs of the simulated card")
    add("--budget", type=_positive, metavar="STEPS",
        help=f"sample a grid that would take more steps (default {DEFAULT_BUDGET:,})")  # fmt: skip
    add("--full", action="store_true", help="run every block of every grid")
    add("--only", type=sizes, action="append", metavar="X,Y,Z",
        help="run this block and the rest of its cluster; may be repeated")  # fmt: skip
    add("--step-limit", type=_positive, metavar="N", help="the instructions that a block may run")
    add("--orders", type=_positive, metavar="N",
        help="the orders of blocks and atomics to try where they matter (2 or 3)")  # fmt: skip
    add("--workers", type=_positive, metavar="N",
        help="the most processes that share a long launch (default one a core)")  # fmt: skip
    add("--keep-going", action="store_true", help="a launch with an error does not raise")

    add = parser.add_argument_group("what fails").add_argument
    add("--strict", action="store_true", help="warnings fail too")
    add("--suppressions", type=Path, action="append", default=[], metavar="FILE",
        help="accept the findings that this file names; may be repeated")  # fmt: skip
    add("--baseline", type=Path, metavar="FILE", help="accept the findings in this baseline")
    add("--write-baseline", type=Path, metavar="FILE", help="accept all findings, and store them")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--sarif", type=Path, metavar="FILE", help="also write the report as SARIF 2.1.0")
    add("--save-launches", type=Path, metavar="DIR", help="save each launch, to check it again")

    add = parser.add_argument_group("for a PTX file").add_argument
    add("--grid", type=sizes, metavar="X,Y,Z", help="the blocks of the grid (required)")
    add("--block", type=sizes, metavar="X,Y,Z", help="the threads of a block (required)")
    add("--shared", type=int, metavar="BYTES", help="the dynamic shared memory of a block")
    add("--cluster", type=sizes, metavar="X,Y,Z", help="the blocks of a cluster")
    add("--entry", metavar="NAME", help="the kernel, if there are several")
    add("--save", type=Path, metavar="FILE.npz", help="save the arrays after running every block")


def split_command(
    parser: argparse.ArgumentParser, words: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Our arguments, which have the command's name, and the command's own."""
    options, at = parser._option_string_actions, 0
    while at < len(words) and words[at] != "--" and _is_option(words[at]):
        named = [name for name in options if name.startswith(words[at])]
        action = options.get(words[at]) or (options[named[0]] if len(named) == 1 else None)
        at += 1 + (action is not None and action.nargs is None)
        while action and action.nargs == "+" and at < len(words) and not _is_option(words[at]):
            at += 1
    is_marked = words[at : at + 1] == ["--"]
    end = at + is_marked + 1
    ours, rest = list(words[:end]), list(words[end:])
    if is_marked or not rest or is_command(ours[-1]):
        return ours, rest
    # Our options may follow a file too. A script's own start at `--`, or at once.
    if ours[-1].endswith(".py") and rest[0] != "--" and rest[0].partition("=")[0] not in options:
        return ours, rest
    if not ours[-1].endswith((".py", *KERNEL_SUFFIXES)) and "--grid" not in " ".join(words):
        return ours, rest
    mark = rest.index("--") if "--" in rest else len(rest)
    return ours + rest[:mark], rest[mark + 1 :]


def is_command(word: str) -> bool:
    is_file = word.endswith((".py", *KERNEL_SUFFIXES))
    return not is_file and bool(shutil.which(word) or _is_program(word))


def _is_program(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.X_OK | os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(4).startswith((b"\x7fELF", b"#!"))


def _is_option(word: str) -> bool:
    return bool(re.match(r"-[^\d.]", word))


def sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.replace("x", ",").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not integers joined by commas") from None


def _positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9](?:[,_]?[0-9]){0,30}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text.replace(",", ""))
