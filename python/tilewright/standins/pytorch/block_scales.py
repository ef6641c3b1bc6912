"""`torch._scaled_mm` with block scales, which PyTorch has only for a GPU. Tests compare with it."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.standins.pytorch.callers import replace_for_program

_BLOCK_ELEMENTS = {"torch.float8_e8m0fnu": 32, "torch.float8_e4m3fn": 16}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def install() -> None:
    on_host = torch._scaled_mm

    def product(a: Any, b: Any, scale_a: Any, scale_b: Any, *args: Any, **options: Any) -> Any:
        if str(scale_a.dtype) not in _BLOCK_ELEMENTS:
            return on_host(a, b, scale_a, scale_b, *args, **options)
        return _finish(_scaled(a, scale_a) @ _scaled(b.t(), scale_b).t(), a, *args, **options)

    replace_for_program(torch, "_scaled_mm", product)


def _finish(
    total: Any,
    a: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
    *,
    out: Any = None,
) -> Any:
    if scale_result is not None:
        raise NotImplementedError("the stand-in has no `scale_result` with block scales")
    result = (total if bias is None else total + bias).to(out_dtype or a.dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _scaled(matrix: Any, scales: Any) -> Any:
    """The scales lie in tiles of 128 rows and 4 columns, each stored as 32 by 4 by 4."""
    if str(matrix.dtype) == "torch.float4_e2m1fn_x2":
        packed = matrix.view(torch.uint8).long()
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
        values = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=matrix.device)[codes]
    else:
        values = matrix.float()
    (rows, depth), block = values.shape, _BLOCK_ELEMENTS[str(scales.dtype)]
    down, across = -(-rows // 128), -(-depth // (4 * block))
    if scales.numel() != down * across * 512:
        raise ValueError(
            f"a {rows}x{depth} operand needs {down * across * 512} block scales, "
            f"and has {scales.numel()}"
        )
    tiles = scales.float().reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    factors = tiles.reshape(down * 128, across * 4).repeat_interleave(block, dim=1)
    return values * factors[:rows, :depth]
