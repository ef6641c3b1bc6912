"""Tilewright under TileLang's name. Only the switch puts this folder on the path."""

from typing import Any

import tilewright

__version__ = "0.1.16"

tilewright.replace_tilelang()


def __getattr__(name: str) -> Any:
    return getattr(tilewright, name)


def __dir__() -> list[str]:
    return dir(tilewright)
