"""The limits within which a launch keeps a kernel's integers, unless an attribute lifts them.

They leave room for sums of several sizes and tile offsets, so that ranges can prove that the usual
index arithmetic does not wrap.
"""

USUAL_SIZE = 2**28
USUAL_BLOCKS = 2**20
"""Along x. It also bounds the workers of a persistent kernel."""
USUAL_PLANE_BLOCKS = 2**30
"""Along x and y together."""
NARROW_ELEMENTS = 2**31 - 2**26
"""The most that 32-bit indices can count, with room for the last step to pass the end."""
