"""What every pass is, and what runs them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import Field, dataclass, fields
from typing import Any, ClassVar

from mlir import ir
from mlir.passmanager import PassManager

from tilewright_ir import tile
from tilewright_ir.diagnostics import spans


@dataclass(frozen=True)
class Pass(ABC):
    """A transformation of a module. Its docstring is its help.

    One that has options is a frozen dataclass, with a field for each.
    """

    name: ClassVar[str]

    @classmethod
    def options(cls) -> dict[str, Field[Any]]:
        """The fields that a command line can set, by their names there."""
        return {field.name.replace("_", "-"): field for field in fields(cls) if field.repr}

    @abstractmethod
    def run(self, module: ir.Module) -> None:
        """Raises `KernelError` if a kernel is ill-formed."""


@dataclass(frozen=True)
class KernelPass(Pass):
    """A pass that takes one `tile.kernel` at a time."""

    def run(self, module: ir.Module) -> None:
        for op in list(module.body.operations):
            if isinstance(op, tile.KernelOp):
                with op.location:
                    self.apply(op)

    @abstractmethod
    def apply(self, kernel: tile.KernelOp) -> None: ...


Step = Pass | str
"""One of our passes, or an upstream pipeline that runs on the module."""


class InvalidIR(Exception):
    """A pass left IR that the verifier refuses, which is a bug in that pass."""

    def __init__(self, step: Step, cause: ir.MLIRError) -> None:
        first = cause.error_diagnostics[0]
        self.span = next(iter(spans(first.location)), None)
        self.message = f"{name_of(step)} left invalid IR: {first.message}"
        super().__init__(f"{self.span}: {self.message}" if self.span else self.message)


def name_of(step: Step) -> str:
    return step if isinstance(step, str) else step.name


def run_steps(
    module: ir.Module,
    steps: Iterable[Step],
    *,
    verify: bool = False,
    around: Callable[[Step], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Runs each step within `around(step)`.

    With `verify`, or with `TILEWRIGHT_VERIFY=1`, each of our passes is followed by the verifier.
    Upstream's always are.
    """
    verify = verify or os.environ.get("TILEWRIGHT_VERIFY") == "1"
    for step in steps:
        with around(step):
            if isinstance(step, str):
                PassManager.parse(f"builtin.module({step})").run(module.operation)
                continue
            step.run(module)
            try:
                if verify:
                    module.operation.verify()
            except ir.MLIRError as error:
                raise InvalidIR(step, error) from None
