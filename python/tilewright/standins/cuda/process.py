"""The program that makes the calls, and its memory. standin/Forward.cpp has the other end."""

from __future__ import annotations

import ctypes
import mmap
import os
import socket
import struct
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.sim.ptx.types import Array
from tilewright.standins.cuda.errors import Code, Failure

CALL = struct.Struct("80s3Q16Q")
"""The name, the thread, the address and number of the registrations, and the arguments."""
_REQUEST = struct.Struct("5Q")
_RETURN, _READ, _WRITE, _INVOKE, _MAP, _UNMAP = range(6)


class Process(ABC):
    folder: Path
    """Its working directory, wherever that is at the time."""

    @abstractmethod
    def read(self, address: int, size_bytes: int) -> Array: ...

    @abstractmethod
    def write(self, address: int, data: Array) -> None: ...

    @abstractmethod
    def invoke(self, function: int, *words: int) -> None:
        """Calls a function of the program, with three arguments."""

    @abstractmethod
    def map(self, size_bytes: int) -> int:
        """New zeroed pages, or 0 if there are none."""

    @abstractmethod
    def unmap(self, address: int, size_bytes: int) -> None: ...

    def get(self, address: int, layout: str) -> tuple[Any, ...]:
        """Layouts are those of `struct`."""
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)).data)

    def put(self, address: int, layout: str, *values: object) -> None:
        self.write(address, np.frombuffer(struct.pack(layout, *values), np.uint8))

    def put_optional(self, address: int, layout: str, *values: object) -> None:
        if address:
            self.put(address, layout, *values)

    def string(self, address: int) -> bytes:
        pieces: list[bytes] = []
        while not pieces or b"\0" not in pieces[-1]:
            # The next page may not exist.
            pieces.append(self.read(address, mmap.PAGESIZE - address % mmap.PAGESIZE).tobytes())
            address += len(pieces[-1])
        return b"".join(pieces).partition(b"\0")[0]


def _unmapped(address: int, size_bytes: int) -> Failure:
    problem = f"the {size_bytes:,} bytes at {address:#x} are not host memory"
    return Failure(Code.INVALID_VALUE, problem, rule="invalid-call" if address else "")


class Local(Process):
    """This process."""

    def __init__(self) -> None:
        self.folder = Path()
        self._pages: dict[int, mmap.mmap] = {}
        self._sync = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 2, ctypes.c_int)(
            ("msync", ctypes.CDLL(None))
        )

    def read(self, address: int, size_bytes: int) -> Array:
        """A view, where the other kind of process gives a copy."""
        offset = address % mmap.PAGESIZE
        if size_bytes >> 62 or self._sync(address - offset, size_bytes + offset, 0):
            raise _unmapped(address, size_bytes)
        data = (ctypes.c_uint8 * size_bytes).from_address(address)
        return np.frombuffer(memoryview(data), np.uint8)

    def write(self, address: int, data: Array) -> None:
        self.read(address, len(data))[:] = data

    def invoke(self, function: int, *words: int) -> None:
        ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 3)(function)(*words)

    def map(self, size_bytes: int) -> int:
        pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        address: int = np.frombuffer(pages, np.uint8).ctypes.data
        self._pages[address] = pages
        return address

    def unmap(self, address: int, size_bytes: int) -> None:
        del self._pages[address]


class Remote(Process):
    """The process at the other end of a socket, which serves requests while it waits in a call."""

    def __init__(self, connection: socket.socket, process_id: int) -> None:
        self._socket, self.folder = connection, Path(f"/proc/{process_id}/cwd")
        self._server = os.getpid()

    def next_call(self) -> bytes:
        return self._receive(CALL.size).tobytes()

    def finish_call(self, result: int) -> None:
        self._socket.sendall(_REQUEST.pack(_RETURN, result, 0, 0, 0))

    def read(self, address: int, size_bytes: int) -> Array:
        if not self._ask(_READ, address, size_bytes):
            raise _unmapped(address, size_bytes)
        return self._receive(size_bytes)

    def write(self, address: int, data: Array) -> None:
        if not self._ask(_WRITE, address, len(data)):
            raise _unmapped(address, len(data))
        self._socket.sendall(np.ascontiguousarray(data).data)

    def invoke(self, function: int, *words: int) -> None:
        self._ask(_INVOKE, function, *words)

    def map(self, size_bytes: int) -> int:
        return self._ask(_MAP, size_bytes)

    def unmap(self, address: int, size_bytes: int) -> None:
        self._ask(_UNMAP, address, size_bytes)

    def _ask(self, *words: int) -> int:
        if os.getpid() != self._server:  # The launch then does this worker's blocks itself.
            raise ConnectionError("a forked worker cannot share the socket")
        self._socket.sendall(_REQUEST.pack(*(*words, 0, 0, 0)[:5]))
        return int(self._receive(8).view(np.uint64)[0])

    def _receive(self, size_bytes: int) -> Array:
        data, done = np.empty(size_bytes, np.uint8), 0
        while done < size_bytes:
            if not (count := self._socket.recv_into(data[done:].data)):
                raise ConnectionError("the program has ended")
            done += count
        return data
