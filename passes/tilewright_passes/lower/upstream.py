"""The types and attributes that upstream's ops take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from mlir import ir
from mlir.dialects import llvm, nvgpu

from tilewright_ir import _native
from tilewright_ir.targets import Target
from tilewright_ir.types import element_of, integer, scalar_name, scalar_type

Type: TypeAlias = str | ir.Type
"""A scalar goes by its `scalar_name`, which tables can hold without a context."""

SHARED_SPACE = 3
INTEGER_BITS = {f"i{bits}": bits for bits in (1, 8, 16, 32, 64)}
FLOAT_BITS = {"f8E4M3FN": 8, "f8E5M2": 8, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}
NVGPU_SWIZZLES = {0: 0, 128: 3}
"""`nvgpu` takes no other span, since it wants swizzled rows of 128 bytes."""
_L2_PROMOTION_128B = 2


def type_of(value: ir.Value | ir.Attribute) -> Type:
    type = value.type
    return scalar_name(type) or type


def element_name(shaped: ir.Value) -> str:
    return scalar_name(element_of(shaped)) or ""


def built(type: Type) -> ir.Type:
    return scalar_type(type) if isinstance(type, str) else type


def pointer_to(space: int = 0) -> ir.Type:
    return llvm.PointerType.get(space)


def vector_of(count: int, type: str) -> Type:
    return (
        type
        if count == 1
        else ir.VectorType.get([count], scalar_type(type), loc=ir.Location.unknown())
    )


def struct_of(types: Sequence[Type]) -> ir.Type:
    once = {type: built(type) for type in set(types)}
    return llvm.StructType.get_literal([once[type] for type in types], loc=ir.Location.unknown())


def array_of(count: int, type: Type) -> ir.Type:
    return _native.llvm_array_type(built(type), count)


def memref_of(shape: Sequence[int | None], type: str) -> ir.Type:
    """One in shared memory."""
    sizes = [ir.ShapedType.get_dynamic_size() if size is None else size for size in shape]
    return ir.MemRefType.get(
        sizes, scalar_type(type), memory_space=i64(SHARED_SPACE), loc=ir.Location.unknown()
    )


def function_of(result: Type | None, parameters: Sequence[Type]) -> ir.Type:
    returned = _native.llvm_void_type(ir.Context.current) if result is None else built(result)
    return _native.llvm_function_type(returned, list(map(built, parameters)))


def tensor_map_of(box: ir.Type, swizzle_bytes: int) -> ir.Type:
    """It fills with zeros, and does not interleave."""
    swizzle = NVGPU_SWIZZLES[swizzle_bytes]
    return nvgpu.TensorMapDescriptorType.get(box, swizzle, _L2_PROMOTION_128B, 0, 0)


def unit_attr() -> ir.Attribute:
    return ir.UnitAttr.get()


def i32(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(integer(32), number)


def i64(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(integer(64), number)


def i32s(*numbers: int) -> ir.Attribute:
    return ir.DenseI32ArrayAttr.get(numbers)


def i64s(*numbers: int) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(numbers)


segments = i32s
"""The attribute that tells the groups of an op's operands apart."""


def type_attr(type: Type) -> ir.Attribute:
    return ir.TypeAttr.get(built(type))


def linkage(*, internal: bool) -> ir.Attribute:
    return _native.llvm_linkage(ir.Context.current, internal)


# Neither upstream's bindings nor its C API can make or read the rest, except as text.


def mbarrier_group(count: int) -> ir.Type:
    fields = f"memorySpace = {SHARED_SPACE}, num_barriers = {count}"
    return ir.Type.parse(f"!nvgpu.mbarrier.group<{fields}>")


def mbarrier_token() -> ir.Type:
    return ir.Type.parse("!nvgpu.mbarrier.token")


def mma_shape(m: int, n: int, k: int) -> ir.Attribute:
    return ir.Attribute.parse(f"#nvvm.shape<m = {m}, n = {n}, k = {k}>")


def matrix_shape(m: int, n: int) -> ir.Attribute:
    return ir.Attribute.parse(f"#nvvm.ld_st_matrix_shape<m = {m}, n = {n}>")


def unrolling(copies: int, trips: int | None = None) -> ir.Attribute:
    """Asks for that many copies of a loop's body."""
    how = {1: "disable = true", trips: "full = true"}.get(copies, f"count = {copies} : i32")
    return ir.Attribute.parse(f"#llvm.loop_annotation<unroll = <{how}>>")


def chip(target: Target) -> ir.Attribute:
    # Upstream's verifier knows tcgen05 only on sm_100a, though LLVM emits it for the others.
    verifies = "true" if not target.has_tcgen05 or target.name == "sm_100a" else "false"
    settings = f'chip = "{target.name}", features = "{target.ptx_feature}", O = 3'
    return ir.Attribute.parse(f"#nvvm.target<{settings}, verifyTarget = {verifies}>")


def case_of(enumeration: ir.Attribute) -> str:
    """The `row` of `#nvvm.mma_layout<row>`."""
    return str(enumeration).partition("<")[2].removesuffix(">")


def sizes_in(shape: ir.Attribute) -> list[int]:
    """The sizes that `mma_shape` was given."""
    return [int(size.partition("=")[2]) for size in case_of(shape).split(",")]


def allows_approximation(fastmath: ir.Attribute | None) -> bool:
    return any(flag in str(fastmath) for flag in ("afn", "<fast>"))
