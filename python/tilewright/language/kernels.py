"""Kernels, the numbers of their blocks and threads, and ranges of threads."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeGuard

from mlir import ir

from tilewright_ir.attributes import (
    BLOCKS_PER_SM,
    CLUSTER,
    FILL,
    GRID_AXES,
    NAME,
    PANEL,
    PANEL_AXIS,
    SIZE,
    SIZES,
    STRIDES,
)
from tilewright_ir.targets import MAX_BLOCK_THREADS, MAX_GRID, WARPGROUP_THREADS

from .buffers import Buffer, Remap, Size, Storage, buffer_of
from .casts import cast
from .dtypes import int32
from .linear import opaque
from .places import here, refusal
from .regions import Region
from .scalars import Scalar, Symbol, constant_attribute, integer, static_int
from .trace import Scope, attribute, collective, current, in_kernel

if TYPE_CHECKING:
    from .random import Generator


class Launch:
    """One `tile.kernel`, with what the host needs in order to start it."""

    def __init__(self, grid: tuple[Size, ...], threads: tuple[int, ...]) -> None:
        trace = current()
        name = re.sub(r"\W", "_", trace.kernel_name or trace.name, flags=re.ASCII) + "_kernel"
        self.symbol = (
            "k" * (not name[0].isalpha()) + name + f"_{len(trace.launches)}" * bool(trace.launches)
        )
        self.grid, self.threads, self.spans = grid, threads, here()
        self.arguments: dict[int | str, tuple[Storage | Symbol, ir.Value]] = {}
        self.fills: dict[Storage, ir.Attribute] = {}
        self.remaps: dict[Storage, Remap] = {}
        self.finishers: dict[object, Callable[[], None]] = {}
        """What to do once all the uses of the kernel's buffers are known."""
        self.own_tensors: dict[str, Buffer] = {}
        self.is_cooperative = False
        self.has_wgmma_gemm = False
        self.has_instructions = False
        """Whether it has had PTX or C++ so far."""
        self.generator: Generator | None = None
        attributes = {
            "sym_name": attribute(self.symbol),
            "threads": attribute(math.prod(threads)),
            "grid": attribute([size if isinstance(size, int) else _dynamic() for size in grid]),
        }
        point, location = ir.InsertionPoint(trace.module.body), trace.location()
        kernel = ir.Operation.create("tile.kernel", [], [], attributes, None, 1, location, point)
        self.op = kernel.operation
        block = self.op.regions[0].blocks.append()
        self.scope = Scope(
            self.op, block, ir.InsertionPoint(block), None, range(math.prod(threads))
        )
        for param in trace.params:
            self.argument(param)

    def argument(self, param: Storage | Symbol) -> ir.Value:
        key = param.name if _is_size(param) else id(param)
        if key not in self.arguments:
            if not isinstance(key, str) and not any(param is own for own in current().params):
                raise refusal(f"`{param.name}` belongs to another function")
            kind = param.type if isinstance(param, Storage) else param.dtype.mlir()
            self.arguments[key] = param, self.scope.block.add_argument(kind, self.op.location)
        return self.arguments[key][1]

    @contextmanager
    def at_top(self, when: bool = True) -> Iterator[None]:
        """Builds at the top level of the kernel, ahead of the statement that is being built."""
        scope = current().inner
        while scope.parent is not None and scope.parent is not self.scope:
            scope = scope.parent
        if when and scope is not self.scope:
            with current().before(scope):
                yield
        else:
            yield

    def adopt(self, alloc: ir.Operation, home: Scope, name: str) -> Scope:
        """Moves an allocation to the top level, since it is used after its block has ended."""
        if home.nest is not None:
            raise refusal(f"`{name}` belongs to one iteration of a `T.Parallel` that has ended")
        while home.parent is not None and home.parent is not self.scope:
            home = home.parent
        if home.parent is None:
            raise refusal(
                f"`{name}` was allocated in another kernel",
                help="pass data between kernels in a `T.alloc_global` buffer",
            )
        alloc.move_before(self.scope.block.operations[0])
        return self.scope

    def close(self) -> None:
        """Drops the arguments that nothing uses and describes the rest."""
        current().sweep()
        for finish in self.finishers.values():
            finish()
        for number, (key, (_, value)) in reversed(list(enumerate(self.arguments.items()))):
            if next(iter(value.uses), None) is None:
                self.scope.block.erase_argument(number)
                del self.arguments[key]
        described = [self._describe(param) for param, _ in self.arguments.values()]
        self.op.attributes["arg_attrs"] = ir.ArrayAttr.get(described)

    def _describe(self, param: Storage | Symbol) -> ir.Attribute:
        facts = {NAME: attribute(param.name)}
        if isinstance(param, Symbol):
            # A launch does not check a size that is also a scalar argument.
            is_size = param.is_size and all(param.name != own.name for own in current().params)
            return ir.DictAttr.get(facts | ({SIZE: attribute(True)} if is_size else {}))
        if param.strides is not None:
            facts[STRIDES] = attribute([s if isinstance(s, int) else -1 for s in param.strides])
        named = [size.name if _is_size(size) else None for size in param.shape]
        keys: list[object] = list(self.arguments)
        if any(name in keys for name in named):
            facts[SIZES] = attribute([keys.index(n) if n in keys else -1 for n in named])
        axes = {size.name: axis for axis, size in enumerate(self.grid) if _is_size(size)}
        if any(name in axes for name in named):
            facts[GRID_AXES] = attribute([axes.get(name or "", -1) for name in named])
        if param in self.fills:
            facts[FILL] = self.fills[param]
        return ir.DictAttr.get(facts)


