"""The entry point."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from tilewright.cli import cache, check, check_options, explain, export, info, run
from tilewright.errors import Error

_COMMANDS = {
    "run": (run, "run a command in which `import tilelang` gives Tilewright"),
    "check": (check, "run a script, a command or a PTX file in the simulator, and report races"),
    "explain": (explain, "say what the compiler chose for a script's kernels, and why"),
    "export": (export, "write a kernel or an operator as a library that needs no Tilewright"),
    "info": (info, "print the versions, GPUs and settings found"),
    "cache": (cache, "show or clear the cache of compiled kernels"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tilewright", description="A tile compiler for NVIDIA GPUs.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    words, rest = list(sys.argv[1:] if argv is None else argv), list[str]()
    if words[:1] == ["check"]:
        words[1:], rest = check_options.split_command(commands.choices["check"], words[1:])
    if words[:1] == ["export"]:  # Its arguments may stand on both sides of its options.
        given = argparse.Namespace(command="export")
        args = commands.choices["export"].parse_intermixed_args(words[1:], given)
    else:
        args = parser.parse_args(words, argparse.Namespace(rest=rest))
    # Reports quote source lines, which the terminal's encoding may not cover.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        return _COMMANDS[args.command][0].run(args)
    except (Error, OSError) as error:
        print(f"tilewright {args.command}: {error}", file=sys.stderr)
        return 1
