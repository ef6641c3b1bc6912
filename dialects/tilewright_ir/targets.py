"""What each chip has, and the limits that all share."""

from __future__ import annotations

from dataclasses import dataclass

WARP_THREADS = 32
WARPGROUP_THREADS = 128
MAX_BLOCK_THREADS = 1024
MAX_SM_THREADS = 2048
MAX_GRID = (2**31 - 1, 65535, 65535)
REGISTERS_PER_SM = 65536
REGISTER_FILES = 4
"""An SM's registers are in that many files, and a warp lives in one."""
REGISTER_GRAIN = 8
"""A thread gets registers in multiples of this."""
MAX_THREAD_REGISTERS = 255
NAMED_BARRIERS = 16
MBARRIER_BYTES = 8
VECTOR_BYTES = 16
RESERVED_SHARED_BYTES = 1024
"""What the driver keeps of an SM's shared memory for each block."""
TMA_MAX_RANK = 5
TMA_MAX_BOX = 256
TMA_SHARED_ALIGNMENT_BYTES = 128
PTX_FEATURE = "+ptx88"


@dataclass(frozen=True)
class Target:
    name: str
    shared_bytes: int
    """The most that one block can have."""
    has_tma: bool
    """TMA, and all else that came with it: clusters, `stmatrix`, `setmaxnreg`, fp8."""
    has_wgmma: bool
    has_tcgen05: bool
    typical_sms: int
    """Only steers heuristics; a launch asks the device."""


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 * 1024, False, False, False, 108),
        Target("sm_90a", 227 * 1024, True, True, False, 132),
        Target("sm_100a", 227 * 1024, True, False, True, 148),
    )
}
DEFAULT_TARGET = "sm_90a"


def in_register_grains(count: int) -> int:
    """The most registers, up to `count`, that a thread can be given."""
    return count // REGISTER_GRAIN * REGISTER_GRAIN
