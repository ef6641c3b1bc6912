"""The cache on disk. Whatever goes wrong with it costs a recompile and nothing more.

An entry is one file, named by the hash of all that went into it. It starts with a checksum of its
name and contents, and is renamed into place once whole, so no lock is needed. Its time of
modification is that of its last use.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from tilewright.errors import Error
from tilewright.runtime import permission

Kind = Literal["ptx", "cubin", "tuning"]

_ENTRY = re.compile(r"[0-9a-f]{64}\.(ptx|cubin|tuning)(\.[0-9a-f]+\.partial)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DEFAULT_LIMIT = "2G"
_LIMIT = re.compile(r"(\d{1,18}(?:\.\d*)?) *([KMGT]?)(?:i?B)?", re.IGNORECASE | re.ASCII)
_SLACK = 16
"""The folder is measured whenever a process has written one such part of its limit, and that much
room is made."""

_enabled = True
_room_bytes: dict[tuple[Path, int], int] = {}


def limit_bytes() -> int:
    text = os.environ.get("TILEWRIGHT_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    if not (found := _LIMIT.fullmatch(text)):
        raise Error(f"TILEWRIGHT_CACHE_LIMIT is {text!r}, and must be a size such as 500M or 8G")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2].upper() or " "))


def directory() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright")


def enable_cache() -> None:
    """Undoes `disable_cache`."""
    global _enabled
    _enabled = True


def disable_cache() -> None:
    """Stops this process from reading and writing the cache on disk."""
    global _enabled
    _enabled = False


def is_enabled() -> bool:
    return _enabled


def clear_cache() -> int:
    """Removes every entry, and no other file of the folder. Gives their number."""
    found = entries()
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)


def entries() -> list[Path]:
    return [path for path in directory().glob("*") if _ENTRY.fullmatch(path.name)]


def cached(kind: Kind, key: object, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, whose `repr` must say all that `make` depends on."""
    if (data := load(kind, key)) is None:
        permission.require()
        store(kind, key, data := make())
    return data


def load(kind: Kind, key: object) -> bytes | None:
    if not _enabled:
        return None
    path = _path(kind, key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    data = entry[_CHECKSUM_BYTES:]
    return data if entry[:_CHECKSUM_BYTES] == _checksum(path, data) else None


def store(kind: Kind, key: object, data: bytes) -> None:
    if not _enabled:
        return
    path, limit = _path(kind, key), limit_bytes()
    partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(path, data) + data)
        partial.replace(path)
    except OSError as error:
        logging.getLogger("tilewright").info("cannot write to the cache: %s", error)
        with suppress(OSError):
            partial.unlink()
    room = _room_bytes.get((path.parent, limit), 0) - len(data) - _CHECKSUM_BYTES
    if room < 0:
        room = limit // _SLACK
        _evict(limit - room)
    _room_bytes[path.parent, limit] = room


def _evict(kept_bytes: int) -> None:
    """Removes the entries that were used least recently."""
    found = []
    for path in entries():
        with suppress(OSError):  # Another process has just renamed or removed it.
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda each: each[0].st_mtime_ns, reverse=True):
        if (kept_bytes := kept_bytes - status.st_size) < 0:
            with suppress(OSError):
                path.unlink()


def _path(kind: Kind, key: object) -> Path:
    return directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.{kind}"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()
