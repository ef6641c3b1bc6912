"""Turns the arguments of a Triton kernel into its parameters, and launches it."""

from __future__ import annotations

import inspect
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from triton.backends.nvidia import driver as nvidia
from triton.runtime import _allocation

from tilewright.sim import checked
from tilewright.standins.card import card
from tilewright.standins.memory import MEMORY
from tilewright.standins.naming import Argument, named

trial: ContextVar[str | None] = ContextVar("trial", default=None)
"""The config that the autotuner is trying, if any."""

_SPELLINGS = {
    "bar.sync": "tl.debug_barrier()",
    "bar.warp.sync": "tl.debug_barrier()",
    "fence.proxy.async": "Gluon's fence_async_shared()",
    "griddepcontrol.wait": "tl.extra.cuda.gdc_wait()",
}
_FLOATS = {"fp16": "<e", "fp32": "<f", "f32": "<f", "fp64": "<d"}
_UNUSED_ARGUMENTS = [None] * (len(inspect.signature(nvidia.make_tensordesc_arg).parameters) - 2)


class Launcher:
    def __init__(self, src: Any, metadata: Any) -> None:
        self._signature, self._metadata = dict(src.signature), metadata

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int,
        ptx: str,
        packed_metadata: Any,
        launch_metadata: Any,
        on_enter: Any,
        on_exit: Any,
        *args: Any,
    ) -> None:
        if on_enter is not None:
            on_enter(launch_metadata)
        if x * y * z > 0:
            self._launch(ptx, (x * self._metadata.num_ctas, y, z), stream, args)
        if on_exit is not None:
            on_exit(launch_metadata)

    def _launch(
        self, ptx: str, grid: tuple[int, int, int], stream: int, args: Sequence[Any]
    ) -> None:
        metadata, gpu = self._metadata, card()
        given = _Parameters(getattr(metadata, "tensordesc_meta", None) or ())
        for (name, kind), value in zip(self._signature.items(), args, strict=True):
            given.add(name if isinstance(name, str) else f"argument {name}", kind, value)
        blocks = grid[0] * grid[1] * grid[2]
        for use in ("global", "profile"):
            size, align = (getattr(metadata, f"{use}_scratch_{n}") for n in ("size", "align"))
            scratch = _allocator(use)(blocks * size, align, stream) if size else None
            given.add(f"Triton's {use} scratch", "*i8", scratch)
        config, is_computed = trial.get(), False
        with MEMORY.launch(undo=config is not None), named(given.tensors):
            try:
                is_computed = checked.launch(
                    ptx,
                    given,
                    entry=metadata.name,
                    grid=grid,
                    block=metadata.num_warps * gpu.warp_threads,
                    cluster=metadata.num_ctas,
                    shared_bytes=metadata.shared,
                    sm_count=max(gpu.sm_count, metadata.num_ctas),
                    allocations=MEMORY,
                    spellings=_SPELLINGS,
                    cooperative=bool(metadata.launch_cooperative_grid),
                    dependent=bool(metadata.launch_pdl),
                ).is_computed
            except checked.FindingsError as error:
                note = f"\nThe autotuner was trying {config}" if config else ""
                raise checked.FindingsError(f"{error}{note}") from None
            finally:
                if not is_computed:
                    MEMORY.assume_written()


def _allocator(use: str) -> Any:
    return (_allocation._allocator if use == "global" else _allocation._profile_allocator).get()


class _Parameters(list[object]):
    """Integers are left to the simulator, which knows how wide their parameters are."""

    def __init__(self, descriptors: Sequence[Any]) -> None:
        self.tensors: list[Argument] = []
        self._descriptors: Iterator[Any] = iter(descriptors)
        # The simulator keeps this list while a later launch may overlap this one.
        self._storages: list[object] = []

    def add(self, name: str, kind: Any, value: Any) -> None:
        if isinstance(kind, tuple):
            fields = [f".{field}" for field in getattr(value, "_fields", ())]
            for index, (part, each) in enumerate(zip(kind, value, strict=True)):
                self.add(name + (fields[index] if fields else f"[{index}]"), part, each)
        elif kind.startswith("tensordesc"):
            self._pointer(name, value.base, value.shape, value.strides)
            layout = next(self._descriptors, None)
            for part in nvidia.make_tensordesc_arg(value, layout, *_UNUSED_ARGUMENTS):
                self.append(part.data_ptr() if part is value.base else part)
        elif kind.startswith("*"):
            self.append(self._pointer(name, value))
        elif kind == "bf16":
            self.append(_float("<f", value)[2:])  # Triton's launcher truncates too.
        elif kind in _FLOATS:
            self.append(_float(_FLOATS[kind], value))
        elif kind != "constexpr":
            self.append(int(value))

    def _pointer(
        self,
        name: str,
        value: Any,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ) -> int:
        if value is None or isinstance(value, int):
            return value or 0
        address = value.data_ptr()
        self._storages.append(
            value.untyped_storage() if hasattr(value, "untyped_storage") else value
        )
        if shape is None and hasattr(value, "stride"):
            shape, strides = value.shape, value.stride()
        item_bytes = value.element_size() if hasattr(value, "element_size") else 1
        strides_bytes = [stride * item_bytes for stride in strides or ()]
        self.tensors.append(Argument(name, address, shape or (), strides_bytes, item_bytes))
        return address


def _float(form: str, value: float) -> bytes:
    try:
        return struct.pack(form, value)
    except OverflowError:
        return struct.pack(form, value * float("inf"))
