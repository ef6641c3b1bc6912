"""Small kernels, and a stand-in for the CUDA driver that runs launches in the simulator."""

import ctypes
import functools
import re
import struct
import sys
import threading
import types
from contextlib import nullcontext

import numpy as np
import pytest
from cuda.bindings import driver as real

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import driver, gpu, ptxas
from tilewright.runtime.views import host_bytes


@pytest.fixture
def axpy():
    """`out = a * x + y` on vectors of any length."""
    n = T.dynamic("n")

    @T.prim_func
    def axpy(
        a: T.float32,
        x: T.Tensor((n,), "float32"),
        y: T.Tensor((n,), "float32"),
        out: T.Tensor((n,), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, 256), threads=64) as block:
            for i in T.Parallel(256):
                out[block * 256 + i] = a * x[block * 256 + i] + y[block * 256 + i]

    return axpy


@pytest.fixture
def matmul():
    """A product of any shape, which uses tensor maps and a persistent grid where it can."""
    m, n, k = T.dynamic("m"), T.dynamic("n"), T.dynamic("k")

    @T.prim_func
    def matmul(
        a: T.Tensor((m, k), "float16"),
        b: T.Tensor((k, n), "float16"),
        c: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, 32), T.ceildiv(m, 64), threads=128) as (x, y):
            a_tile = T.alloc_shared((64, 32), "float16")
            b_tile = T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, 32), num_stages=2):
                T.copy(a[y * 64, step * 32], a_tile)
                T.copy(b[step * 32, x * 32], b_tile)
                T.gemm(a_tile, b_tile, acc)
            T.copy(acc, c[y * 64, x * 32])

    return matmul


