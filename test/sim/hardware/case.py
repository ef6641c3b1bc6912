"""A kernel with its inputs, and the two ways of running it."""

import ctypes
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tilewright import sim
from tilewright.runtime import driver

from ..kernels import kernel

_MAP_TYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")


def _owner(array):
    """The bytes of the whole allocation, so that stores past a view show."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.reshape(-1).view(np.uint8)


@dataclass
class Case:
    """`outputs` gives the arrays to compare, by name, once the kernel has run."""

    body: str
    args: list
    outputs: Callable[[], dict]
    grid: int = 1
    block: int = 128
    shared_bytes: int = 0
    directives: str = ""
    # The kinds of finding that the simulator should report.
    findings: list = field(default_factory=list)

    @property
    def ptx(self):
        return kernel(self.body, self.args, directives=self.directives)

    def simulate(self):
        options = {"grid": self.grid, "block": self.block, "shared_bytes": self.shared_bytes}
        return sim.run(self.ptx, self.args, **options)

    def run_on_gpu(self):
        call, api = driver.call, driver.api()
        with driver.devices()[0].current():
            module = call("cuModuleLoadData", self.ptx.encode() + b"\0")
            function = call("cuModuleGetFunction", module, b"kernel")
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, limit, self.shared_bytes)
            values, types, copies = [], [], []
            for arg in self.args:
                array = arg.array if isinstance(arg, sim.TensorMap) else arg
                host = _owner(array)
                allocation = call("cuMemAlloc", host.nbytes + 256)
                start = int(allocation) + host.ctypes.data % 256
                call("cuMemcpyHtoD", start, host.ctypes.data, host.nbytes)
                copies.append((host, start, allocation))
                address = start + array.ctypes.data - host.ctypes.data
                values.append(address if array is arg else _encode(arg, address))
                types.append(ctypes.c_uint64 if array is arg else None)
            shape = (self.grid, 1, 1, self.block, 1, 1, self.shared_bytes)
            call("cuLaunchKernel", function, *shape, 0, (tuple(values), tuple(types)), 0)
            call("cuCtxSynchronize")
            for host, start, allocation in copies:
                call("cuMemcpyDtoH", host.ctypes.data, start, host.nbytes)
                call("cuMemFree", allocation)
            call("cuModuleUnload", module)


def _encode(tensor_map, address):
    api, array = driver.api(), tensor_map.array
    element = array.dtype.name if array.dtype.name in _MAP_TYPES else f"uint{8 * array.itemsize}"
    return driver.call(
        "cuTensorMapEncodeTiled",
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element.upper()}"),
        array.ndim,
        address,
        [api.cuuint64_t(size) for size in array.shape[::-1]],
        [api.cuuint64_t(stride) for stride in array.strides[-2::-1] or (0,)],
        [api.cuuint32_t(size) for size in tensor_map.box[::-1]],
        [api.cuuint32_t(1)] * array.ndim,
        api.CUtensorMapInterleave(0),
        api.CUtensorMapSwizzle((0, 32, 64, 128).index(tensor_map.swizzle)),
        api.CUtensorMapL2promotion(0),
        api.CUtensorMapFloatOOBfill(0),
    )


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]
