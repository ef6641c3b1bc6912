"""What is known of the libraries, whose code is not looked into."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import gc
import io
import os
import re
import sys
import time
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

_OURS = frozenset(("tilewright", "tilewright_ir", "tilewright_passes", "mlir", "tilelang"))
_NUMERIC = frozenset(("numpy", "ml_dtypes", "scipy", "torch", "jax", "jaxlib", "cupy", "triton"))
_LIBRARIES = _OURS | _NUMERIC | sys.stdlib_module_names - {"__main__"}
_STANDARD_FOLDER = os.path.dirname(os.__file__)

# fmt: off
_PURE = frozenset((
    "abc", "array", "ast", "bisect", "builtins", "cmath", "collections", "collections_abc",
    "contextlib", "copy", "dataclasses", "decimal", "enum", "fractions", "functools", "hashlib",
    "heapq", "inspect", "itertools", "json", "logging", "math", "numbers", "operator", "pprint",
    "re", "statistics", "string", "struct", "textwrap", "traceback",
    "types", "typing", "warnings", "weakref", "base64", "binascii", "difflib", "fnmatch",
    "graphlib", "keyword", "platform", "shlex", "sitebuiltins", "sysconfig", "unicodedata", "zlib",
))
"""The standard modules whose functions give what their arguments, or the machine, decide."""
_PURE_FUNCTIONS = (
    os.path.basename, os.path.dirname, os.path.join, os.path.split, os.path.splitext,
    os.path.normpath, os.path.isabs, os.path.commonpath, os.path.commonprefix, os.fspath,
    os.fsencode, os.fsdecode, os.cpu_count, os.uname, os.strerror, os.abort, os._exit, sys.exit,
    sys.intern, sys.getsizeof, sys.exc_info, ctypes.sizeof, time.sleep, gc.collect,
)
_OUTSIDE = frozenset((
    "asyncio", "concurrent", "multiprocessing", "socket", "subprocess", "tempfile", "codecs",
))
"""The modules whose objects stand for something that Python does not hold."""
_REFLECTIVE = frozenset((
    "getattr", "hasattr", "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller",
    "asdict", "astuple", "fields", "replace", "getmembers", "__getattribute__", "__setattr__",
))
_ARRAY_QUERIES = frozenset((
    "size", "stride", "dim", "numel", "element_size", "is_contiguous", "is_floating_point",
))
# fmt: on
_IMPURE_BUILTINS = ("open", "input", "eval", "exec", "globals", "__import__")
_DRAWS = re.compile(r"rand|secrets|uuid|bernoulli|multinomial|poisson|^torch\.normal$")
_LOADS = re.compile(
    r"\.(load|loadtxt|genfromtxt|fromfile|from_file|memmap|mem_get_info|\w*memory_(all|res)\w+)$"
)
_SETTINGS = re.compile(
    r"torch(\._C|\.distributed[.\w]*)?\.(get|is|are)_"
    r"(?!(tensor|storage|floating_point|complex|signed|conj|neg|same_size|nonzero|device)$)\w+$"
    r"|torch\.backends\.\w+\.(\w+_(enabled|allowed)|get_\w+)$"
)
_TYPES = re.compile(r"\.(Tensor|Parameter|Module|Size|dtype|device|is_\w+)$")
_GETTERS = re.compile(
    r"(is|has)[_a-z]|get(?!_nowait|randbits)\w"
    r"|(qsize|empty|full|done|result|tell|(hex)?digest|(un)?pack|initial_seed|copy|__len__)$"
)
_TAKERS = re.compile(r"sample|rvs|read|recv|next|acquire")
CACHED = type(functools.cache(len))


def home(value: Any) -> str:
    """The module that defines a function or a class, or else the value's class.

    What `make_dataclass` or `exec` made claims a standard module, and counts as the author's.
    """
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return str(vars(value).get("__name__"))
    if kind is types.FunctionType:
        name = str(value.__globals__.get("__name__"))
        return "__main__" if (name, value.__code__.co_filename) == ("types", "<string>") else name
    if kind is types.BuiltinFunctionType and value.__module__:
        return str(value.__module__)
    kind = value if issubclass(kind, type) else kind
    name = str(kind.__module__)
    if name in ("types", "abc", "builtins") and kind.__name__ not in vars(sys.modules[name]):
        is_python = any(
            key in vars(base) for base in kind.__mro__ for key in ("__weakref__", "__slots__")
        )
        return "__main__" if is_python else name
    return name


def is_ours(value: Any) -> bool:
    return home(value).partition(".")[0] in _OURS


def is_library(value: Any) -> bool:
    package = home(value).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # An author's module may have the name of a standard one.
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.endswith(".py") or file.startswith(_STANDARD_FOLDER)


def full_name(function: Any) -> str:
    return f"{home(function)}.{getattr(function, '__name__', type(function).__name__)}"


def is_pure(function: Any) -> bool:
    """Whether a library's function or class reads nothing but its arguments."""
    name = full_name(function)
    package = name.partition(".")[0]
    if package in _NUMERIC:
        return not (draws(function) or _LOADS.search(name))
    if package == "builtins":
        return name.partition(".")[2] not in _IMPURE_BUILTINS
    is_listed = any(function is each for each in _PURE_FUNCTIONS)
    return is_listed or package in _OURS or package.lstrip("_") in _PURE


def is_setting(function: Any) -> bool:
    """Whether it gives one of PyTorch's settings."""
    is_function = type(function) in (types.BuiltinFunctionType, types.FunctionType)
    return is_function and _SETTINGS.match(full_name(function)) is not None


def takes_default_dtype(function: Any) -> bool:
    name = full_name(function)
    return name.startswith("torch.") and not _TYPES.search(name)


def changes_unseen(owner: Any, method: Any) -> bool:
    """Whether a method of a library's object may change more than the object's attributes."""
    if _GETTERS.match(method.__name__):
        return False
    is_python = type(method) is types.MethodType and hasattr(owner, "__dict__")
    is_outside = isinstance(owner, Iterator) or home(owner).partition(".")[0] in _OUTSIDE
    is_drawn = draws(type(owner)) or _TAKERS.search(method.__name__) is not None
    return not is_python or is_outside or is_drawn


def draws(function: Any) -> bool:
    """Whether it gives random numbers."""
    name = full_name(function)
    return not is_ours(function) and _DRAWS.search(name.replace("operand", "")) is not None


def reflects(function: Any) -> bool:
    """Whether it reaches attributes that the code does not name."""
    return not is_ours(function) and getattr(function, "__name__", None) in _REFLECTIVE


def is_inert(value: Any) -> bool:
    """Whether an object only takes output or gives a turn, so that no kernel depends on it."""
    if isinstance(value, io.IOBase):
        return value in (sys.stdout, sys.stderr) or value.closed or not value.readable()
    is_lock = hasattr(type(value), "acquire")
    return is_lock or home(value).partition(".")[0] in ("logging", "typing", "re")


def is_query(function: Any) -> bool:
    """Whether a guard may repeat a call of it: that is quick, and changes nothing."""
    if function is os.getenv or type(function) in (weakref.ref, CACHED) or is_setting(function):
        return True
    if type(function) not in (types.BuiltinFunctionType, types.MethodType):
        return False
    owner, name = function.__self__, getattr(function, "__name__", "")
    if not is_library(getattr(function, "__func__", function)):
        return False
    if hasattr(type(owner), "__dlpack__"):
        return name in _ARRAY_QUERIES
    return (
        name == "get" and is_library(owner) and isinstance(owner, Mapping | contextvars.ContextVar)
    )
