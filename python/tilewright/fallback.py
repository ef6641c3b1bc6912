"""Sends the names that the core lacks to `tilewright.compat`, which nothing loads before that."""

import importlib
import sys
from typing import Any


def compat(module: str) -> Any:
    return importlib.import_module(f"tilewright.compat.{module}")


class Finder:
    """The last of `sys.meta_path`, for `import tilewright.utils.device` and the like."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> Any:
        package, _, module = name.partition(".")
        if package == "tilewright" and not module.startswith("compat"):
            return compat("modules").find(module)
        # Importing TileLang makes its TVM importable, also where a program made the alias itself.
        is_aliased = sys.modules.get("tilelang") is sys.modules["tilewright"]
        return compat("switch").alias(name) if package == "tvm" and is_aliased else None
