"""`tilewright run`: starts a command in which `import tilelang` gives Tilewright."""

from __future__ import annotations

import argparse
import os

from tilewright.errors import Error
from tilewright.fallback import compat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="COMMAND", help="such as python or pytest")
    parser.add_argument("args", nargs=argparse.REMAINDER, metavar="ARG", help="its arguments")


def run(args: argparse.Namespace) -> int:
    """The command takes this process's place, and so its signals and its exit status."""
    variables = environment("run")
    try:
        os.execvpe(args.program, [args.program, *args.args], variables)
    except OSError as error:
        raise Error(f"cannot start {args.program}: {error.strerror}") from None


def environment(command: str) -> dict[str, str]:
    """That under which `startup.py` prepares each Python process."""
    path = compat("switch").python_path()
    return {**os.environ, "TILEWRIGHT_COMMAND": command, "PYTHONPATH": path}
