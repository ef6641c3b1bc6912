"""Makes `import tilelang` give Tilewright, in this process or in a command and its children."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.compat import modules
from tilewright.errors import Error

_SITE = str(Path(__file__).with_name("site"))
"""Holds the package `tilelang`, and the record by which it counts as installed."""


def replace_tilelang() -> None:
    """Refuses if another `tilelang` has been imported, whose objects would then meet ours."""
    present = getattr(sys.modules.get("tilelang"), "__file__", None)
    if present and not Path(present).is_relative_to(Path(__file__).parents[1]):
        raise Error(
            f"TileLang has been imported already, from {Path(present).parent}; call "
            "`tw.replace_tilelang()` before that, or start the program with `tilewright run`"
        )
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        sys.path.insert(0, _SITE)


def python_path() -> str:
    """The `PYTHONPATH` that makes the switch in an interpreter that reads no `tilewright.pth`."""
    return os.pathsep.join(filter(None, (_SITE, os.environ.get("PYTHONPATH"))))


class _Finder:
    """The first of `sys.meta_path`, ahead of an editable TileLang and of the script's folder."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if name == "tilelang":
            return PathFinder.find_spec(name, [_SITE])
        # As in TileLang, its TVM comes with it. A program that only uses TVM keeps its own.
        is_ours = getattr(sys.modules.get("tvm"), "__name__", None) != "tvm"
        if package == "tilelang" or (package == "tvm" and "tilelang" in sys.modules and is_ours):
            return alias(name)
        return None


def alias(name: str) -> ModuleSpec | None:
    """That of a module of TileLang or TVM, which is ours under another name."""
    path = name.removeprefix("tilelang.")
    if importlib.util.find_spec(f"tilewright.{path}") is None:
        return None
    return importlib.util.spec_from_loader(name, _Alias(path), is_package=True)


class _Alias(modules.Loader):
    def exec_module(self, module: ModuleType) -> None:
        own: Any = importlib.import_module(f"tilewright.{self.path}")
        if modules.has_children(self.path):
            vars(own).setdefault("__path__", [])
        sys.modules[module.__name__] = own