@pytest.fixture
def ints():
    """Makes arrays of small integers, whose products and sums are exact."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: rng.integers(-3, 4, shape).astype(dtype)


def _result(method):
    @functools.wraps(method)
    def call(self, *args):
        self.calls.append(method.__name__)
        if method.__name__ in self.failing:
            return real.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS, None
        value = method(self, *args)
        return (real.CUresult.CUDA_SUCCESS, *([] if value is None else [value]))

    return call


class FakeDriver(threading.local):
    """Two GPUs, an H100 with 2 SMs and an A10, whose memory is the host's.

    It has the real module's types, and insists on the right context as the real driver does.
    """

    GPUS = ((b"Fake H100\0", 9, 0, 2, 232448), (b"Fake A10\0", 8, 6, 3, 101376))
    MAP = struct.Struct("QQ")

    def __init__(self, shared):
        vars(self).update(vars(shared))
        self.contexts = [0]

    def __getattr__(self, name):
        assert not re.match("cu[A-Z]", name), f"the fake driver lacks {name}"
        return getattr(real, name)

    def cuGetErrorString(self, status):
        return real.CUresult.CUDA_SUCCESS, b"an illegal memory access was encountered"

    @_result
    def cuDeviceGetCount(self):
        return len(self.GPUS)

    @_result
    def cuDeviceGet(self, ordinal):
        return ordinal

    @_result
    def cuDeviceGetName(self, length, device):
        return self.GPUS[device][0]

    @_result
    def cuDeviceGetAttribute(self, key, device):
        endings = ("MAJOR", "MINOR", "MULTIPROCESSOR_COUNT", "PER_BLOCK_OPTIN")
        return self.GPUS[device][1 + [key.name.endswith(each) for each in endings].index(True)]

    @_result
    def cuDevicePrimaryCtxRetain(self, device):
        self.retained.add(device)
        return 100 + device

    @_result
    def cuCtxGetCurrent(self):
        return self.contexts[-1]

    @_result
    def cuCtxGetDevice(self):
        return self.contexts[-1] - 100

    @_result
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    @_result
    def cuCtxPopCurrent(self):
        return self.contexts.pop()

    @_result
    def cuCtxSynchronize(self):
        assert self.contexts[-1]

    @_result
    def cuStreamSynchronize(self, stream):
        assert self.contexts[-1]

    @_result
    def cuMemAlloc(self, size):
        assert self.contexts[-1]
        return self.allocate(size).ctypes.data

    def allocate(self, size):
        memory = np.full(size + 256, 0xEE, np.uint8)
        memory = memory[-memory.ctypes.data % 256 :][:size]
        self.memory[memory.ctypes.data] = memory
        return memory

    @_result
    def cuMemFree(self, address):
        del self.memory[address]

    @_result
    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(self._from(target)[:size].ctypes.data, source, size)

    @_result
    def cuMemcpyDtoH(self, target, source, size):
        ctypes.memmove(target, self._from(source)[:size].ctypes.data, size)

    @_result
    def cuMemsetD8Async(self, target, value, size, stream):
        assert self.contexts[-1]
        self.streams.append(int(stream))
        self._from(target)[:size] = value

    def _from(self, address):
        """Device memory from an address to the end of its allocation, or None if it is none."""
        for start, memory in list(self.memory.items()):
            if start <= address < start + len(memory):
                return memory[address - start :]
        return None

    @_result
    def cuModuleLoadData(self, cubin):
        ptx, architecture = self.sources[cubin]
        _, major, minor, *_ = self.GPUS[self.contexts[-1] - 100]
        assert architecture.rstrip("a") == f"sm_{major}{minor}"
        return self.contexts[-1], ptx

    @_result
    def cuModuleGetFunction(self, module, name):
        return types.SimpleNamespace(context=module[0], ptx=module[1], name=name.decode())

    @_result
    def cuFuncSetAttribute(self, function, key, value):
        if key.name.endswith("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"):
            function.most_cluster_blocks = 16 if value else 8
        else:
            function.most_shared_bytes = value

    @_result
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return 1

    @_result
    def cuOccupancyMaxActiveClusters(self, function, config):
        return int(config.gridDimX <= getattr(function, "most_cluster_blocks", 8))

    @_result
    def cuTensorMapEncodeTiled(self, element, rank, address, shape, strides, box, *rest):
        _, _, swizzle, promotion, _ = rest
        assert promotion.name.endswith(("128B", "256B"))
        dtype = np.dtype(element.name.rpartition("_")[2].lower())
        shape, strides, box = ([int(n) for n in reversed(row)] for row in (shape, strides, box))
        span = int(re.sub(r"\D", "", swizzle.name) or 0)
        self.maps.append((dtype, shape, [*strides[: rank - 1], dtype.itemsize], box, span))
        encoded = real.CUtensorMap()
        ctypes.memmove(encoded.getPtr(), self.MAP.pack(address, len(self.maps) - 1), self.MAP.size)
        return encoded

    @_result
    def cuTensorMapReplaceAddress(self, encoded, address):
        assert encoded.getPtr() % 64 == 0
        ctypes.c_uint64.from_address(encoded.getPtr()).value = address

    @_result
    def cuLaunchKernelEx(self, config, function, table, extra):
        grid, shared = (config.gridDimX, config.gridDimY, config.gridDimZ), config.sharedMemBytes
        assert self.contexts[-1] == function.context
        assert shared <= function.most_shared_bytes
        self.streams.append(int(config.hStream))
        header = re.search(rf"\.entry {function.name}\((.*?)\)", function.ptx, re.DOTALL)[1]
        kinds = re.findall(r"\.param.*?\.[busf](\d+).*?(\[128\])?,?$", header, re.MULTILINE)
        slots = (ctypes.c_uint64 * len(kinds)).from_address(table)
        args = [self._argument(at, *kind) for at, kind in zip(slots, kinds, strict=True)]
        shape = {"grid": grid, "block": config.blockDimX, "shared_bytes": shared}
        report = tw.sim.run(function.ptx, args, entry=function.name, **shape)
        assert not report.findings, str(report)

    def _argument(self, at, bits, is_map):
        if is_map:
            address, index = self.MAP.unpack(host_bytes(at, at + self.MAP.size))
            dtype, shape, strides, box, span = self.maps[index]
            return tw.TensorMap(
                np.ndarray(shape, dtype, self._from(address), 0, strides), box, span
            )
        data = ctypes.string_at(at, int(bits) // 8)
        pointed = self._from(int.from_bytes(data, "little")) if bits == "64" else None
        return data if pointed is None else pointed


@pytest.fixture
def fake_driver(monkeypatch):
    shared = types.SimpleNamespace(calls=[], streams=[], maps=[], memory={}, sources={})
    shared.failing, shared.retained = set(), set()
    fake, assemble = FakeDriver(shared), ptxas.assemble

    def recorded(ptx, architecture, flags):
        assembly = assemble(ptx, architecture, flags)
        fake.sources[assembly.cubin] = ptx, architecture
        return assembly

    monkeypatch.setattr(ptxas, "assemble", recorded)
    monkeypatch.setattr(driver, "api", lambda: fake)
    monkeypatch.setattr(driver, "absence", lambda: None)
    for module, name in ((driver, "devices"), (gpu, "load"), (gpu, "_module")):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    for name in ("TILEWRIGHT_BACKEND", "TILEWRIGHT_TARGET"):
        monkeypatch.delenv(name, raising=False)
    if torch := sys.modules.get("torch"):  # It must not bring in the memory of a real GPU.
        for name in ("is_available", "is_initialized"):
            monkeypatch.setattr(torch.cuda, name, lambda: False)
    return fake


@pytest.fixture
def fake_cupy(fake_driver, monkeypatch):
    """As much of CuPy as a launch uses, over the fake driver's memory."""
    space = types.SimpleNamespace
    state = space(device=0, stream=0)

    class Array:
        __module__, __dlpack__ = "cupy", None

        def __init__(self, host, device):
            self.host, self.device = host, space(id=device)
            self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
            self.data = space(ptr=host.ctypes.data, device_id=device)

        def __getitem__(self, index):
            return Array(self.host[index], self.device.id)

        def get(self):
            return self.host.copy()

    def empty(shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return Array(fake_driver.allocate(size).view(dtype).reshape(shape), state.device)

    def asarray(values):
        array = empty(values.shape, values.dtype)
        array.host[...] = values
        return array

    def select(ordinal):
        state.device = ordinal
        return nullcontext()

    cuda = space(Device=select, get_current_stream=lambda device: space(ptr=state.stream))
    module = space(ndarray=Array, empty=empty, asarray=asarray, cuda=cuda, state=state)
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "real":
        return pytest.importorskip("cupy")
    return request.getfixturevalue("fake_cupy")
