"""Liger's own tests of its Triton kernels: the smallest case of each, up to a size.

They need PyTorch and transformers, which the extra `test-more` has.
"""

import shutil
from functools import partial
from pathlib import Path

from ..programs import Cache, Command, Program, pip

_PIN = "liger-kernel==0.8.7"
_TRITONS = ("3.6.0", "3.9.0")
_FILES = {
    "norms": "dyt fused_add_rms_norm group_norm layer_norm modulated_rms_norm poly_norm rms_norm",
    "losses": "cross_entropy fused_ce_tvd fused_linear_cross_entropy fused_linear_jsd "
    "fused_linear_kl_div jsd kl_div selective_log_softmax_strides tvd",
    "grpo": "grpo_loss",
    "activations": "embedding geglu relu_squared softmax sparsemax swiglu",
    "attention": "attn_res fused_neighborhood_attention llama4_rope multi_token_attention "
    "qwen2vl_mrope rope rope_strided",
    "products": "fused_moe mhc mlp mm_int8int2",
}
_KNOWN_ERRORS = {
    "grpo": {
        "data-race": "in place, every warp of the backward kernel reads and uses the chosen logit, "
        "which one thread overwrites with no barrier between"
    }
}
_LARGEST = 3_000_000
_LEFT_OUT = (
    # Vast tensors, whose sizes are not among the parameters.
    *("overflow", "large_row", "wrap", "more_rows", "bf16_z_loss", "not_rounded", "gemma4"),
    # Several GPUs, CUDA graphs and the allocator's statistics.
    *("dtensor", "cuda_graph", "allocates_no"),
)


def _unpack(folder: Path) -> None:
    pip("download", "--no-binary", "liger-kernel", "--dest", folder, _PIN)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)


def _command(triton: str, files: str, cache: Cache) -> Command:
    source = next(cache.made([_PIN, "source"], _unpack).glob("*/test")).parent
    words = ["python", "-m", "pytest", "-q", "-p", "smallest_cases", f"--largest={_LARGEST}"]
    words += ["-k", f"not ({' or '.join(_LEFT_OUT)})"]
    words += [f"test/transformers/test_{name}.py" for name in files.split()]
    path = [cache.packages(f"triton=={triton}"), Path(__file__).parents[1] / "plugins"]
    # Kernels that start a block for each SM take less time with few.
    variables = {"TRITON_CACHE_DIR": str(cache.root / "triton"), "TILEWRIGHT_SIM_SMS": "4"}
    variables["TILEWRIGHT_TRITON_CONFIGS"] = "2"
    return Command(words, path, variables, source)


PROGRAMS = [
    Program(
        f"liger/triton-{triton}/{group}",
        "sm_90a",
        partial(_command, triton, files),
        _KNOWN_ERRORS.get(group, {}),
    )
    for triton in _TRITONS
    for group, files in _FILES.items()
]
