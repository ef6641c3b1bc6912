"""Decides which thread holds which element of every tile."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, NamedLayout, place, remark
from tilewright_ir.layout import Layout, Shape, replicated
from tilewright_ir.types import (
    element_bytes,
    element_of,
    is_tile,
    layout_attr,
    layout_from,
    shape_of,
    space_of,
    tile_type,
)

from ...analysis.affine import Bounds
from ...analysis.effects import ELEMENT_OPS, has_side_effects
from ...analysis.layout_graph import Node, Traffic, Wish, link, solve
from ...analysis.operands import plan_product
from ...analysis.structure import (
    Op,
    ancestors,
    body,
    channels,
    definer,
    is_defined_in,
    threads_of,
    users,
    walk,
)
from ...analysis.tensor_memory import transfer_layout
from ...base import KernelPass
from ...edit import after, before, is_unused, replace

_FREE = (tile.SplatOp, tile.UndefOp)
"""Ops that make a tile in any layout, for any range of threads."""
_PINNED, _WHOLE, _RESULT, _OPERAND = range(4)


@dataclass(frozen=True)
class InferLayouts(KernelPass):
    """Gives every tile and every `tile.parallel` a layout, and removes `tile.name`.

    It needs `via` on each gemm. Layouts spread from annotations, then from accumulators, then from
    register operands, in both directions. What none of them reaches is spread evenly for the widest
    memory accesses. Where two layouts meet, it inserts a `tile.convert`.
    """

    name = "tile-infer-layouts"

    def apply(self, kernel: tile.KernelOp) -> None:
        _copy_free_tiles(kernel)
        graph = _Graph(kernel)
        solve(graph.nodes, graph.rounds)
        for value, node in graph.tiles.items():
            value.set_type(tile_type(node.shape, element_of(value), node.layout))
        for op, own, ports in graph.ops:
            _connect(op, own, ports)
        for op in walk(kernel, tile.NameOp):
            node = graph.tiles[op.result]
            assert node.layout is not None
            if not isinstance(definer(op.value), _FREE) or not is_unused(op.result):
                _explain(op, node.layout, node.reason)
            replace(op, [op.value])


def _copy_free_tiles(kernel: tile.KernelOp) -> None:
    """Gives each use of a splat its own, so that one constant does not tie layouts together."""
    for op in walk(kernel, _FREE):
        chain = [op] if is_tile(op.result) else []
        for current in chain:
            uses = [(use.owner, use.operand_number) for use in current.result.uses]
            for user, number in uses[1:]:
                with after(current):
                    user.operands[number] = _copy_of(current)
            chain += [user for user, _ in uses if isinstance(user, tile.NameOp)]


def _copy_of(op: Op) -> ir.Value:
    source = _copy_of(definer(op.value)) if isinstance(op, tile.NameOp) else None
    copy = op.clone()
    if source is not None:
        copy.operands[0] = source
    return copy.result


def _is_free(value: ir.Value) -> bool:
    op = definer(value)
    return _is_free(op.value) if isinstance(op, tile.NameOp) else isinstance(op, _FREE)


@dataclass(frozen=True)
class _Port:
    """A tile operand or result, whose layout is a projection of its op's or else `fixed`."""

    number: int
    is_result: bool
    dims: Shape = ()
    fixed: Layout | None = None


