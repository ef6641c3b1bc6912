"""Answers the calls that the library forwards."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import socket
import sys
import threading
import traceback

from tilewright.errors import Error
from tilewright.sim import recorder
from tilewright.sim.report import Finding, Report
from tilewright.sim.review import Review
from tilewright.standins.cuda import copies, device, launches, modules, streams, tensor_maps
from tilewright.standins.cuda.errors import Code, Failure, unsupported
from tilewright.standins.cuda.heap import Heap, Mirrors
from tilewright.standins.cuda.process import CALL, Local, Remote
from tilewright.standins.cuda.session import Session, api, arguments, find
from tilewright.standins.memory import MEMORY

# Importing them fills the table of functions.
_PARTS = (copies, device, launches, modules, streams, tensor_maps)
_SOCKET = 3
# What every copy of the runtime asks the driver for when it starts.
_RUNTIME_TABLE = bytes.fromhex("6bd5fb6c5bf4e74a8987d93912fd9df9")
_turns = threading.RLock()


def serve(program: int) -> None:
    """Until the program at the other end of the socket ends."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A pipe of the program's would never end while this process held it.
    os.closerange(_SOCKET + 1, os.sysconf("SC_OPEN_MAX"))
    process = Remote(socket.socket(fileno=_SOCKET), program)
    session = Session(process, Heap(process, Mirrors(process)))
    with contextlib.suppress(ConnectionError):
        while True:
            result = answer(session, process.next_call())
            sys.stdout.flush()
            process.finish_call(result)


@functools.cache
def local_session() -> Session:
    process = Local()
    return Session(process, Heap(process, MEMORY))


def answer_here(call: int) -> int:
    with _turns:
        return answer(local_session(), ctypes.string_at(call, CALL.size))


def answer(session: Session, call: bytes) -> int:
    padded, session.thread, registrations, count, *words = CALL.unpack(call)
    name = padded.rstrip(b"\0").decode()
    try:
        modules.take_registrations(session, registrations, count)
        if (function := find(name)) is None:
            raise unsupported("this function is not simulated")
        return function(session, *arguments(function, words)) or 0
    except ConnectionError:
        raise
    except Exception as error:
        failure = _as_failure(error)
        session.pending[threading.get_ident()] = failure.__cause__ or failure
    if failure.rule:
        finding = Finding.of(failure.rule, f"{name.lstrip('_')}: {failure}", help=failure.help)
        recorder.publish(Report.of([Review(name)(finding)]))
    if name.startswith(("cuda", "__cuda")):
        session.last_errors[session.thread] = failure.code
    return failure.code


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    problem = str(error) if isinstance(error, Error) else traceback.format_exc().rstrip()
    return unsupported(problem, Code.UNKNOWN)


@api("cudaGetLastError")
def _take_error(session: Session) -> int:
    return session.last_errors.pop(session.thread, Code.SUCCESS)


@api("cudaPeekAtLastError")
def _peek_error(session: Session) -> int:
    return session.last_errors.get(session.thread, Code.SUCCESS)


@api("cuGetExportTable", "cudaGetExportTable")
def _export_table(session: Session, out: int, key: int) -> None:
    if session.process.read(key, len(_RUNTIME_TABLE)).tobytes() != _RUNTIME_TABLE:
        raise Failure(Code.NOT_SUPPORTED)  # Compilers ask for a cache, and do without.
    raise unsupported(
        "the program uses the driver's private interface, as NVIDIA's closed libraries do, and "
        "as does a static CUDA runtime whose symbols were stripped",
        help="do not strip the program, or link it with `nvcc -cudart shared`; "
        "calls of cuBLAS, cuDNN and the like cannot be checked",
    )
