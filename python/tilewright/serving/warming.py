"""`warm_up`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from tilewright.runtime import machine
from tilewright.runtime.frameworks import framework_of
from tilewright.runtime.placeholders import Recording
from tilewright.runtime.recording import Values, record, symbolic
from tilewright.runtime.routes import rehearsing

from .covering import cover, workshop
from .families import Family, Point


def warm_up(
    function: Callable[..., Any],
    /,
    *args: Any,
    ranges: Mapping[str, Collection[int]] | None = None,
    **keywords: Any,
) -> int:
    """Compiles and loads all that `function(*args, **keywords)` needs, and launches nothing.

    Args:
        function: An operator, a kernel, a `tw.jit` function, or a function that calls those.
        args: As in a call. An array may be a `T.Tensor(shape, dtype)` with `T.dynamic` sizes.
        ranges: The values of each such size, by its name. All combinations count.

    Returns:
        How many compilations that took.
    """
    given = Values(args, keywords)
    family, device = Family(function, given, ranges), _device(given)

    def attempt(recording: Recording, point: Point) -> None:
        record(recording, function, symbolic(recording, family.at(point, device), family.free))

    with workshop() as shop:
        routes, refusals = cover(family, attempt, shop, device)
    if not routes:
        raise refusals[0]
    with rehearsing(device):
        for point, _ in routes if device is not None else ():
            values = family.at(point, device)
            function(*values.args, **values.keywords)
    return len(shop.orders)


def _device(values: Values) -> int | None:
    """The GPU of the first array that is on one, or else the current one."""
    if (default := machine.default_device()) is None:
        return None
    devices = (framework_of(array).device(array) for array in values.arrays())
    return next((each for each in devices if each is not None), default.ordinal)
