"""Lets a program that asks PyTorch for a GPU run with none, for `tilewright check`.

Its tensors stay in host memory. The program is told that they are on `cuda:0`, unless it made or
moved them on the host. PyTorch's own code and ours are told the truth.
"""

from __future__ import annotations

from typing import Any


def install(torch: Any) -> None:
    from tilewright.standins.pytorch import device, exchange, operators, tensors, watching

    for part in (tensors, exchange, device, operators, watching):
        part.install()
