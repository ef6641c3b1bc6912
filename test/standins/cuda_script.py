"""Uses CUDA from Python: through cuda-python and NVRTC, and through a library that nvcc built."""

import ctypes
import sys

import numpy as np
from cuda.bindings import driver, nvrtc, runtime

SOURCE = b'extern "C" __global__ void twice(int *x, int n) { x[threadIdx.x] *= n; }'


def ok(result):
    status, *values = result
    assert status == 0, status
    return values[0] if values else None


program = ok(nvrtc.nvrtcCreateProgram(SOURCE, b"twice.cu", 0, [], []))
ok(nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"]))
cubin = bytearray(ok(nvrtc.nvrtcGetCUBINSize(program)))
ok(nvrtc.nvrtcGetCUBIN(program, cubin))
ok(driver.cuInit(0))
twice = ok(driver.cuModuleGetFunction(ok(driver.cuModuleLoadData(bytes(cubin))), b"twice"))

data, got = ok(runtime.cudaMalloc(128)), np.zeros(32, np.int32)
assert ctypes.CDLL(sys.argv[1]).fillFromPython(ctypes.c_void_p(data)) == 0
args = (data, 2), (ctypes.c_void_p, ctypes.c_int)
ok(driver.cuLaunchKernel(twice, 1, 1, 1, 31, 1, 1, 0, 0, args, 0))
ok(driver.cuMemcpyDtoH(got, data, got.nbytes))
assert got.tolist() == [22] * 31 + [11]
