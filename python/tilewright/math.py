"""Integer helpers for the Python around a kernel."""

from typing import Any

from tilewright.symbolic import integer, maximum

__all__ = ["cdiv", "next_power_of_2"]


def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up. It takes dynamic sizes too."""
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << maximum(integer(x) - 1, 0).bit_length()
