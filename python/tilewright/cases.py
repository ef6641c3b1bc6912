"""Runs a kernel and its reference on the same arguments, and judges their outputs."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.comparison import Tolerance, are_identical, compare, is_blank
from tilewright.runtime.binding import passed_params
from tilewright.runtime.frameworks import framework_of

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

Judge = Callable[[list[Any], list[Any]], object]
"""Takes the kernel's outputs and the reference's, and raises or returns false if they differ."""


@dataclasses.dataclass(frozen=True)
class Case:
    args: Sequence[Any]
    expected: list[Any]
    updated: Sequence[int] = ()
    """The arguments whose new values are expected after the outputs."""
    cleared: Case | None = None
    """The same without the results that arguments hold already, or doing nothing would pass."""

    @staticmethod
    def of(kernel: Kernel, args: Sequence[Any], reference: Callable[..., Any]) -> Case:
        kernel.bind(args)  # It names an argument that cannot be copied.
        case = _expect(kernel, args, reference)
        results, beside = case._results(kernel), _written_beside(kernel, args)
        settled = [i for i in results if _agree(args[i], results[i])]
        settled += [i for i in beside if i not in results]
        if not (settled := [i for i in settled if not is_blank(args[i])]):
            return case
        blank = [_cleared(arg) if index in settled else arg for index, arg in enumerate(args)]
        try:
            cleared = _expect(kernel, blank, reference, case.updated)
        except Exception:  # It reads them, and has no result for zeros.
            return case
        found = cleared._results(kernel)
        if all(found.get(index) is None or is_blank(found[index]) for index in settled):
            return case
        if cleared.updated != case.updated:
            case = _expect(kernel, args, reference, cleared.updated)
        return dataclasses.replace(case, cleared=cleared)

    @property
    def proves_little(self) -> bool:
        """Whether only zeros and NaN are expected, which most wrong kernels give too."""
        arrays = [each for each in self.expected if 0 not in getattr(each, "shape", [0])]
        return bool(arrays) and all(map(is_blank, arrays))

    def check(self, kernel: Kernel, judge: Judge) -> None:
        _apply(judge, outputs_of(kernel, self.args, self.updated), self.expected)
        if self.cleared:
            self.cleared.check(kernel, judge)

    def _results(self, kernel: Kernel) -> dict[int, Any]:
        """What is expected of arguments, by their index."""
        places = _places(kernel, self.args, self.updated)
        if len(places) != len(self.expected):
            return {}
        pairs = zip(places, self.expected, strict=True)
        return {i: want for i, want in pairs if i in _written(kernel, self.args)}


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


def outputs_of(kernel: Kernel, args: Sequence[Any], updated: Sequence[int] = ()) -> list[Any]:
    """What the kernel returns, or failing that writes, and then the `updated` arguments.

    `args` are left as they are.
    """
    copies = spare_copies(kernel, args)
    with kernel.repeated(*copies, poisoned=True) as call:
        call.run()
    places = _places(kernel, args, updated)
    return [call.made[place] if isinstance(place, str) else copies[place] for place in places]


def reference_copies(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    """Arguments for a reference, which may work in place even on what the kernel only reads."""
    written, copies = _written(kernel, args), list(args)
    for index, arg in enumerate(args):
        if hasattr(arg, "__dlpack__") and (hasattr(arg, "copy") or hasattr(arg, "copy_")):
            copies[index] = framework_of(arg).copy(arg)
            if index not in written and getattr(arg, "requires_grad", False):
                copies[index].requires_grad_()
    return copies


def spare_copies(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    """The arguments, with copies in place of those that the kernel writes."""
    written = _written(kernel, args)
    return [framework_of(arg).copy(arg) if i in written else arg for i, arg in enumerate(args)]


def _written(kernel: Kernel, args: Sequence[Any]) -> list[int]:
    pairs = enumerate(zip(passed_params(kernel.program), args, strict=False))
    return [i for i, (param, arg) in pairs if param.name in kernel.written and arg is not None]


def _places(kernel: Kernel, args: Sequence[Any], updated: Sequence[int] = ()) -> list[Any]:
    """For each output, the index of an argument or the name of a new tensor."""
    indices = {param.name: i for i, param in enumerate(passed_params(kernel.program))}
    returned = [indices.get(name, name) for name in kernel.program.returns]
    return [*(returned or _written(kernel, args)), *updated]


def _written_beside(kernel: Kernel, args: Sequence[Any]) -> list[int]:
    """The arguments that are written and are no outputs. Some may be scratch space."""
    return [index for index in _written(kernel, args) if index not in _places(kernel, args)]


def _expect(
    kernel: Kernel, args: Sequence[Any], reference: Callable[..., Any], updated: Sequence[int] = ()
) -> Case:
    """`updated` are arguments that the reference is known to write, even if they stay the same."""
    copies, beside = reference_copies(kernel, args), _written_beside(kernel, args)
    if (result := reference(*copies)) is None:
        return Case(args, [copies[index] for index in _written(kernel, args)])
    results = list(result) if isinstance(result, list | tuple) else [result]
    if len(results) == len(_places(kernel, args, beside)):
        return Case(args, results, beside)
    updated = [i for i in beside if i in updated or not are_identical(copies[i], args[i])]
    return Case(args, results + [copies[index] for index in updated], updated)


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


def _apply(judge: Judge, actual: list[Any], expected: list[Any]) -> None:
    truths, figures = _read(judge(actual, expected))
    if figures and not truths:
        # Zero may mean false, or no error at all. What a perfect result gets tells which.
        perfect = _read(judge(expected, expected))[1] if expected else [1.0]
        if all(perfect) and not all(figures):
            truths = [False]
        elif expected and not (all(perfect) and figures == perfect):
            try:
                within(Tolerance())(actual, expected)
            except AssertionError as error:
                raise AssertionError(
                    f"manual_check_prog returned {figures[0]:g} and not true or false, so the "
                    f"usual comparison decides: {error}"
                ) from None
    if not all(truths):
        raise AssertionError("manual_check_prog returned false")


def _read(verdict: Any) -> tuple[list[bool], list[float]]:
    """The truth values and the numbers in what a check returns."""
    if isinstance(verdict, list | tuple | Iterator | Mapping):
        parts = list(map(_read, verdict.values() if isinstance(verdict, Mapping) else verdict))
        return [x for part in parts for x in part[0]], [x for part in parts for x in part[1]]
    if isinstance(verdict, numbers.Real) and not hasattr(verdict, "dtype"):
        verdict = np.asarray(verdict)
    if not hasattr(verdict, "dtype"):
        return [], []
    if "bool" in str(verdict.dtype):
        return [bool(verdict.all())], []
    return [], [float(verdict.min()), float(verdict.max())] if 0 not in verdict.shape else []
