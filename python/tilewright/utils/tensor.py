"""The names that TileLang's scripts import from here."""

from tilewright.runtime.supply import TensorSupplyType, get_tensor_supply
from tilewright.testing import torch_assert_close

__all__ = ["TensorSupplyType", "get_tensor_supply", "torch_assert_close"]
