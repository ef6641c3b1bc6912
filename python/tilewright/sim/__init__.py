"""Runs any PTX on the CPU and checks it for races, deadlocks and other defects.

This package imports nothing of the compiler: it is a second reading of the hardware.
"""

from tilewright.sim.fresh import Fresh
from tilewright.sim.launch import run
from tilewright.sim.ptx.syntax import PtxError
from tilewright.sim.recorder import recording
from tilewright.sim.report import Finding, Label, Launch, Report, Site, SourceLine
from tilewright.sim.tensormap import TensorMap

__all__ = [
    "Finding",
    "Fresh",
    "Label",
    "Launch",
    "PtxError",
    "Report",
    "Site",
    "SourceLine",
    "TensorMap",
    "recording",
    "run",
]
