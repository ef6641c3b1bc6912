"""Runs a user's script inside a command."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilewright.errors import Error


@contextmanager
def as_main_program(script: Path, args: Sequence[str]) -> Iterator[None]:
    """Sets up what `python script` would."""
    argv, path, environment = sys.argv, sys.path, dict(os.environ)
    sys.argv, sys.path = [str(script), *args], [str(script.resolve().parent), *path]
    try:
        yield
    finally:
        sys.argv, sys.path = argv, path
        os.environ.clear()
        os.environ.update(environment)


def run_script(path: Path, args: Sequence[str], name: str = "__main__") -> dict[str, Any]:
    """Runs it as `python` would, and gives its globals, unless it exits by itself."""
    if not path.is_file():
        raise Error(f"there is no file {path}")
    with as_main_program(path, args):
        try:
            return runpy.run_path(str(path), run_name=name)
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise Error(f"{path} exited with {stop.code!r}") from None
            return {}
        except Error:
            raise
        except Exception:
            raise Error(f"{path} failed:\n{traceback.format_exc().rstrip()}") from None
