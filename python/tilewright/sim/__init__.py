"""Runs any PTX on the CPU and checks it for races, deadlocks and other defects.

This package imports nothing of the compiler: it is a second reading of the hardware.
"""

from tilewright.sim.allocations import Allocation, Allocations
from tilewright.sim.fresh import Fresh
from tilewright.sim.launch import run
from tilewright.sim.ptx.syntax import PtxError
from tilewright.sim.recorder import recording
from tilewright.sim.report import Finding, Label, Launch, Report, Site, SourceLine
from tilewright.sim.saved import SavedLaunch
from tilewright.sim.stream import synchronize
from tilewright.sim.tensormap import TensorMap
from tilewright.sim.variables import Variables

__all__ = [
    "Allocation",
    "Allocations",
    "Finding",
    "Fresh",
    "Label",
    "Launch",
    "PtxError",
    "Report",
    "SavedLaunch",
    "Site",
    "SourceLine",
    "TensorMap",
    "Variables",
    "recording",
    "run",
    "synchronize",
]
