"""Wraps a few lines of PTX in a kernel, and runs them."""

import numpy as np

from tilewright import sim

_PROLOGUE = """\
.version 8.8
.target {target}
.address_size 64
{module}
.extern .shared .align 1024 .b8 pool[];
.visible .entry kernel({parameters}) {directives}
{{
.reg .pred p<8>, first; .reg .b16 h<8>; .reg .b32 r<160>; .reg .b64 d<16>;
.reg .b32 tid, lane, warp, block, smem; .reg .b64 arg<8>;
mov.u32 tid, %tid.x; mov.u32 lane, %laneid; shr.u32 warp, tid, 5; mov.u32 block, %ctaid.x;
mov.u32 smem, pool; setp.eq.u32 first, tid, 0;
{loads}
"""


def kernel(body, args=(), *, target="sm_90a", module="", directives=""):
    """PTX in which `arg0`, `arg1`... point to the arguments, and `smem` to shared memory."""
    parameters, loads = [], []
    for index, arg in enumerate(args):
        if isinstance(arg, sim.TensorMap):
            parameters.append(f".param .align 64 .b8 param{index}[128]")
            loads.append(
                f"mov.b64 arg{index}, param{index}; cvta.param.u64 arg{index}, arg{index};"
            )
        else:
            parameters.append(f".param .u64 param{index}")
            loads.append(f"ld.param.u64 arg{index}, [param{index}];")
    fields = {"parameters": ", ".join(parameters), "loads": " ".join(loads)}
    head = _PROLOGUE.format(target=target, module=module, directives=directives, **fields)
    return f"{head}{body}\nret;\n}}\n"


def run(body, *args, grid=1, block=64, shared_bytes=4096, **options):
    text = {key: options.pop(key) for key in ("target", "module", "directives") if key in options}
    ptx = kernel(body, args, **text)
    return sim.run(ptx, args, grid=grid, block=block, shared_bytes=shared_bytes, **options)


def kinds(report):
    """The findings as a sorted list of kinds, with "?" after each warning."""
    return sorted({f.kind + "?" * (f.severity == "warning") for f in report.findings})


def aligned(values):
    """A copy that starts on a multiple of 256 bytes, like a GPU's allocations."""
    values = np.asarray(values)
    storage = np.zeros(values.nbytes + 256, np.uint8)
    copy = storage[-storage.ctypes.data % 256 :][: values.nbytes].view(values.dtype)
    copy[...] = values.ravel()
    return copy.reshape(values.shape)


def small_integers(shape, dtype, seed=0):
    return aligned(np.random.RandomState(seed).randint(-3, 4, shape).astype(dtype))


def registers(first, count):
    return "{" + ", ".join(f"r{first + index}" for index in range(count)) + "}"


def wait(address, parity, scope=""):
    """Spins on an mbarrier."""
    test = f"mbarrier.try_wait.parity{scope}.shared::cta.b64 done, [{address}], {parity};"
    return f"{{ .reg .pred done; again: {test} @!done bra again; }}"


CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"


def rules(report):
    return sorted({finding.rule for finding in report.findings})
