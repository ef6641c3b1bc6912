"""A driver for Triton and Gluon that launches their kernels in the simulator."""

from __future__ import annotations

import importlib
from typing import Any

from tilewright.errors import Error

_OLDEST_VERSION = (3, 6)


def install(triton: Any) -> None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_VERSION:
        # A program may import Triton, as PyTorch does, and never use it.
        def refuse(*args: Any, **options: Any) -> None:
            oldest = ".".join(map(str, _OLDEST_VERSION))
            raise Error(
                f"tilewright check needs Triton {oldest} or later, not {triton.__version__}"
            )

        triton.JITFunction.run = refuse
        return
    for part in ("driver", "timing"):
        importlib.import_module(f"{__name__}.{part}").install()
