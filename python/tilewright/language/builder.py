"""The `Builder`, which makes a function with no source, and the function that it makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tilewright_ir import _native, new_context, tile

from ..errors import CompileError
from ..fallback import compat
from ..program import KernelCall, Program, ScalarParam, TensorParam
from .buffers import Buffer, Storage
from .dtypes import DType, float32
from .host import Host
from .loops import While
from .packing import carried
from .places import cursor, refusal
from .regions import Branch
from .scalars import Scalar, Symbol
from .specs import TensorSpec
from .trace import Trace, active, current, in_kernel


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """A function of one or more kernels, ready for `tw.compile`."""

    program: Program
    attrs: Mapping[str, Any]
    pass_configs: Mapping[Any, Any]

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def params(self) -> tuple[TensorParam | ScalarParam, ...]:
        return self.program.params

    @property
    def buffer_map(self) -> dict[TensorParam, TensorParam]:
        """The tensors among the `params`."""
        return {param: param for param in self.params if isinstance(param, TensorParam)}

    @property
    def body(self) -> Any:
        """Where a pass on TVM's IR would start."""
        raise AttributeError(compat("lacking").lacking("tvm.tirx.PrimFunc.body"))

    def script(self) -> str:
        """The IR as written, without locations."""
        return str(ir.Module.parse(self.program.ir, new_context()))

    def __str__(self) -> str:
        return self.script()

    def __repr__(self) -> str:
        return f"<prim_func {self.name}({', '.join(p.name for p in self.program.params)})>"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise refusal(
            f"`{self.name}` is a `T.prim_func`, which cannot be called as it is",
            help="pass it to `tw.compile` to launch it, or make it a `T.macro` to inline it",
        )


class Builder:
    """Builds a function by plain calls. Every name of the language works under it.

    with T.Builder("double") as b:
        x = b.tensor("x", (1024,), "float32")
        with T.Kernel(8) as block, T.Parallel(128) as i:
            x[block * 128 + i] *= 2
    kernel = tw.compile(b.finish())
    """

    def __init__(self, name: str = "main") -> None:
        self._trace = Trace()
        self._trace.name = name
        self._returns: list[Storage] = []
        self._exits = ExitStack()

    def __enter__(self) -> Builder:
        self._exits.callback(active.reset, active.set(self._trace))
        self._exits.callback(cursor.reset, cursor.set(None))
        self._exits.enter_context(self._trace.context)
        self._exits.enter_context(ir.Location.unknown())
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def _claim(self, name: str) -> None:
        if active.get() is not self._trace or in_kernel():
            raise refusal("parameters are declared under their builder, outside any kernel")
        if name in self._trace.names:
            raise refusal(f"there is already a parameter named `{name}`")
        self._trace.names.add(name)

    def tensor(self, name: str, shape: Any, dtype: object = float32, strides: Any = None) -> Buffer:
        """Declares the next parameter as a tensor. `shape` may also be a `T.Tensor(...)`."""
        self._claim(name)
        spec = shape if isinstance(shape, TensorSpec) else TensorSpec.of(shape, dtype, strides)
        storage = carried(
            "global",
            spec,
            lambda own: Storage("global", own.shape, own.dtype, name, True, own.strides),
        )
        self._trace.params.append(storage.plain)
        return Buffer(storage)

    def scalar(self, name: str, dtype: object) -> Scalar:
        """Declares the next parameter as a number."""
        self._claim(name)
        if DType(dtype).is_coded or DType(dtype).lanes > 1:
            raise refusal(
                f"a scalar argument cannot be a {DType(dtype)}", help="pass a wider number"
            )
        symbol = Symbol(name, DType(dtype), is_size=False)
        self._trace.params.append(symbol)
        return symbol

    def if_(self, condition: Any) -> Branch:
        """A run-time branch. Open its sides by `with branch.then()` and `branch.otherwise()`."""
        branch = Branch(condition)
        branch.side(0)
        return branch

    def while_(self, condition: Callable[[], Any]) -> AbstractContextManager[None]:
        """A loop to open by `with`. It runs for as long as `condition()` holds."""
        return While(condition)

    def returns(self, *tensors: Any) -> None:
        """Says which tensors a call gives back."""
        for tensor in tensors:
            is_whole = (
                isinstance(tensor, Buffer) and tensor.is_whole and not tensor.storage.plain.parent
            )
            if not is_whole or tensor.space != "global":
                raise refusal(f"a function can return only whole tensors, not {tensor!r}")
            if tensor.storage.plain.source == "scratch":
                tensor.storage.plain.source = "output"
        self._returns = [tensor.storage.plain for tensor in tensors]

    def finish(self, order: Mapping[str, int] | None = None) -> PrimFunc:
        """The function. `order` gives parameters other places than those of their declarations."""
        trace = self._trace
        if trace.scope is not None or not trace.launches:
            raise refusal(f"`{trace.name}` has no finished kernel", help="add `with T.Kernel(...)`")
        given = [p for p in trace.params if isinstance(p, Symbol) or p.source == "argument"]
        given.sort(key=lambda param: (order or {}).get(param.name, 0))
        made = [p for p in trace.params if isinstance(p, Storage) and p.source != "argument"]
        host = Host([*given, *made])
        calls = [
            KernelCall(
                launch.symbol,
                host.sizes(launch.grid, launch),
                tuple(host.name(param, launch) for param, _ in launch.arguments.values()),
                launch.is_cooperative,
            )
            for launch in trace.launches
        ]
        try:
            trace.module.operation.verify()
        except ir.MLIRError as error:
            raise CompileError(f"internal error: the front end built invalid IR\n{error}") from None
        text = trace.module.operation.get_asm(enable_debug_info=True, assume_verified=True)
        returns = tuple(storage.name for storage in self._returns)
        views = _native.walk(trace.module.operation, [tile.ReinterpretOp.OPERATION_NAME])
        program = Program(trace.name, host.params(), tuple(calls), text, returns, bool(views))
        return PrimFunc(program, trace.attrs, trace.pass_configs)


def func_attr(attrs: Mapping[str, Any]) -> None:
    """Adds to the function's `attrs`, which the compiler does not read."""
    current().attrs.update(attrs)


def annotate_name(name: str) -> None:
    """Names the kernels that follow, as profilers show them. It suits text made from constants."""
    if not isinstance(name, str):
        raise refusal(f"the name of a kernel must be text, not {name!r}")
    current().kernel_name = name


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Gives the function its own defaults for `pass_configs`."""
    current().pass_configs.update(configs)
