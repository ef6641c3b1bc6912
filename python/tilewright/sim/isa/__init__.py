"""The meaning of each PTX instruction.

A rule is a function, registered under an opcode, that reads an instruction's modifiers and
operands once and returns the step that runs it. Importing a module here registers its rules.
"""

from tilewright.sim.isa import (
    atomic,
    barrier,
    bits,
    bulk,
    call,
    compare,
    control,
    convert,
    cp_async,
    floating,
    integer,
    launch_control,
    load_store,
    matrix,
    mbarrier,
    mma,
    move,
    notes,
    register_budget,
    tcgen05,
    tensormap,
    warp,
    wgmma,
    wmma,
)
from tilewright.sim.isa.decoder import decode

__all__ = [
    "atomic",
    "barrier",
    "bits",
    "bulk",
    "call",
    "compare",
    "control",
    "convert",
    "cp_async",
    "decode",
    "floating",
    "integer",
    "launch_control",
    "load_store",
    "matrix",
    "mbarrier",
    "mma",
    "move",
    "notes",
    "register_budget",
    "tcgen05",
    "tensormap",
    "warp",
    "wgmma",
    "wmma",
]
