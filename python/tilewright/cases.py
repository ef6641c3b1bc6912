"""Runs a kernel and its reference on the same arguments, and judges their outputs."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.comparison import Tolerance, compare
from tilewright.runtime.binding import passed_params
from tilewright.runtime.frameworks import framework_of

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

Judge = Callable[[list[Any], list[Any]], object]
"""Takes the kernel's outputs and the reference's, and raises or returns false if they differ."""


@dataclass(frozen=True)
class Case:
    args: Sequence[Any]
    expected: list[Any]

    @staticmethod
    def of(kernel: Kernel, args: Sequence[Any], reference: Callable[..., Any]) -> Case:
        """An argument that holds its result already is cleared, or doing nothing would pass."""
        expected, written = _expected(kernel, args, reference), _written(kernel, args)
        if kernel.program.returns or len(written) != len(expected):
            return Case(args, expected)
        settled = [i for i, want in zip(written, expected, strict=True) if _agree(args[i], want)]
        if not settled:
            return Case(args, expected)
        args = [_cleared(arg) if index in settled else arg for index, arg in enumerate(args)]
        return Case(args, _expected(kernel, args, reference))

    def check(self, kernel: Kernel, judge: Judge) -> None:
        if _is_false(judge(outputs_of(kernel, self.args), self.expected)):
            raise AssertionError("manual_check_prog returned false")


def within(tolerance: Tolerance) -> Judge:
    """An expected output of None is not compared."""

    def judge(actual: list[Any], expected: list[Any]) -> None:
        if len(actual) != len(expected):
            raise AssertionError(
                f"the kernel has {len(actual)} outputs, the reference {len(expected)}"
            )
        for got, want in zip(actual, expected, strict=True):
            if want is not None:
                compare(got, want, tolerance)

    return judge


def outputs_of(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    """What the kernel returns; failing that, what it writes. `args` are left as they are."""
    copies = spare_copies(kernel, args)
    with kernel.repeated(*copies, poisoned=True) as call:
        call.run()
    names = [param.name for param in passed_params(kernel.program)]
    arrays = dict(zip(names, copies, strict=True)) | call.made
    returned = [arrays[name] for name in kernel.program.returns]
    return returned or [copies[index] for index in _written(kernel, args)]


def spare_copies(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    """The arguments, with copies in place of those that the kernel writes."""
    written = _written(kernel, args)
    return [framework_of(arg).copy(arg) if i in written else arg for i, arg in enumerate(args)]


def _written(kernel: Kernel, args: Sequence[Any]) -> list[int]:
    pairs = enumerate(zip(passed_params(kernel.program), args, strict=False))
    return [i for i, (param, arg) in pairs if param.name in kernel.written and arg is not None]


def _expected(kernel: Kernel, args: Sequence[Any], reference: Callable[..., Any]) -> list[Any]:
    copies = spare_copies(kernel, args)
    if (result := reference(*copies)) is None:
        return [copies[index] for index in _written(kernel, args)]
    return list(result) if isinstance(result, list | tuple) else [result]


def _agree(actual: Any, expected: Any) -> bool:
    try:
        compare(actual, expected, Tolerance())
    except AssertionError:
        return False
    return True


def _cleared(array: Any) -> Any:
    copy = framework_of(array).copy(array)
    copy[...] = 0
    return copy


def _is_false(verdict: Any) -> bool:
    """A check that raises may return None, or a measure of the error, which is no verdict."""
    if isinstance(verdict, list | tuple | Iterator):
        return any(map(_is_false, verdict))
    if hasattr(verdict, "dtype"):
        return "bool" in str(verdict.dtype) and not verdict.all()
    return isinstance(verdict, numbers.Integral) and not verdict
