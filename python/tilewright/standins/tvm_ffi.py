"""Makes TVM FFI take PyTorch's tensors through Python, where they are on `cuda:0`."""

from __future__ import annotations

import sys
from typing import Any


def install(tvm_ffi: Any) -> None:
    """By now it has imported PyTorch, if there is one, and looks for its native exporter later."""
    if torch := sys.modules.get("torch"):
        if "__dlpack_c_exchange_api__" in vars(torch.Tensor):
            del torch.Tensor.__dlpack_c_exchange_api__
        torch._C._cuda_getCurrentRawStream = lambda device: 0
