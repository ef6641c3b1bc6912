"""What each chip has, and the limits that all share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

WARP_THREADS = 32
WARPGROUP_THREADS = 128
MAX_BLOCK_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
REGISTERS_PER_SM = 65536
REGISTER_FILES = 4
"""An SM's registers are in that many files, and a warp lives in one."""
REGISTER_GRAIN = 8
"""A thread gets registers in multiples of this."""
MAX_THREAD_REGISTERS = 255
MAX_CLUSTER_BLOCKS = 16
PORTABLE_CLUSTER_BLOCKS = 8
"""The driver launches larger clusters only if it is asked to allow them."""
NAMED_BARRIERS = 16
MBARRIER_BYTES = 8
VECTOR_BYTES = 16
RESERVED_SHARED_BYTES = 1024
"""What the driver keeps of an SM's shared memory for each block."""
TMA_MAX_RANK = 5
WGMMA_ROWS = 64
WGMMA_MAX_COLUMNS = 256
TMA_MAX_BOX = 256
TMA_SHARED_ALIGNMENT_BYTES = 128


@dataclass(frozen=True)
class Target:
    """An instruction set, and the limits of the card to plan for."""

    name: str
    shared_bytes: int
    """The most that one block can have."""
    typical_sms: int
    """Only steers heuristics; a launch asks the device."""
    sm_threads: int = 2048
    sm_blocks: int = 32
    has_tma: bool = True
    """TMA, and all else that came with it: clusters, `stmatrix`, `setmaxnreg`, fp8."""
    has_wgmma: bool = False
    has_tcgen05: bool = False
    has_tcgen05_int8: bool = False
    mma_bytes_per_cycle: int = 4096
    """Of A, times the columns of B, that the tensor cores of one SM get through."""
    ptx_feature: str = "+ptx88"
    typical_l2_bytes: int = 50 << 20
    """Only steers heuristics."""

    def within(self, limits: Mapping[str, int]) -> Target:
        """The same, with no more of each of `CARD_LIMITS` than `limits` gives."""
        lower: Any = {name: min(most, getattr(self, name)) for name, most in limits.items()}
        return replace(self, **lower)

    @property
    def limits(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in CARD_LIMITS}


CARD_LIMITS = ("shared_bytes", "sm_threads", "sm_blocks")
"""What differs between the cards that run one target."""

_AMPERE = Target(
    "sm_80", 163 * 1024, 108, has_tma=False, mma_bytes_per_cycle=2048, typical_l2_bytes=40 << 20
)
_BLACKWELL = Target(
    "sm_100a",
    227 * 1024,
    148,
    has_tcgen05=True,
    has_tcgen05_int8=True,
    mma_bytes_per_cycle=8192,
    typical_l2_bytes=126 << 20,
)
SMALL_CARD = replace(_AMPERE, shared_bytes=99 * 1024, sm_threads=1536, sm_blocks=16, typical_sms=84)
"""No card from Ampere on has less."""

ARCHITECTURES = {
    "sm_80": _AMPERE,
    "sm_86": SMALL_CARD,
    "sm_87": replace(SMALL_CARD, shared_bytes=163 * 1024, typical_sms=16),
    "sm_89": replace(SMALL_CARD, sm_blocks=24, typical_sms=128),
    "sm_90": Target("sm_90a", 227 * 1024, 132, has_wgmma=True),
    "sm_100": _BLACKWELL,
    "sm_103": replace(_BLACKWELL, name="sm_103a", has_tcgen05_int8=False),
    "sm_110": replace(
        _BLACKWELL,
        name="sm_110a",
        typical_sms=20,
        sm_threads=1536,
        sm_blocks=24,
        ptx_feature="+ptx90",
    ),
    "sm_120": replace(SMALL_CARD, sm_blocks=24, typical_sms=170),
    "sm_121": replace(SMALL_CARD, sm_blocks=24, typical_sms=48),
}
"""The target that each kind of card runs best, with that card's limits."""

TARGETS = {
    target.name: target
    for architecture, target in ARCHITECTURES.items()
    if target.name.removesuffix("a") == architecture
}
DEFAULT_TARGET = "sm_90a"


def in_register_grains(count: int) -> int:
    """The most registers, up to `count`, that a thread can be given."""
    return count // REGISTER_GRAIN * REGISTER_GRAIN
