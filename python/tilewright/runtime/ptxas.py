"""Assembles PTX, and reads what `ptxas` says about it."""

from __future__ import annotations

import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import CompileError
from tilewright.runtime import cache

_KERNEL = re.compile(r"\.entry\s")
_ENTRY = re.compile(r"Compiling entry function '([^']+)'")
_NOTE = re.compile(r"^ptxas (?:warning *: (.*)|info *: (.*\(C75\d\d\).*))", re.MULTILINE)


@dataclass(frozen=True)
class Resources:
    """What a block of a kernel takes."""

    registers: int
    """For each thread at launch, before any `setmaxnreg`."""
    spill_bytes: int
    """Stored and loaded by each thread for lack of registers."""
    local_bytes: int
    """Each thread's stack, spills included."""
    shared_bytes: int
    notes: tuple[str, ...]
    """Warnings, and the notes that `ptxas` serialised `wgmma` or ignored `setmaxnreg`."""


@dataclass(frozen=True)
class Assembly:
    cubin: bytes
    log: str

    def resources(self, symbol: str, dynamic_shared_bytes: int) -> Resources:
        _, *parts = _ENTRY.split(self.log)
        sections = dict(zip(parts[::2], parts[1::2], strict=True))

        def number(unit: str) -> int:
            found = re.search(rf"(\d+) {unit}", sections[symbol])
            return int(found[1]) if found else 0

        others = [f"'{name}'" for name in sections if name != symbol]
        notes = (warning or note for warning, note in _NOTE.findall(self.log))
        return Resources(
            number("registers"),
            number("bytes spill stores") + number("bytes spill loads"),
            number("bytes stack frame"),
            number("bytes smem") + dynamic_shared_bytes,
            tuple(note for note in notes if not any(name in note for name in others)),
        )


@functools.cache
def executable() -> Path:
    """That of the `nvidia-cuda-nvcc` wheel, else the one on PATH."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    wheels = (shutil.which("ptxas", path=Path(root, "cu13", "bin")) for root in roots or ())
    found = next(filter(None, wheels), None) or shutil.which("ptxas")
    if not found:
        raise CompileError("ptxas was not found; install nvidia-cuda-nvcc, or put it on PATH")
    return Path(found).resolve()


def identity() -> tuple[str, int, int]:
    """Changes whenever `ptxas` does, and takes no time to find."""
    status = executable().stat()
    return str(executable()), status.st_size, status.st_mtime_ns


def version() -> str:
    text = subprocess.run([executable(), "--version"], capture_output=True, text=True).stdout
    return text.partition(", V")[2].partition("\n")[0]


def assemble(ptx: str, architecture: str, flags: Sequence[str] = ()) -> Assembly:
    command = [f"--gpu-name={architecture}", "--verbose", "--generate-line-info", *flags]
    if (kernels := len(_KERNEL.findall(ptx))) > 1:
        command.append(f"--split-compile={kernels}")  # A thread for each, and the same code.
    entry = cache.cached("cubin", (ptx, command, identity()), lambda: _run(ptx, command))
    log, _, cubin = entry.partition(b"\0")
    return Assembly(cubin, log.decode())


def _run(ptx: str, flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [str(executable()), *flags, "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode:
            raise CompileError(_refusal(done.stdout.decode(errors="replace"), ptx))
        return done.stdout + b"\0" + Path(folder, "kernel.cubin").read_bytes()


def _refusal(log: str, ptx: str) -> str:
    lines, report = ptx.split("\n"), ["ptxas refused the kernel:"]
    for message in log.splitlines():
        report.append(f"  {message}")
        if found := re.search(r"kernel\.ptx, line (\d+)", message):
            report += [f"    {line.strip()}" for line in lines[int(found[1]) - 1 :][:1]]
    return "\n".join(report)
