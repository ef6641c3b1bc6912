"""The arguments of a PTX kernel, as the command line spells them."""

from __future__ import annotations

import contextlib
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import sim
from tilewright.cli.check_options import UsageError, sizes
from tilewright.errors import Error

_MAX_ARRAY_BYTES = 1 << 36
_MAX_NESTING = 16


def parse(words: Sequence[str]) -> list[object]:
    loaded: dict[Path, np.ndarray] = {}
    return [_argument(text, loaded) for text in words]


def save(values: Sequence[object], path: Path) -> None:
    # The file format has no bfloat16 or the like, which NumPy counts as user-defined.
    arrays: dict[str, Any] = {
        name: array.astype(np.float32) if array.dtype.isbuiltin == 2 else array
        for name, array in _arrays("arg", values)
    }
    np.savez(path, **arrays)


def _arrays(prefix: str, values: Sequence[object]) -> Iterator[tuple[str, np.ndarray]]:
    for index, value in enumerate(values):
        if isinstance(value, tuple):
            yield from _arrays(f"{prefix}{index}.", value)
        elif isinstance(value, sim.TensorMap | np.ndarray):
            yield f"{prefix}{index}", value.array if isinstance(value, sim.TensorMap) else value


def _map_options(text: str) -> tuple[dict[str, Any], str]:
    """Takes each `keyword=value:` from before a map's array."""

    def integers(value: str) -> list[int]:
        return [int(part) for part in value.split("x")]

    readers: dict[str, Callable[[str], object]] = {
        "atom": int,
        "element": str,
        "element_strides": integers,
        "interleave": int,
        "fill_nan": int,
        "corners": lambda value: [integers(corner) for corner in value.split("/")],
    }
    options = {}
    while match := re.match(r"(\w+)=([^:]*):", text):
        if match[1] not in readers:
            raise ValueError(f"a map has no {match[1]}; it has {', '.join(readers)}")
        options[match[1]], text = readers[match[1]](match[2]), text[match.end() :]
    return options, text


def _argument(text: str, loaded: dict[Path, np.ndarray]) -> object:
    try:
        match text.split(":", 3):
            case [first, *_] if first.startswith("{"):
                return _struct(text, loaded)
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["map", box, swizzle, array]:
                options, array = _map_options(array)
                return sim.TensorMap(_array(array, loaded), sizes(box), int(swizzle), **options)
            case [first, *_] if first == "zeros" or text.endswith(".npy"):
                return _array(text, loaded)
            case [name, number]:
                dtype, value = _dtype(name), _number(number)
                if dtype.kind in "iu" and isinstance(value, float):
                    raise ValueError(f"{number} is not an integer")
                return dtype.type(value)
            case _:
                return _number(text)
    except (ValueError, TypeError, OverflowError, MemoryError, ArgumentTypeError, Error) as error:
        raise UsageError(f"cannot read the argument {text[:200]!r}: {error}") from None


def _struct(text: str, loaded: dict[Path, np.ndarray]) -> object:
    opened: list[list[object]] = [[]]
    for word in map(str.strip, re.findall(r"[{}]|[^{},]+", text)):
        if word == "{" and len(opened) <= _MAX_NESTING:
            opened.append([])
        elif word == "{":
            raise ValueError(f"structs may nest {_MAX_NESTING} deep")
        elif word == "}" and opened[1:]:
            fields = tuple(opened.pop())
            opened[-1].append(fields)
        elif word:
            opened[-1].append(_argument(word, loaded))
    if opened[1:] or len(opened[0]) != 1:
        raise ValueError("a struct is one word, so quote it: '{FIELD, FIELD}'")
    return opened[0][0]


def _array(text: str, loaded: dict[Path, np.ndarray]) -> np.ndarray:
    """A file that is named twice gives the same array twice."""
    if text.endswith(".npy"):
        path = Path(text).resolve()
        if path not in loaded:
            stored = np.lib.format.open_memmap(path, "r")
            loaded[path] = _allocate(stored.shape, stored.dtype.newbyteorder("="))
            loaded[path][...] = stored
        return loaded[path]
    match text.split(":"):
        case ["zeros", shape, name]:
            return _allocate(sizes(shape), _dtype(name))
    raise ValueError("expected a .npy file or zeros:SHAPE:TYPE")


def _dtype(name: str) -> np.dtype[Any]:
    if not name.isidentifier() or np.dtype(name).kind in "OSUMm":
        raise ValueError(f"{name!r} is not a type of number, such as float32 or bfloat16")
    return np.dtype(name)


def _number(text: str) -> int | float:
    with contextlib.suppress(ValueError):
        return int(text, 0 if "x" in text.lower() else 10)
    with contextlib.suppress(ValueError):
        return float(text)
    raise ValueError("expected a .npy file, zeros:SHAPE:TYPE, map:BOX:SWIZZLE:ARRAY or a number")


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """A zeroed array, aligned as the driver aligns its allocations."""
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or size > _MAX_ARRAY_BYTES:
        raise ValueError(f"an array must have from 0 to {_MAX_ARRAY_BYTES:,} bytes")
    storage = np.zeros(size + 256, np.uint8)
    return storage[-storage.ctypes.data % 256 :][:size].view(dtype).reshape(shape)
