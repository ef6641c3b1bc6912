"""Triton's settings that would hide launches, or their source lines, from the checker."""

from __future__ import annotations

import os
from typing import Any


def install(knobs: Any) -> None:
    """Triton reads them while it is imported. A value set here outranks the environment."""
    vars(knobs.runtime)["interpret"] = False
    vars(knobs.compilation)["disable_line_info"] = False
    os.environ.pop("TRITON_DISABLE_LINE_INFO", None)  # Its C++ code reads this one too.
