"""The atoms of the linear forms that scalars carry, so that extents simplify.

Scalars with equal forms are equal, overflow aside.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary

from tilewright_ir.linear import Atom, Int, Sum

# A longer sum becomes one atom, which keeps the cost of each operation constant.
_MAX_TERMS = 16

_atoms: WeakValueDictionary[Hashable, Atom] = WeakValueDictionary()
_lock = threading.Lock()


def opaque(*parts: Hashable) -> Int:
    """One atom, which is the same whenever the parts are."""
    key = tuple((p.const, id(p.sum)) if isinstance(p, Int) else p for p in parts)
    with _lock:
        if (atom := _atoms.get(key)) is None:
            # The atom holds its parts, so no other sum can get one of their ids while it lives.
            atom = _atoms[key] = Int.unknown(parts).sum.terms[0][0]
    return Int(0, Sum.of([(atom, 1)]))


def bounded(form: Int) -> Int:
    numbers = [form.const, *(factor for _, factor in form.sum.terms)]
    is_long = len(form.sum.terms) > _MAX_TERMS or any(abs(number) >> 64 for number in numbers)
    return opaque(form) if is_long else form
