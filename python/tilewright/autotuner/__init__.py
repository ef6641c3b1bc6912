"""Compiles a kernel in many configurations at once, times them and remembers the fastest."""

from tilewright.autotuner.function import set_autotune_inputs
from tilewright.autotuner.interface import AutoTuner, autotune
from tilewright.autotuner.search import Trial, Tuning

__all__ = ["AutoTuner", "Trial", "Tuning", "autotune", "set_autotune_inputs"]
