"""The codes with which calls fail. The driver and the runtime agree on the numbers."""

from __future__ import annotations

import enum

from tilewright.errors import LaunchError


class Code(enum.IntEnum):
    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_SYMBOL = 13
    INVALID_MEMCPY_DIRECTION = 21
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    NO_BINARY_FOR_GPU = 209
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    UNKNOWN = 999

    @property
    def driver_name(self) -> str:
        return f"CUDA_ERROR_{self.name}" if self else "CUDA_SUCCESS"

    @property
    def runtime_name(self) -> str:
        words = _RUNTIME_NAMES.get(self) or self.name.title().replace("_", "")
        return f"cudaError{words}" if self else "cudaSuccess"

    @property
    def text(self) -> str:
        return _TEXTS.get(self) or self.name.lower().replace("_", " ")


_RUNTIME_NAMES = {
    Code.OUT_OF_MEMORY: "MemoryAllocation",
    Code.INVALID_IMAGE: "InvalidKernelImage",
    Code.NO_BINARY_FOR_GPU: "NoKernelImageForDevice",
    Code.INVALID_HANDLE: "InvalidResourceHandle",
    Code.NOT_FOUND: "SymbolNotFound",
    Code.LAUNCH_FAILED: "LaunchFailure",
}
_TEXTS = {
    Code.SUCCESS: "no error",
    Code.INVALID_VALUE: "invalid argument",
    Code.LAUNCH_FAILED: "the kernel has an error: see the report of tilewright check",
    Code.NOT_SUPPORTED: "not simulated: see the report of tilewright check",
}


class Failure(LaunchError):
    """A call fails. With a `rule` it is a finding too, since many programs ignore the code."""

    def __init__(self, code: Code, problem: str = "", *, rule: str = "", help: str = "") -> None:
        super().__init__(problem or code.text)
        self.code, self.rule, self.help = code, rule, help


def invalid(problem: str, code: Code = Code.INVALID_VALUE, help: str = "") -> Failure:
    """The real driver would refuse the call too."""
    return Failure(code, problem, rule="invalid-call", help=help)


def unsupported(problem: str, code: Code = Code.NOT_SUPPORTED, help: str = "") -> Failure:
    return Failure(code, problem, rule="unsupported-call", help=help)
