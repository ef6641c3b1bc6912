"""Blackwell's tensor cores and their memory, as the PTX ISA describes them."""

from tilewright.sim.isa.tcgen05 import allocate, mma, synchronize, transfer

__all__ = ["allocate", "mma", "synchronize", "transfer"]
