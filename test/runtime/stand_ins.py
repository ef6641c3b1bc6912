"""A stand-in for the CUDA driver that runs launches in the simulator, and one for CuPy."""

import ctypes
import functools
import re
import struct
import sys
import threading
import types
from contextlib import contextmanager, nullcontext

import numpy as np
from cuda.bindings import driver as real

import tilewright as tw
from tilewright.runtime import _launcher, description, driver
from tilewright.runtime.views import host_bytes, is_mapped

_TEXT = b"an illegal memory access was encountered"


class _Failed(Exception):
    pass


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
        return real.CUresult.CUDA_SUCCESS, _TEXT

    @_result
    def cuInit(self, flags):
        pass

    @_result
    def cuStreamGetCaptureInfo(self, stream):
        return self.captures.get(stream, 0)

    @_result
    def cuThreadExchangeStreamCaptureMode(self, mode):
        pass

    @_result
    def cuStreamCreate(self, flags):
        return 99

    @_result
    def cuStreamDestroy(self, stream):
        pass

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
        assert architecture in (f"sm_{major}{minor}a", f"sm_{major}{minor}", f"sm_{major}0")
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
        self.maps.append((dtype, shape, [*strides, dtype.itemsize], box, span))
        return self.MAP.pack(address, len(self.maps) - 1)

    @_result
    def cuLaunchKernelEx(self, config, function, table, extra):
        grid, shared = (config.gridDimX, config.gridDimY, config.gridDimZ), config.sharedMemBytes
        assert self.contexts[-1] == function.context
        assert shared <= function.most_shared_bytes
        self.streams.append(int(config.hStream))
        self.attributes.append([each.id.name for each in config.attrs])
        header = re.search(rf"\.entry {function.name}\((.*?)\)", function.ptx, re.DOTALL)[1]
        kinds = re.findall(r"\.param.*?\.[busf](\d+).*?(?:\[(\d+)\])?,?$", header, re.MULTILINE)
        slots = (ctypes.c_uint64 * len(kinds)).from_address(table)
        args = [self._argument(at, *kind) for at, kind in zip(slots, kinds, strict=True)]
        shape = {"grid": grid, "block": config.blockDimX, "shared_bytes": shared}
        self.run(function, shape, args)

    def run(self, function, shape, args):
        report = tw.sim.run(function.ptx, args, entry=function.name, **shape)
        assert not report.findings, str(report)

    def logging(self, monkeypatch):
        """Lists the launches instead of running them. An integer in one is an address."""
        seen = []

        def note(_, function, shape, args):
            parameters = []
            for arg in args:
                if isinstance(arg, tw.TensorMap):
                    array = arg.array
                    used = [
                        step for step, n in zip(array.strides, array.shape, strict=True) if n > 1
                    ]
                    parameters += [array.ctypes.data, (array.shape, used, list(arg.box))]
                else:
                    parameters.append(arg if isinstance(arg, bytes) else arg.ctypes.data)
            seen.append((function.ptx, function.name, shape, parameters))

        monkeypatch.setattr(type(self), "run", note)
        return seen

    def _argument(self, at, bits, count):
        if count == "128":
            address, index = self.MAP.unpack(host_bytes(at, at + self.MAP.size))
            dtype, shape, strides, box, span = self.maps[index]
            return tw.TensorMap(
                np.ndarray(shape, dtype, self._from(address), 0, strides), box, span
            )
        data = ctypes.string_at(at, int(bits) // 8 * int(count or 1))
        pointed = self._from(int.from_bytes(data, "little")) if bits == "64" else None
        return data if pointed is None else pointed


def _put(address, kind, value):
    kind.from_address(address).value = value


def c_interface(fake):
    """A `cuGetProcAddress` whose functions call the fake driver's, as the launcher needs them."""
    word, integer, handles, kept = ctypes.c_uint64, ctypes.c_int32, [None], []
    name, text = (ctypes.create_string_buffer(x) for x in (b"CUDA_ERROR_ILLEGAL_ADDRESS", _TEXT))

    def low(value):
        return integer(value).value

    def call(function, *args):
        status, *results = getattr(fake, function)(*args)
        if status:
            raise _Failed(int(status))
        return results[0] if results else None

    def giving(kind, arguments=lambda: ()):
        return lambda function, out, *args: _put(out, kind, call(function, *arguments(*args)))

    def opening(arguments):
        def open_(function, out, *args):
            handles.append(call(function, *arguments(*args)))
            _put(out, word, len(handles) - 1)

        return open_

    def passing(arguments):
        return lambda function, *args: call(function, *arguments(*args))

    def config(address):
        *sizes, stream, attributes, count = struct.unpack("7IQQI", ctypes.string_at(address, 52))
        names = "gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes"
        found = types.SimpleNamespace(**dict(zip(names.split(), sizes, strict=True)))
        found.hStream, found.attrs = (
            stream,
            [real.CUlaunchAttribute(_ptr=attributes)] * count if count else [],
        )
        return found

    def cubin(address):
        for known in list(fake.sources):
            if (
                is_mapped(address, address + len(known))
                and ctypes.string_at(address, len(known)) == known
            ):
                return known

    def encode(
        function, out, element, rank, address, shape, strides, box, _, __, swizzle, l2, fill
    ):
        rank = low(rank)
        rows = [(word * rank).from_address(shape), (word * (rank - 1)).from_address(strides)]
        rows = [list(row) for row in (*rows, (integer * rank).from_address(box))]
        rest = (
            None,
            None,
            real.CUtensorMapSwizzle(low(swizzle)),
            real.CUtensorMapL2promotion(low(l2)),
        )
        data = call(
            function, real.CUtensorMapDataType(low(element)), rank, address, *rows, *rest, fill
        )
        assert out % 64 == 0
        ctypes.memmove(out, data, len(data))

    def capture(function, stream, status, number, *_):
        _put(number, word, found := call(function, stream))
        _put(status, integer, bool(found))

    def device_name(function, out, length, device):
        data = call(function, length, low(device))
        ctypes.memmove(out, data, len(data))

    def set_attribute(function, handle, key, value):
        call(function, handles[handle], real.CUfunction_attribute(low(key)), low(value))

    # Each with the number of its parameters.
    functions = {
        "cuInit": (1, passing(lambda flags: [0])),
        "cuGetErrorName": (2, lambda _, status, out: _put(out, word, ctypes.addressof(name))),
        "cuGetErrorString": (2, lambda _, status, out: _put(out, word, ctypes.addressof(text))),
        "cuDeviceGet": (2, giving(integer, lambda ordinal: [low(ordinal)])),
        "cuDeviceGetName": (3, device_name),
        "cuDeviceGetAttribute": (
            3,
            giving(integer, lambda key, device: (real.CUdevice_attribute(low(key)), low(device))),
        ),
        "cuDevicePrimaryCtxRetain": (2, giving(word, lambda device: [low(device)])),
        "cuCtxGetCurrent": (1, giving(word)),
        "cuCtxPushCurrent": (1, passing(lambda context: [context])),
        "cuCtxPopCurrent": (1, giving(word)),
        "cuModuleLoadData": (2, opening(lambda address: [cubin(address)])),
        "cuModuleGetFunction": (3, opening(lambda at, text: (handles[at], ctypes.string_at(text)))),
        "cuFuncSetAttribute": (3, set_attribute),
        "cuOccupancyMaxActiveClusters": (
            3,
            giving(integer, lambda at, given: (handles[at], config(given))),
        ),
        "cuOccupancyMaxActiveBlocksPerMultiprocessor": (4, giving(integer, lambda *all_: all_)),
        "cuTensorMapEncodeTiled": (12, encode),
        "cuLaunchKernelEx": (
            4,
            passing(lambda given, at, table, _: (config(given), handles[at], table, 0)),
        ),
        "cuMemAlloc": (2, giving(word, lambda size: [size])),
        "cuMemsetD8Async": (4, passing(lambda at, value, *rest: (at, value & 0xFF, *rest))),
        "cuMemPoolCreate": (2, lambda _, out, properties: _put(out, word, 1)),
        "cuMemPoolSetAttribute": (3, lambda *_: None),
        "cuMemAllocFromPoolAsync": (
            4,
            lambda _, out, size, *__: _put(out, word, call("cuMemAlloc", size)),
        ),
        "cuMemFreeAsync": (2, lambda _, address, stream: call("cuMemFree", address)),
        "cuStreamCreate": (2, giving(word, lambda flags: [flags])),
        "cuStreamDestroy": (1, passing(lambda stream: [stream])),
        "cuStreamSynchronize": (1, passing(lambda stream: [stream])),
        "cuStreamGetCaptureInfo": (7, capture),
        "cuThreadExchangeStreamCaptureMode": (1, passing(lambda mode: [mode])),
    }

    @ctypes.CFUNCTYPE(integer, ctypes.c_char_p, word, integer, word, word)
    def resolve(wanted, out, *_):
        count, function = functions[wanted.decode()]

        @ctypes.CFUNCTYPE(integer, *[word] * count)
        def entry(*args):
            try:
                function(wanted.decode(), *args)
            except _Failed as failure:
                return failure.args[0]
            except BaseException as error:  # It cannot pass through C.
                fake.faults.append(error)
                return int(real.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS)
            return 0

        kept.append(entry)
        _put(out, word, ctypes.cast(entry, ctypes.c_void_p).value)
        return 0

    return resolve


@contextmanager
def installed(monkeypatch):
    """The fake driver, for Python and for the launcher. What it objects to is raised at the end."""
    shared = types.SimpleNamespace(calls=[], streams=[], maps=[], memory={}, sources={})
    shared.failing, shared.retained, shared.captures = set(), set(), {}
    shared.attributes, shared.faults = [], []
    fake, usual = FakeDriver(shared), description._function

    def recorded(step):
        variant = step.variant
        fake.sources[variant.assembly.cubin] = variant.ptx, variant.machine.architecture
        return usual(step)

    monkeypatch.setattr(description, "_function", recorded)
    monkeypatch.setattr(driver, "api", lambda: fake)
    monkeypatch.setattr(driver, "absence", lambda: None)
    monkeypatch.setattr(driver, "devices", functools.cache(driver.devices.__wrapped__))
    for name in ("TILEWRIGHT_BACKEND", "TILEWRIGHT_TARGET"):
        monkeypatch.delenv(name, raising=False)
    if torch := sys.modules.get("torch"):  # It must not bring in the memory of a real GPU.
        for name in ("is_available", "is_initialized"):
            monkeypatch.setattr(torch.cuda, name, lambda: False)
    fake.resolve = c_interface(fake)
    _launcher.use_driver(ctypes.cast(fake.resolve, ctypes.c_void_p).value)
    try:
        yield fake
    finally:
        _launcher.use_driver(0)
    if fake.faults:
        raise fake.faults[0]


def cupy(fake_driver, monkeypatch):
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

        def reshape(self, *shape):
            moved = self.host.reshape(*shape)
            is_view = not moved.size or np.shares_memory(moved, self.host)
            return Array(moved, self.device.id) if is_view else asarray(moved)

        def swapaxes(self, *axes):
            return Array(self.host.swapaxes(*axes), self.device.id)

        def copy(self):
            return asarray(self.host)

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
