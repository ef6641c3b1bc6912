"""Reads and writes the files of `tilewright check`."""

from __future__ import annotations

import codecs
import json
import os
from pathlib import Path

from tilewright.cli.check_options import UsageError

_MAX_BYTES = 64 << 20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} has more than {_MAX_BYTES >> 20} MiB")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8 text") from None


def check_writable(path: Path) -> None:
    """Refuses now what would otherwise fail after a long run."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    folder = path.resolve().parent
    if not _is_device(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"cannot write {path}: {path.parent} is no folder that can be written")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {path}: {error.strerror}") from None


def write_json(path: Path, data: object) -> None:
    """A reader sees the old file or the new one, and never a part."""
    text = json.dumps(data, indent=2) + "\n"
    if _is_device(path):
        path.write_text(text)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_device(path: Path) -> bool:
    return path.exists() and not path.is_file()
