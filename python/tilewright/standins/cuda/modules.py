"""Modules and libraries, which are the same here, and the kernels and variables in them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.sim.allocations import Allocation
from tilewright.sim.program import Program, load
from tilewright.sim.report import plain_name
from tilewright.sim.variables import Variables
from tilewright.standins.cuda import images
from tilewright.standins.cuda.errors import Code, Failure, invalid, unsupported
from tilewright.standins.cuda.heap import Block, Heap
from tilewright.standins.cuda.session import Int, Session, answers, api

# The kinds of Registration in standin/Standin.h.
_BINARY, _UNLOAD, _FUNCTION, _VARIABLE, _MANAGED_VARIABLE = range(5)
_LAZY_LOADING = 2

answers("cuModuleGetLoadingMode", "i", _LAZY_LOADING)


class Unit(Variables):
    """The PTX of one translation unit, with its variables in the program's heap."""

    def __init__(self, ptx: str, heap: Heap) -> None:
        super().__init__(ptx, heap.table)
        self._heap = heap
        self.managed = re.findall(r"\.attribute\s*\(\s*\.managed\s*\)[^;=]*?([\w$]+)\s*[\[;=]", ptx)

    def place(self, name: str, size_bytes: int, align_bytes: int) -> Allocation:
        if re.search(rf"\.extern\s+\.(global|const)\b[^;]*\s{re.escape(name)}\s*[\[;]", self.ptx):
            raise unsupported(f"the variable {name} is defined in another translation unit")
        if name in self.managed:
            block = self._heap.on_host(size_bytes, plain_name(name), "managed")
        else:
            block = self._heap.on_device(size_bytes, plain_name(name), is_written=True)
        block.is_variable = True
        return block


class Module:
    """Nothing of it is decompressed or parsed until it is used."""

    def __init__(self, session: Session, read: Callable[[], list[list[images.Entry]]]) -> None:
        self._session, self.read = session, functools.cache(read)
        self.handle = session.new_handle(self)
        self.host_addresses: list[int] = []
        # For each managed variable, where the host keeps its pointer to it, and its name.
        self.managed: list[tuple[int, int]] = []
        self._units: dict[str, Unit] = {}
        self._kernels: dict[str, Kernel] = {}

    @functools.cached_property
    def texts(self) -> list[str]:
        """Of several linked units, some are NVIDIA's own and have no PTX."""
        chosen, failures = [], []
        for unit in self.read() or [[]]:
            try:
                chosen.append(images.choose(unit, self._session.card.capability).text)
            except Failure as failure:
                failures.append(failure)
        if not chosen:
            raise failures[0]
        return chosen

    @functools.cached_property
    def entries(self) -> dict[str, str]:
        """The PTX that holds each kernel."""
        pattern = re.compile(r"^(?!\s*(?://|\.extern)).*?\.entry\s+([\w$%]+)", re.MULTILINE)
        return {name: text for text in self.texts for name in pattern.findall(text)}

    def unit(self, text: str) -> Unit:
        if text not in self._units:
            self._units[text] = Unit(text, self._session.heap)
            self._show_managed(self._units[text])
        return self._units[text]

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            if name not in self.entries:
                raise Failure(Code.NOT_FOUND, f"the module has no kernel named {name}")
            kernel = self._kernels[name] = Kernel(self, name, self.unit(self.entries[name]))
            kernel.handle = self._session.new_handle(kernel)
        return self._kernels[name]

    def variable(self, name: str) -> Allocation:
        declared = rf"^(?!\s*\.extern).*\.(global|const)\s[^;]*\s{re.escape(name)}\s*[\[;=]"
        for text in self.texts:
            is_here = len(self.texts) == 1 or re.search(declared, text, re.MULTILINE)
            if is_here and name in self.unit(text):
                return self.unit(text)[name]
        raise Failure(Code.NOT_FOUND, f"the module has no variable named {name}")

    def reset_variables(self) -> None:
        for unit in self._units.values():
            unit.reset()
            self._show_managed(unit)

    def _show_managed(self, unit: Unit) -> None:
        for name in unit.managed:
            self._session.process.write(unit[name].address, unit[name].bytes)

    def unload(self) -> None:
        session, kernels = self._session, self._kernels.values()
        for handle in (self.handle, *self.host_addresses, *(each.handle for each in kernels)):
            session.objects.pop(handle, None)
        for unit in self._units.values():
            for _, block in unit.in_use():
                if isinstance(block, Block) and block.address in session.heap.blocks:
                    session.heap.free(block)


@dataclass(eq=False)
class Kernel:
    module: Module
    name: str
    unit: Unit
    handle: int = 0
    # What the program has set, by CUfunction_attribute.
    attributes: dict[int, int] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return plain_name(self.name)

    @functools.cached_property
    def architecture(self) -> int:
        return images.entries(self.unit.ptx.encode())[0].architecture

    @functools.cached_property
    def program(self) -> Program:
        return load(self.unit.ptx, self.name, self.unit)


@dataclass(frozen=True)
class _Registered:
    """A host address that stands for a kernel or a variable, and the address of its name."""

    module: Module
    name: int
    is_kernel: bool


