"""What every pass is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import Field, dataclass, fields
from typing import Any, ClassVar

from mlir import ir
from mlir.passmanager import PassManager

from tilewright_ir import tile


@dataclass(frozen=True)
class Pass(ABC):
    """A transformation of a module. Its fields are its options; its docstring is its help."""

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


def run_steps(module: ir.Module, steps: Iterable[Step]) -> None:
    for step in steps:
        if isinstance(step, Pass):
            step.run(module)
        else:
            PassManager.parse(f"builtin.module({step})").run(module.operation)