class _Graph:
    """Tiles that control flow carries into one another share a node."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self.nodes: list[Node] = []
        self.rounds: list[list[Wish]] = [[], [], [], []]
        self.tiles: dict[ir.Value, Node] = {}
        self.ops: list[tuple[Op, Node | None, list[_Port]]] = []
        self._bounds = Bounds()
        everything = walk(kernel)
        for group in _carried_together(everything):
            node = self._node(shape_of(group[0]), _thread_count(group))
            self.tiles.update(dict.fromkeys(group, node))
        for op in everything:
            if rule := self._RULES.get(type(op)):
                rule(self, op)

    def _node(self, shape: Shape, threads: int) -> Node:
        self.nodes.append(Node(shape, threads))
        return self.nodes[-1]

    def _wish(self, turn: int, node: Node, layout: Layout, reason: str) -> None:
        self.rounds[turn].append(Wish(node, layout, reason))

    def _add(self, op: Op, node: Node | None, ports: list[_Port]) -> None:
        self.ops.append((op, node, ports))
        for port in ports if node else ():
            value = (op.results if port.is_result else op.operands)[port.number]
            link(node, self.tiles[value], port.dims)  # type: ignore[arg-type]

    def _pin(self, op: Op, node: Node, what: str) -> Layout | None:
        given = layout_from(op.layout)
        if (layout := given.repeated_for(node.threads)) is None:
            counts = f"it is for {given.threads} threads, and {node.threads} run this"
            remark(op, "layout", f"the layout of {what} is not used, because {counts}", taken=False)
        else:
            self._wish(_PINNED, node, layout, f"the layout of {what} is annotated")
        return layout

    def _name(self, op: tile.NameOp) -> None:
        if op.layout is None:
            return
        layout = self._pin(op, self.tiles[op.result], f"`{op.label.value}`")
        if not _is_free(op.value):
            node = self._node(shape_of(op.value), self.tiles[op.result].threads)
            if layout is not None:
                self._wish(_PINNED, node, layout, f"`{op.label.value}` is annotated")
            dims = tuple(range(len(node.shape)))
            self._add(op, node, [_Port(0, False, dims), _Port(0, True, dims)])

    def _reshape(self, op: tile.ReshapeOp) -> None:
        source, result = self.tiles[op.value], self.tiles[op.result]
        source.reshapes.append(result)
        result.reshapes.append(source)

    def _gemm(self, op: tile.GemmOp) -> None:
        if op.via is None:
            message = "this gemm has no instruction yet"
            raise KernelError(op.location, message, help="run tile-select-gemms first")
        plan, where = plan_product(op), f"the gemm at {place(op)}"
        ports = [_Port(0, True, fixed=plan.result_layout)]
        self._wish(_RESULT, self.tiles[op.result], plan.result_layout, f"{where} accumulates so")
        for number, layout in enumerate((plan.a_layout, plan.b_layout, plan.result_layout)):
            if layout and number < len(op.operands) and is_tile(op.operands[number]):
                ports.append(_Port(number, False, fixed=layout))
                turn = _RESULT if number == 2 else _OPERAND
                self._wish(turn, self.tiles[op.operands[number]], layout, f"{where} reads it so")
        self._add(op, None, ports)

    def _parallel(self, op: tile.ParallelOp) -> None:
        node, count = self._node(tuple(op.shape), threads_of(op).count), len(op.operands)
        if op.layout is not None:
            self._pin(op, node, "this loop")
        variables = list(body(op).arguments)[: len(node.shape)]
        for access in walk(op, ELEMENT_OPS):
            if len(access.indices) and space_of(access.buffer) != "local":
                last = self._bounds.form(access.indices[len(access.indices) - 1]).terms
                along = (dim for dim, index in enumerate(variables) if last.get(index) == 1)
                node.traffic += [_traffic(dim, access.buffer) for dim in along]
        maps = [tuple(dims) for dims in op.maps]
        inputs = [_Port(i, False, dims) for i, dims in enumerate(maps[:count])]
        self._add(op, node, inputs + [_Port(i, True, d) for i, d in enumerate(maps[count:])])

    def _reduce(self, op: tile.ReduceOp) -> None:
        node = self._node(shape_of(op.operands[0]), threads_of(op).count)
        node.reduced_dim, dims = op.axis.value, tuple(range(len(node.shape)))
        kept = tuple(dim for dim in dims if dim != node.reduced_dim)
        numbers = range(len(op.results))
        ports = [_Port(i, False, dims) for i in numbers] + [_Port(i, True, kept) for i in numbers]
        self._add(op, node, ports)

    def _transfer(self, op: Op) -> None:
        value, buffer = (op.result, op.source) if op.results else (op.value, op.target)
        if space_of(buffer) == "tmem":
            layout, reason = transfer_layout(op), f"tensor memory moves it so at {place(op)}"
            self._wish(_RESULT if op.results else _OPERAND, self.tiles[value], layout, reason)
            self._add(op, None, [_Port(0, bool(op.results), fixed=layout)])
        elif shape_of(value):
            self.tiles[value].traffic.append(_traffic(len(shape_of(value)) - 1, buffer))

    def _element(self, op: Op) -> None:
        node = self.tiles[op.value]
        layout = replicated(node.shape, node.threads)
        self._wish(_WHOLE, node, layout, f"every thread uses one element at {place(op)}")
        ports = [_Port(len(op.operands) - 1, False, fixed=layout)]
        self._add(op, None, ports + [_Port(0, True, fixed=layout)] * is_tile(op.result))

    _RULES = {  # noqa: RUF012
        tile.NameOp: _name,
        tile.ReshapeOp: _reshape,
        tile.GemmOp: _gemm,
        tile.ParallelOp: _parallel,
        tile.ReduceOp: _reduce,
        tile.ReadOp: _transfer,
        tile.WriteOp: _transfer,
        tile.ExtractOp: _element,
        tile.InsertOp: _element,
    }


def _traffic(dim: int, buffer: ir.Value) -> Traffic:
    return Traffic(dim, element_bytes(buffer), 4 if space_of(buffer) == "global" else 1)


def _passes_on(op: Op) -> bool:
    if isinstance(op, tile.NameOp):
        return op.layout is None or _is_free(op.value)
    return isinstance(op, tile.SettleOp | tile.InsertOp)


def _carried_together(everything: list[Op]) -> list[list[ir.Value]]:
    groups: dict[ir.Value, list[ir.Value]] = {}
    for op in everything:
        tied = [[result] for result in op.results]
        tied += [[*channel.source_values, *channel.targets] for channel in channels(op)]
        tied += [[op.value, op.result]] if _passes_on(op) else []
        for values in (values for values in tied if is_tile(values[0])):
            parts = {id(g): g for g in (groups.setdefault(value, [value]) for value in values)}
            largest, *others = sorted(parts.values(), key=len, reverse=True)
            for other in others:
                largest += other
                groups.update(dict.fromkeys(other, largest))
    return list({id(group): group for group in groups.values()}.values())


def _thread_count(group: list[ir.Value]) -> int:
    """Control flow and constants may stand outside the role that holds a tile; other ops do not."""
    touching = [op for value in group for op in (definer(value), *users(value)) if op is not None]
    working = [
        op
        for op in touching
        if op.operation.name.startswith("tile.")
        and not isinstance(op, (*_FREE, tile.NameOp, tile.RoleOp, tile.YieldOp))
    ]
    holding = [op for op in working if not isinstance(op, tile.ExtractOp)]
    for op in holding:
        if threads_of(op) != threads_of(holding[0]):
            message = "this uses a tile that another range of threads holds"
            raise KernelError(op.location, message, help="pass it through shared memory")
    return max(threads_of(op).count for op in working or touching)


def _connect(op: Op, node: Node | None, ports: list[_Port]) -> None:
    """Converts the operands and results of `op` that are held otherwise than it needs."""
    own = None if node is None else node.layout
    if isinstance(op, tile.ParallelOp):
        assert node is not None and own is not None
        own = own.without_copies(node.shape) if has_side_effects(op) else own
        op.attributes["layout"] = layout_attr(own)
    for port in ports:
        value = (op.results if port.is_result else op.operands)[port.number]
        layout = port.fixed or own.project(port.dims)  # type: ignore[union-attr]
        held, needed = value.type, tile_type(shape_of(value), element_of(value), layout)
        if held == needed:
            continue
        if not port.is_result:
            with before(_collective_place(op, value, layout.threads)):
                op.operands[port.number] = _converted(value, needed)
            continue
        value.set_type(needed)
        with after(op):
            converted = tile.ConvertOp(held, value)
        value.replace_all_uses_except(converted.result, converted.operation)


def _collective_place(op: Op, value: ir.Value, threads: int) -> Op:
    """A statement that all holders of `value` reach. Any one of them may read an element."""
    if not isinstance(op, tile.ExtractOp):
        return op
    outward = [op, *takewhile(lambda outer: not is_defined_in(value, outer), ancestors(op))]
    return next((outer for outer in outward[::-1] if threads_of(outer).count == threads), op)


def _converted(value: ir.Value, needed: ir.Type) -> ir.Value:
    source = definer(value)
    while isinstance(source, tile.NameOp):
        source = definer(source.value)
    if isinstance(source, _FREE):
        copy = source.clone()
        copy.result.set_type(needed)
        return copy.result
    if isinstance(source, tile.ConvertOp) and source.value.type == needed:
        return source.value
    return tile.convert(needed, value)


def _explain(op: tile.NameOp, layout: Layout, reason: str) -> None:
    name = op.label.value
    copies = f", {layout.replication} copies of each element" if layout.replication > 1 else ""
    text = f"`{name}` has {layout.registers} elements a thread{copies}, because {reason}"
    remark(op, "layout", text, layout=NamedLayout(name, shape_of(op.result), layout))
