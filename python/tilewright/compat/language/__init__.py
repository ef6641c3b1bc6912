"""The names of `T` that are other spellings of ours, hints with no effect, or TVM's intrinsics."""

from __future__ import annotations

import types
from typing import Any

import tilewright.language as T
from tilewright.compat.language import (
    attributes,
    clusters,
    hints,
    instructions,
    packed,
    schedulers,
    sparse,
    spellings,
    tma,
    wgmma,
)
from tilewright.compat.language.lacking import lacking_name

_MODULES = attributes, clusters, hints, instructions, schedulers, sparse, spellings, tma, wgmma
_NAMES = {
    name: getattr(module, name) for module in _MODULES for name in module.__all__
} | packed.NAMES


def attribute(name: str) -> Any:
    """What `T` gives for a name that it does not define."""
    if name in _NAMES:
        return _NAMES[name]
    if name.startswith("__") and name.endswith("__") and name != "__all__":
        raise AttributeError(name)
    own = [n for n, value in vars(T).items() if not isinstance(value, types.ModuleType)]
    public = sorted({each for each in (*own, *_NAMES) if not each.startswith("_")})
    if name == "__all__":
        return public
    raise lacking_name(name, public)
