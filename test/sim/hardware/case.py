"""A kernel with its inputs, and the two ways of running it."""

import ctypes
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tilewright import sim
from tilewright.runtime import driver

from ..kernels import kernel
from .encodings import encode_on_gpu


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
            values, copies = [], []
            for arg in self.args:
                array = arg.array if isinstance(arg, sim.TensorMap) else arg
                host = _owner(array)
                allocation = call("cuMemAlloc", host.nbytes + 256)
                start = int(allocation) + host.ctypes.data % 256
                call("cuMemcpyHtoD", start, host.ctypes.data, host.nbytes)
                copies.append((host, start, allocation))
                address = start + array.ctypes.data - host.ctypes.data
                data = address.to_bytes(8, "little")
                data = data if array is arg else encode_on_gpu(arg.describe(address))
                values.append(ctypes.create_string_buffer(data))
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            shape = (self.grid, 1, 1, self.block, 1, 1, self.shared_bytes)
            call("cuLaunchKernel", function, *shape, 0, ctypes.addressof(pointers), 0)
            call("cuCtxSynchronize")
            for host, start, allocation in copies:
                call("cuMemcpyDtoH", host.ctypes.data, start, host.nbytes)
                call("cuMemFree", allocation)
            call("cuModuleUnload", module)


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]