def _is_size(value: object) -> TypeGuard[Symbol]:
    return isinstance(value, Symbol) and value.is_size


def _dynamic() -> int:
    return int(ir.ShapedType.get_dynamic_size())


class Kernel(Region):
    """`with T.Kernel(gx, gy, threads=128) as (bx, by)` holds the program of one block."""

    def __init__(
        self, *blocks: Any, threads: Any = None, cluster_dims: Any = None, prelude: Any = None
    ) -> None:
        self.prelude = prelude
        if len(blocks) > len(MAX_GRID):
            raise refusal(f"a grid has at most three dimensions, not {len(blocks)}")
        self.grid = tuple(integer(size, "the size of a grid") for size in blocks or (1,))
        for axis, size in enumerate(self.grid):
            if isinstance(size, int) and not 0 <= size <= MAX_GRID[axis]:
                raise refusal(f"axis {axis} of a grid has 0 to {MAX_GRID[axis]} blocks, not {size}")
        counts = (
            threads if isinstance(threads, tuple | list) else [128 if threads is None else threads]
        )
        self.threads = tuple(static_int(count, "the number of threads", 1) for count in counts)
        if not 1 <= len(counts) <= 3 or math.prod(self.threads) > MAX_BLOCK_THREADS:
            raise refusal(
                f"a block has at most {MAX_BLOCK_THREADS} threads in one to three dimensions, "
                f"not {'x'.join(map(str, self.threads))}"
            )
        cluster = cluster_dims if isinstance(cluster_dims, tuple | list) else [cluster_dims or 1]
        self.cluster, *others = (static_int(n, "the size of a cluster", 1) for n in cluster)
        if math.prod(others) != 1:
            raise refusal("a cluster can span only the first axis of the grid")

    @contextmanager
    def opened(self) -> Iterator[Any]:
        if in_kernel():
            raise refusal("a kernel cannot start inside another", help="put one after the other")
        trace, launch = current(), Launch(self.grid, self.threads)
        trace.launches.append(launch)
        if self.cluster > 1:
            launch.op.attributes[CLUSTER] = attribute(self.cluster)
        with trace.inside(launch.scope):
            if self.prelude is not None:
                from .cuda import import_source

                import_source(self.prelude)
            blocks = tuple(get_block_binding(axis) for axis in range(len(self.grid)))
            yield blocks if len(blocks) > 1 else blocks[0]
            launch.close()


def ClusterKernel(*blocks: Any, cluster_dims: Any, threads: Any = None) -> Kernel:
    """A kernel whose blocks form clusters along the first axis."""
    return Kernel(*blocks, threads=threads, cluster_dims=cluster_dims)


def _identifier(name: str, **attributes: int) -> Scalar:
    trace, key = current(), (name, *attributes.values())
    value = trace.once(key, lambda: trace.value(name, [], int32.mlir(), attributes))
    return Scalar(int32, value, linear=opaque(key))


