"""What every pass is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from tilewright_ir import tile


@dataclass(frozen=True)
class Pass(ABC):
    """A transformation of a module. Its fields are its options; its docstring is its help."""

    name: ClassVar[str]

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
