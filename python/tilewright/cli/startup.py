"""Prepares a Python process of `tilewright run` or `tilewright check`, before its program starts.

`tilewright.pth` imports it, so a program that sets its own `PYTHONPATH` is still prepared.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tilewright


class _AfterTorch:
    """Puts the stand-in for a GPU in place as soon as PyTorch has been imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            if not module.cuda.is_available():
                importlib.import_module("tilewright.cli.stand_in").install(module)

        loader.exec_module = exec_module
        return spec


tilewright.replace_tilelang()
if os.environ["TILEWRIGHT_COMMAND"] == "check":
    sys.meta_path.insert(0, _AfterTorch())
