"""The linear forms of `tilewright_ir.linear`."""

from tilewright_ir.linear import Int, Sum, lowest_bit

__all__ = ["Int", "Sum", "lowest_bit"]
