"""How `tilewright check` and the processes that it starts talk: through files in one folder.

The command leaves its policy there. Each process appends to a file of its own as things happen, so
what it found outlives a crash, and no test runner can capture it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import struct
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.sim.machine.shape import Dims
from tilewright.sim.report import Finding, Launch, Report
from tilewright.sim.waivers import Waivers

_FOLDER = "TILEWRIGHT_CHECK_FOLDER"
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Policy:
    """What the command asks of every launch. `options` replace those of `run`."""

    blocks: Sequence[Dims] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    waivers: Waivers = field(default_factory=Waivers)
    keeps_going: bool = False


# A launch so far, a finding of it, its report at last, or word of an uncaught exception.
Message = Launch | Finding | Report | str


def policy() -> Policy | None:
    """That of the command which started this process, if one did."""
    folder = os.environ.get(_FOLDER)
    return _read_policy(folder) if folder else None


@functools.cache
def _read_policy(folder: str) -> Policy | None:
    try:
        found: Policy = pickle.loads(Path(folder, "policy").read_bytes())
    except FileNotFoundError:  # A process may outlive the command.
        return None
    return found


def send(message: Message, launch_id: str = "") -> None:
    if folder := os.environ.get(_FOLDER):
        data = pickle.dumps((time.monotonic_ns(), launch_id, message))
        path = Path(folder, f"{os.getpid()}.spool")
        with contextlib.suppress(FileNotFoundError), path.open("ab", buffering=0) as file:
            file.write(_LENGTH.pack(len(data)) + data)


def leave_note(test: str, topic: str, text: str) -> None:
    """For pytest, which may run in another process than the launch does."""
    with contextlib.suppress(FileNotFoundError):
        _note_path(test, topic).write_text(text, "utf-8")


def take_note(test: str, topic: str) -> str:
    try:
        text = (path := _note_path(test, topic)).read_text("utf-8")
    except FileNotFoundError:
        return ""
    path.unlink()
    return text


def _note_path(test: str, topic: str) -> Path:
    name = hashlib.sha256(test.encode(errors="replace")).hexdigest()
    return Path(os.environ[_FOLDER], f"{name}.{topic}")


class Spool:
    """The command's end."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._offsets = folder, dict[Path, int]()
        self._found: dict[str, list[Finding]] = {}
        self.running: dict[str, Launch] = {}
        self.reports: list[Report] = []
        self.failures: list[str] = []

    def receive(self) -> None:
        """Takes in what has been sent since the last call."""
        sent = [each for path in self._folder.glob("*.spool") for each in self._read(path)]
        for _, launch_id, message in sorted(sent, key=lambda each: each[0]):
            match message:
                case Launch():
                    self.running[launch_id] = message
                case Finding():
                    self._found.setdefault(launch_id, []).append(message)
                case Report():
                    self.running.pop(launch_id, None)
                    self._found.pop(launch_id, None)
                    self.reports.append(message)
                case _:
                    self.failures.append(message)

    def unfinished(self) -> Iterator[tuple[Launch, list[Finding]]]:
        return ((each, self._found.get(key, [])) for key, each in self.running.items())

    def _read(self, path: Path) -> Iterator[tuple[int, str, Message]]:
        with path.open("rb") as file:
            file.seek(self._offsets.get(path, 0))
            while len(head := file.read(_LENGTH.size)) == _LENGTH.size:
                (size,) = _LENGTH.unpack(head)
                if len(data := file.read(size)) < size:
                    return
                self._offsets[path] = file.tell()
                yield pickle.loads(data)


@contextlib.contextmanager
def opened(asked: Policy) -> Iterator[Spool]:
    """Meanwhile, this process and those that it starts follow the policy and send their reports."""
    outer = os.environ.get(_FOLDER)
    with tempfile.TemporaryDirectory(prefix="tilewright-", ignore_cleanup_errors=True) as folder:
        Path(folder, "policy").write_bytes(pickle.dumps(asked))
        os.environ[_FOLDER] = folder
        try:
            yield Spool(Path(folder))
        finally:
            del os.environ[_FOLDER]
            os.environ.update({_FOLDER: outer} if outer else {})
