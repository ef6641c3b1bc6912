"""The `tile` dialect from Python: ops, types, layouts and target tables."""

from mlir import ir
from mlir.dialects import _ods_common

from . import _native, attributes

_native.register_dialect(ir.get_dialect_registry())
_ods_common._cext.globals.append_dialect_search_prefix(f"{__name__}.dialects")

from .dialects import tile  # noqa: E402

__all__ = ["attributes", "new_context", "tile"]

_DIALECTS = ["tile", "arith", "math", "scf", "vector", "memref", "gpu", "llvm", "nvvm", "nvgpu"]


def new_context() -> ir.Context:
    """A single-threaded context with the dialects that Tilewright builds already loaded."""
    context = ir.Context(load_on_create_dialects=[])
    context.enable_multithreading(False)
    for name in _DIALECTS:
        # Unlike the constructor, this leaves the dialect's Python module until an op needs it.
        context.get_dialect_descriptor(name)
    return context
