"""Prepares a Python process of `tilewright run` or `tilewright check`, before its program starts.

`tilewright.pth` imports it, so a program that sets its own `PYTHONPATH` is still prepared.
"""

import os

import tilewright
from tilewright import standins
from tilewright.cli import uncaught

tilewright.replace_tilelang()
if os.environ["TILEWRIGHT_COMMAND"] == "check":
    standins.install()
    uncaught.install()
