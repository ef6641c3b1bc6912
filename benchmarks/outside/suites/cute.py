"""NVIDIA's examples for the CuTe DSL, and FlashAttention-4.

The GPU has two SMs, so a persistent block takes several tiles, and each pipeline wraps.
"""

from functools import partial
from pathlib import Path

from ..programs import Cache, Command, Program

_PINS = (
    *(
        f"nvidia-cutlass-dsl{part}==4.9.0"
        for part in ("", "-libs-base", "-libs-core", "-libs-cu13")
    ),
    "apache-tvm-ffi==0.1.16",
    "einops==0.8.2",
    "flash-attn-4==4.0.0b43",
    "quack-kernels==0.6.5",
)
_TARGETS = {"hopper": "sm_90a", "blackwell": "sm_100a"}
_PAIR = "--use_2cta_instrs --mma_tiler_mn 256,128 --cluster_shape_mn 2,1"
_GROUPS = "--num_groups 3 --problem_sizes_mnkl (256,128,512,1),(128,256,256,1),(128,128,768,1)"
_BLOCK_SCALED = "blockscaled_gemm/dense_blockscaled_gemm_persistent.py"
_EXAMPLES = {
    "hopper/gemm": "dense_gemm/dense_gemm.py --mnkl 256,128,1024,1 --cluster_shape_mn 2,1",
    "hopper/gemm-persistent": "dense_gemm/dense_gemm_persistent.py --mnkl 384,256,512,1",
    "hopper/gemm-fp8": "dense_gemm/dense_gemm_fp8_2xacc.py --mnkl 256,256,1024,1",
    "hopper/gemm-grouped": f"grouped_gemm/grouped_gemm.py {_GROUPS}",
    "hopper/attention": "attention/fmha.py --q_shape 1,256,2,128 --k_shape 1,768,2,128 "
    "--is_persistent",
    "blackwell/gemm": "dense_gemm/dense_gemm.py --mnkl 128,256,512,1",
    "blackwell/gemm-persistent": "dense_gemm/dense_gemm_persistent.py --mnkl 512,256,768,1 "
    f"--ab_dtype Float16 --use_tma_store {_PAIR}",
    "blackwell/gemm-dynamic": "dense_gemm/dense_gemm_persistent_dynamic.py --mnkl 384,256,512,1 "
    "--ab_dtype Float16 --use_tma_store",
    "blackwell/gemm-grouped": f"grouped_gemm/grouped_gemm.py {_GROUPS}",
    "blackwell/gemm-blockwise": "blockwise_gemm/blockwise_gemm.py --mnkl 384,256,1024,1",
    "blackwell/nvfp4": f"{_BLOCK_SCALED} --mnkl 384,256,1024,1",
    "blackwell/mxfp8": f"{_BLOCK_SCALED} --mnkl 768,256,512,1 --a_dtype Float8E4M3FN "
    "--b_dtype Float8E4M3FN --sf_dtype Float8E8M0FNU --sf_vec_size 32 --mma_tiler_mn 256,256 "
    "--cluster_shape_mn 2,1",
    "blackwell/mxfp4-grouped": f"blockscaled_grouped_gemm/grouped_blockscaled_gemm.py {_GROUPS}",
    "blackwell/attention": "attention/fmha/fmha.py --q_shape 1,256,4,128 --k_shape 1,512,4,128 "
    "--is_persistent",
    "blackwell/attention-backward": "attention/fmha/fmha_bwd.py --s_q 512 --s_k 128 --h_q 1 "
    "--h_k 1",
    "blackwell/attention-mla": "attention/mla/mla_decode_fp16.py --seq_len_k 512 --split_kv 1",
}
_FREED = "its timing loop drops the tensors that its table of pointers names"
_EARLY_FREE = "tensor memory is freed without waiting for the last product of dQ or its readers"
_KNOWN_ERRORS = {
    "hopper/gemm-grouped": {"out-of-bounds": _FREED, "wild-address": _FREED},
    "blackwell/attention-backward": {"data-race": _EARLY_FREE, "out-of-bounds": _EARLY_FREE},
    "blackwell/attention-mla": {
        "data-race": "no barrier parts a read of the rows' maxima from the next step's write, "
        "and the corrections' slot is released before their tcgen05.ld is awaited or used"
    },
}
_FLASH_ATTENTION = {
    "forward": "--heads 4 --queries 256 --keys 512",
    "backward": "--heads 1 --queries 512 --keys 512 --causal --backward",
}


def _command(cache: Cache, *words: str | Path) -> Command:
    folder = cache.packages(*_PINS)
    # Python reads no .pth file in a folder of PYTHONPATH.
    path = [folder, folder / "nvidia_cutlass_dsl" / "dsl_packages"]
    return Command(["python", *words], path, {"TILEWRIGHT_SIM_SMS": "2"})


def _example(chip: str, line: str, cache: Cache) -> Command:
    script, *options = line.split()
    folder = cache.checkout("cutlass") / "examples/python/CuTeDSL/cute" / chip / "kernel"
    return _command(cache, folder / script, *options)


def _flash_attention(options: str, cache: Cache) -> Command:
    return _command(cache, Path(__file__).parents[1] / "flash_attention_4.py", *options.split())


PROGRAMS = [
    Program(f"cute/{name}", _TARGETS[chip], partial(_example, chip, line), known)
    for name, line in _EXAMPLES.items()
    for chip, known in [(name.partition("/")[0], _KNOWN_ERRORS.get(name, {}))]
] + [
    Program(f"flash-attention-4/{chip}/{name}", target, partial(_flash_attention, options))
    for chip, target in _TARGETS.items()
    for name, options in _FLASH_ATTENTION.items()
]
