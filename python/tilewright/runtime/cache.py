"""The cache on disk. Whatever goes wrong with it costs a recompile and nothing more.

An entry is one file, named by the hash of all that went into it. It starts with a checksum of its
name and contents, and is renamed into place once whole, so no lock is needed.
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

Kind = Literal["ptx", "cubin", "tuning"]

_ENTRY = re.compile(r"[0-9a-f]{64}\.(ptx|cubin|tuning)(\.[0-9a-f]+\.partial)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_enabled = True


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
    data = entry[_CHECKSUM_BYTES:]
    return data if entry[:_CHECKSUM_BYTES] == _checksum(path, data) else None


def store(kind: Kind, key: object, data: bytes) -> None:
    if not _enabled:
        return
    path = _path(kind, key)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(path, data) + data)
        partial.replace(path)
    except OSError as error:
        logging.getLogger("tilewright").info("cannot write to the cache: %s", error)
        with suppress(OSError):
            partial.unlink()


def _path(kind: Kind, key: object) -> Path:
    return directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.{kind}"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()