def _axis(dim: Any) -> int:
    if (axis := static_int(dim, "an axis", 0)) > 2:
        raise refusal(f"an axis is 0, 1 or 2, not {axis}")
    return axis


def thread_id() -> Scalar:
    """The thread's number in the block, with the first axis running fastest."""
    return _identifier("tile.thread_id")


def get_thread_extent(dim: int = 0) -> int:
    return get_thread_extents()[_axis(dim)]


def get_thread_extents() -> list[int]:
    return [*current().launch.threads, 1, 1][:3]


def get_thread_binding(dim: int = 0) -> Scalar:
    """The thread's index along one axis of the block."""
    extents, axis = get_thread_extents(), _axis(dim)
    index = thread_id() // math.prod(extents[:axis])
    return cast(index if math.prod(extents[axis + 1 :]) == 1 else index % extents[axis], int32)


def get_thread_bindings() -> list[Scalar]:
    return [get_thread_binding(axis) for axis in range(3)]


def get_block_extent(dim: int = 0) -> Size:
    return get_block_extents()[_axis(dim)]


def get_block_extents() -> list[Size]:
    return [*current().launch.grid, 1, 1][:3]


def get_block_binding(dim: int = 0) -> Scalar:
    """The block's index along one axis of the grid."""
    if _axis(dim) >= len(current().launch.grid):
        return cast(0, int32)
    return cast(_identifier("tile.block_id", axis=_axis(dim)), current().index_type)


def get_block_bindings() -> list[Scalar]:
    return [get_block_binding(axis) for axis in range(len(current().launch.grid))]


def block_rank_in_cluster() -> Scalar:
    return _identifier("tile.cluster_rank")


class ws(Region):
    """`with T.ws(0, 1)` runs its body on those warpgroups alone."""

    def __init__(self, *warpgroups: Any) -> None:
        groups = sorted({static_int(group, "a warpgroup's number", 0) for group in warpgroups})
        if not groups or groups[-1] - groups[0] >= len(groups):
            raise refusal(f"`T.ws` takes one or more neighbouring warpgroups, not {groups}")
        self.threads = range(groups[0] * WARPGROUP_THREADS, (groups[-1] + 1) * WARPGROUP_THREADS)
        self.scope: Scope | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        trace = collective("`T.ws`")
        have = trace.inner.threads
        first, last = self.threads.start, min(self.threads.stop, have.stop)
        if first < have.start or self.threads.stop - WARPGROUP_THREADS >= have.stop:
            raise refusal(
                f"`T.ws` asks for threads {first} to {self.threads.stop - 1}, "
                f"but only {have.start} to {have.stop - 1} run here"
            )
        role = trace.effect("tile.role", regions=1, attributes={"first": first, "last": last})
        self.scope = trace.new_scope(role, role.regions[0].blocks.append(), "tile.yield")
        self.scope.threads = range(first, last)
        with trace.inside(self.scope):
            yield


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Walks the grid in panels of this many blocks, so that neighbours share data in L2."""
    if order not in ("row", "column", "col"):
        raise refusal(f'the order is "row" or "column", not {order!r}')
    if enable:
        attributes = current().launch.op.attributes
        attributes[PANEL] = attribute(static_int(panel_size, "the panel size", 1))
        attributes[PANEL_AXIS] = attribute(1 if order == "row" else 0)


def annotate_min_blocks_per_sm(n: int) -> None:
    """Budgets registers and shared memory so that this many blocks fit on an SM."""
    count = static_int(n, "the number of blocks", 1)
    current().launch.op.attributes[BLOCKS_PER_SM] = attribute(count)


def annotate_safe_value(safe_value_map: dict[Any, Any]) -> None:
    """Sets what reads outside each tensor give, throughout this kernel."""
    for tensor, value in safe_value_map.items():
        storage = buffer_of(tensor, "what has a safe value").storage
        if storage.space != "global" or storage.parent is not None:
            raise refusal(f"only a tensor has a safe value, and `{storage.name}` is not one")
        if storage.carrier is not None:
            raise refusal(f"a tensor of {storage.dtype} has no safe value but zero")
        number = cast(value, storage.dtype).known("a safe value")
        current().launch.fills[storage] = constant_attribute(number, storage.dtype)
