"""`cp.async` by one thread, with which a hand-written producer gathers rows."""

from __future__ import annotations

from typing import Any

from tilewright_ir.shared_layout import PATTERN_ROWS

from .arithmetic import all_of, maximum, minimum, select
from .buffers import Buffer, Storage, cell_of
from .casts import cast
from .cuda import Address, address_of
from .dtypes import uint32
from .layouts import spans_of
from .places import refusal
from .ptx.inline import address, run
from .scalars import static, static_int
from .trace import attribute, current

_WIDTHS_BYTES = (4, 8, 16)


def access_ptr(
    base: Any, access_type: str = "r", *extents: Any, offset: int = 0, extent: Any = None
) -> Any:
    """The address of an element, or of the one that lies `offset` further on."""
    if isinstance(cell := address_of(base), Address):
        return Address(
            cell.storage, (*cell.indices[:-1], *(last + offset for last in cell.indices[-1:]))
        )
    return cell


def ptx_cp_async(dst: Any, src: Any, num_elems: int, predicate: Any = True) -> None:
    """Starts to copy neighbouring elements from `src` on, to `dst` on. Both must be aligned.

    What lies outside the tensor arrives as zeros, and so does all if `predicate` fails.
    """
    target, source = cell_of(dst, "the destination"), cell_of(src, "the source")
    tensor, count = Buffer(source.storage), static_int(num_elems, "the number of elements", 1)
    if (tensor.space, target.storage.space) != ("global", "shared"):
        raise refusal("`cp.async` copies from global to shared memory", help="use `T.copy`")
    is_dense = tensor.ndim > 0 and static(tensor.strides[-1]) == 1 and not source.storage.remap
    if source.dtype is not target.dtype or not is_dense:
        raise refusal("`cp.async` needs one element type and contiguous rows", tensor.describe())
    if (width := count * source.dtype.bytes) not in _WIDTHS_BYTES:
        raise refusal(f"`cp.async` copies 4, 8 or 16 bytes, not {width}")
    pairs = zip(source.indices, tensor.shape, strict=True)
    inside = all_of(predicate, *(test for i, size in pairs for test in (i >= 0, i < size)))
    left = maximum(minimum(tensor.shape[-1] - source.indices[-1], count), 0)
    size = cast(select(inside, left * source.dtype.bytes, 0), uint32)
    _keep_swizzle_free(target.storage)
    text = f"cp.async.{'cg' if width == 16 else 'ca'}.shared.global [$0], [$1], {width}, $2;"
    run(text, [address(target), address(source), size], by_any_thread=True)


def _keep_swizzle_free(shared: Storage) -> None:
    """A buffer whose address is taken stays row-major, but an aligned copy survives a swizzle."""
    alloc, spans = shared.alloc, spans_of(Buffer(shared))

    def swizzle() -> None:
        if alloc is None or not spans or "swizzle" in alloc.attributes:
            return
        if shared.shape[-2] % PATTERN_ROWS:  # It would be padded.
            return
        for use in alloc.result.uses:
            users = (
                [u.owner for u in use.owner.result.uses] if use.owner.name == "tile.address" else []
            )
            if use.owner.name == "tile.reinterpret" or not all(map(_is_copy, users)):
                return
        alloc.attributes["swizzle"] = attribute(spans[0])

    current().launch.finishers.setdefault(shared, swizzle)


def _is_copy(op: Any) -> bool:
    return op.name == "tile.ptx" and op.attributes["text"].value.startswith("cp.async.c")


def ptx_commit_group() -> None:
    """Closes a group of this thread's `ptx_cp_async` copies, for `ptx_wait_group` to count."""
    run("cp.async.commit_group;")