def take_registrations(session: Session, address: int, count: int) -> None:
    """Reads those that the library has kept since the last call."""
    if (seen := session.registrations_seen) >= count:
        return
    session.registrations_seen = count
    words = session.process.get(address + 32 * seen, f"{4 * (count - seen)}Q")
    for at in range(0, len(words), 4):
        kind, binary, host, name = words[at : at + 4]
        if kind == _BINARY:
            read = functools.partial(images.read, session.process, binary)
            session.binaries[binary] = Module(session, read)
        elif (module := session.binaries.get(binary)) is None:
            continue
        elif kind == _UNLOAD:
            session.binaries.pop(binary).unload()
        elif kind == _MANAGED_VARIABLE:
            module.managed.append((host, name))
        else:
            session.objects[host] = _Registered(module, name, kind == _FUNCTION)
            module.host_addresses.append(host)


def _text(session: Session, address: int) -> str:
    return session.process.string(address).decode(errors="replace")


def kernel_at(session: Session, handle: int) -> Kernel:
    found = session.objects.get(handle)
    if isinstance(found, _Registered) and found.is_kernel:
        name = _text(session, found.name)
        try:
            session.objects[handle] = found.module.kernel(name)
        except Failure as error:
            raise unsupported(f"{plain_name(name)}: {error}", error.code, error.help) from None
    return session.the(Kernel, handle)


def variable_at(session: Session, symbol: int) -> Allocation:
    found = session.objects.get(symbol)
    if isinstance(found, _Registered) and not found.is_kernel:
        return found.module.variable(_text(session, found.name))
    # The host knows a managed variable by its own address.
    block = session.heap.blocks.get(symbol)
    if block is None or block.kind != "managed":
        raise invalid(f"{symbol:#x} is no __device__ or __constant__ variable", Code.INVALID_SYMBOL)
    return block


@api("__cudaInitModule")
def _point_to_managed(session: Session, binary: int) -> int:
    module = session.binaries[binary]
    for pointer, name in module.managed:
        session.process.put(pointer, "P", module.variable(_text(session, name)).address)
    return True


@api("__cudaGetKernel")
def _same_handle(session: Session, out: int, function: int) -> None:
    """nvcc's code ignores a failure here, so the launch is left to find it."""
    session.process.put(out, "P", function)


@api("cudaGetKernel", "cudaGetFuncBySymbol", "cuKernelGetFunction")
def _handle(session: Session, out: int, function: int) -> None:
    session.process.put(out, "P", kernel_at(session, function).handle)


@api("cuModuleLoadData", "cuModuleLoadDataEx", "cuModuleLoadFatBinary")
@api("cuLibraryLoadData", "cudaLibraryLoadData")
def _load(session: Session, out: int, image: int) -> None:
    units = images.read(session.process, image)
    session.process.put(out, "P", Module(session, lambda: units).handle)


@api("cuModuleLoad", "cuLibraryLoadFromFile", "cudaLibraryLoadFromFile")
def _load_file(session: Session, out: int, name: int) -> None:
    path = session.process.folder / os.fsdecode(session.process.string(name))
    if not path.is_file():
        raise Failure(Code.FILE_NOT_FOUND)
    unit = images.entries(path.read_bytes())
    session.process.put(out, "P", Module(session, lambda: [unit]).handle)


@api("cuModuleUnload", "cuLibraryUnload", "cudaLibraryUnload")
def _unload(session: Session, module: int) -> None:
    session.the(Module, module).unload()


@api("cuLibraryGetModule")
def _module_of_library(session: Session, out: int, library: int) -> None:
    session.process.put(out, "P", session.the(Module, library).handle)


@api("cuFuncGetModule", "cuKernelGetLibrary")
def _module_of_kernel(session: Session, out: int, kernel: int) -> None:
    session.process.put(out, "P", kernel_at(session, kernel).module.handle)


@api("cuModuleGetFunction", "cuLibraryGetKernel", "cudaLibraryGetKernel")
def _get_kernel(session: Session, out: int, module: int, name: int) -> None:
    session.process.put(out, "P", session.the(Module, module).kernel(_text(session, name)).handle)


@api("cuModuleGetFunctionCount", "cuLibraryGetKernelCount", "cudaLibraryGetKernelCount")
def _count_kernels(session: Session, out: int, module: int) -> None:
    session.process.put(out, "i", len(session.the(Module, module).entries))


@api("cuModuleEnumerateFunctions", "cuLibraryEnumerateKernels", "cudaLibraryEnumerateKernels")
def _list_kernels(session: Session, out: int, count: Int, handle: int) -> None:
    module = session.the(Module, handle)
    handles = [module.kernel(name).handle for name in list(module.entries)[:count]]
    session.process.put(out, f"{len(handles)}P", *handles)


@api("cudaFuncGetName", "cuFuncGetName", "cuKernelGetName")
def _name(session: Session, out: int, kernel: int) -> None:
    session.process.put(out, "P", session.string(kernel_at(session, kernel).name))


@api("cuModuleGetGlobal", "cuLibraryGetGlobal", "cudaLibraryGetGlobal")
@api("cuLibraryGetManaged", "cudaLibraryGetManaged")
def _get_variable(session: Session, out: int, size: int, module: int, name: int) -> None:
    variable = session.the(Module, module).variable(_text(session, name))
    session.process.put_optional(out, "P", variable.address)
    session.process.put_optional(size, "N", len(variable.bytes))


@api("cudaGetSymbolAddress")
def _symbol_address(session: Session, out: int, symbol: int) -> None:
    session.process.put(out, "P", variable_at(session, symbol).address)


@api("cudaGetSymbolSize")
def _symbol_size(session: Session, out: int, symbol: int) -> None:
    session.process.put(out, "N", len(variable_at(session, symbol).bytes))
