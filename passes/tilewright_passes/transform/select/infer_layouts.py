"""Decides which thread holds which element of every tile."""

from __future__ import annotations

import math
from collections.abc import Mapping

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, NamedLayout, place, remark
from tilewright_ir.layout import Layout, Shape, replicated
from tilewright_ir.targets import WARP_THREADS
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
from ...analysis.buffers import contiguous_dim
from ...analysis.effects import ELEMENT_OPS, accesses, has_side_effects, orders_memory
from ...analysis.fma import plan_fma
from ...analysis.layout_graph import Edge, Node, Preference, Traffic, solve
from ...analysis.operands import plan_product
from ...analysis.structure import (
    Op,
    body,
    carries,
    definer,
    int_of,
    is_defined_in,
    threads_of,
    users,
    walk,
)
from ...analysis.tensor_memory import transfer_layout
from ...analysis.work import body_cost, frequency
from ...base import KernelPass
from ...edit import after, erase_dead, is_unused, replace
from ...records import record
from .place_conversions import FREE, Conversions, place_of_conversion

_PINNED, _WHOLE, _RESULT, _OPERAND = range(4)


class InferLayouts(KernelPass):
    """Gives every tile and every `tile.parallel` a layout, and removes `tile.name`.

    It needs `via` on each gemm. Layouts spread from annotations, then from accumulators, then from
    register operands, in both directions. What none of them reaches is spread evenly for the widest
    memory accesses. Where two layouts meet, the border moves to where it costs least: out of loops,
    and to small or narrow tiles. There the tile is computed again if that is cheaper, or converted:

        %x = tile.read %buffer                   %x = tile.read %buffer -> #rows
                                           ->    %y = tile.read %buffer -> #columns
        tile.parallel ins(%x[i, j], %x[j, i])    tile.parallel ins(%x[i, j], %y[j, i])
    """

    name = "tile-infer-layouts"

    def apply(self, kernel: tile.KernelOp) -> None:
        _copy_free_tiles(kernel)
        everything = walk(kernel)
        loops = [op for op in everything if isinstance(op, tile.ParallelOp)]
        conversions = Conversions(kernel, loops)
        graph = _Graph(everything, conversions)
        solve(graph.nodes, graph.edges, graph.rounds)
        for value, node in graph.tiles.items():
            value.set_type(tile_type(node.shape, element_of(value), node.layout))
        for op, own, ports in graph.ops:
            _connect(op, own, ports, conversions)
        for op in walk(kernel, tile.NameOp):
            node = graph.tiles[op.result]
            assert node.layout is not None
            if not isinstance(definer(op.value), FREE) or not is_unused(op.result):
                _explain(op, node.layout, node.reason)
            replace(op, [op.value])
        if conversions.has_recomputed:
            erase_dead(kernel)


def _copy_free_tiles(kernel: tile.KernelOp) -> None:
    """Gives each use of a splat its own, so that one constant does not tie layouts together."""
    for op in walk(kernel, FREE):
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
    return _is_free(op.value) if isinstance(op, tile.NameOp) else isinstance(op, FREE)


@record
class _Port:
    """A tile operand or result, whose layout is a projection of its op's or else `fixed`."""

    number: int
    is_result: bool
    dims: Shape = ()
    fixed: Preference | None = None

    def value(self, op: Op) -> ir.Value:
        return (op.results if self.is_result else op.operands)[self.number]


class _Graph:
    """Tiles that control flow carries into one another share a node."""

    def __init__(self, everything: list[Op], conversions: Conversions) -> None:
        self.nodes: list[Node] = []
        self.edges: list[Edge] = []
        self.rounds: list[list[Preference]] = [[], [], [], []]
        self.tiles: dict[ir.Value, Node] = {}
        self.ops: list[tuple[Op, Node | None, list[_Port]]] = []
        self._bounds, self._conversions = Bounds(), conversions
        for group in _carried_together(everything):
            self.nodes.append(Node(shape_of(group[0]), _thread_count(group)))
            self.tiles.update(dict.fromkeys(group, self.nodes[-1]))
        for op in everything:
            if rule := self._RULES.get(type(op)):
                rule(self, op)

    def _node(self, op: Op, shape: Shape, threads: int | None = None) -> Node:
        self.nodes.append(Node(shape, threads or threads_of(op).count, frequency=frequency(op)))
        return self.nodes[-1]

    def _prefer(self, turn: int, node: Node, layout: Layout, reason: str) -> Preference:
        self.rounds[turn].append(Preference(node, layout, reason))
        node.is_constrained |= turn in (_PINNED, _RESULT)
        return self.rounds[turn][-1]

    def _fixed(
        self, turn: int, op: Op, number: int, is_result: bool, layout: Layout, reason: str
    ) -> _Port:
        node = self.tiles[_Port(number, is_result).value(op)]
        return _Port(number, is_result, fixed=self._prefer(turn, node, layout, reason))

    def _add(self, op: Op, node: Node | None, ports: list[_Port]) -> None:
        self.ops.append((op, node, ports))
        times = node.frequency if node else frequency(op)
        in_warps = threads_of(op).in_units_of(WARP_THREADS)
        for port in ports:
            value, end = port.value(op), port.fixed or node
            assert end is not None
            size, is_result = element_bytes(value), port.is_result
            edge = Edge(self.tiles[value], end, port.dims, is_result, size, in_warps, times)
            if not is_result:
                edge.frequency = frequency(place_of_conversion(value, edge.tile.threads, op))
                edge.recompute_cost = self._conversions.cost_from_nothing(value)
            self.edges.append(edge)

    def _pin(self, op: Op, node: Node, what: str) -> Layout | None:
        given = layout_from(op.layout)
        if (layout := given.repeated_for(node.threads)) is None:
            counts = f"it is for {given.threads} threads, and {node.threads} run this"
            text = f"the layout of {what} is not used, because {counts}"
            way_out = f"write it for {node.threads} threads"
            remark(op, "layout", text, taken=False, help=way_out, cost=0)
        else:
            self._prefer(_PINNED, node, layout, f"the layout of {what} is annotated")
        return layout

    def _name(self, op: tile.NameOp) -> None:
        if op.layout is None:
            return
        layout = self._pin(op, self.tiles[op.result], f"`{op.label.value}`")
        if not _is_free(op.value):
            node = self._node(op, shape_of(op.value), self.tiles[op.result].threads)
            if layout is not None:
                self._prefer(_PINNED, node, layout, f"`{op.label.value}` is annotated")
            dims = tuple(range(len(node.shape)))
            self._add(op, node, [_Port(0, False, dims), _Port(0, True, dims)])

    def _reshape(self, op: tile.ReshapeOp) -> None:
        ends, size = (self.tiles[op.value], self.tiles[op.result]), element_bytes(op.value)
        in_warps = threads_of(op).in_units_of(WARP_THREADS)
        self.edges.append(Edge(*ends, None, False, size, in_warps, frequency(op)))

    def _gemm(self, op: tile.GemmOp) -> None:
        if op.via is None:
            message = "this gemm has no instruction yet"
            raise KernelError(op.location, message, help="run tile-select-gemms first")
        plan = plan_fma(op) if op.via.value == "fma" else plan_product(op)
        where = f"the gemm at {place(op)}"
        ports = [self._fixed(_RESULT, op, 0, True, plan.result_layout, f"{where} accumulates so")]
        for number, layout in enumerate((plan.a_layout, plan.b_layout, plan.result_layout)):
            if layout and number < len(op.operands) and is_tile(op.operands[number]):
                turn = _RESULT if number == 2 else _OPERAND
                ports.append(self._fixed(turn, op, number, False, layout, f"{where} reads it so"))
        self._add(op, None, ports)

    def _parallel(self, op: tile.ParallelOp) -> None:
        node, count = self._node(op, tuple(op.shape)), len(op.operands)
        node.point_cost, node.runs_once = body_cost(op), has_side_effects(op)
        if op.layout is not None:
            self._pin(op, node, "this loop")
            node.runs_once &= not _is_for_each_copy(op, node.threads)
        variables = list(body(op).arguments)[: len(node.shape)]
        for access in walk(op, ELEMENT_OPS):
            if len(access.indices) and space_of(access.buffer) != "local":
                forms = [self._bounds.form(index).terms for index in access.indices]
                moving = {value for form in forms for value in form if is_defined_in(value, op)}
                idle = [n for n, v in zip(node.shape, variables, strict=True) if v not in moving]
                times = node.frequency / (math.prod(idle) if moving <= set(variables) else 1)
                inner = forms[contiguous_dim(access.buffer)]
                along = (dim for dim, index in enumerate(variables) if inner.get(index) == 1)
                node.traffic += [_traffic(dim, access, access.buffer, times) for dim in along]
                # Two elements to a byte.
                if element_bytes(access.buffer) == 1 and (whole := self._halved(inner)):
                    along = (dim for dim, index in enumerate(variables) if whole.get(index) == 1)
                    node.traffic += [
                        _traffic(dim, access, access.buffer, times / 2) for dim in along
                    ]
        maps = [tuple(dims) for dims in op.maps]
        inputs = [_Port(i, False, dims) for i, dims in enumerate(maps[:count])]
        self._add(op, node, inputs + [_Port(i, True, d) for i, d in enumerate(maps[count:])])

    def _halved(self, terms: Mapping[ir.Value, int]) -> Mapping[ir.Value, int] | None:
        """The terms of `x`, if `x // 2` is one of these."""
        for value, factor in terms.items():
            op = definer(value)
            if factor == 1 and isinstance(op, arith.FloorDivSIOp) and int_of(op.rhs) == 2:
                return self._bounds.form(op.lhs).terms
        return None

    def _along_axis(self, op: tile.ReduceOp | tile.UnstackOp | tile.StackOp) -> None:
        """The operands have the axis and the results lack it, or for a stack the reverse."""
        stacks, axis = isinstance(op, tile.StackOp), op.axis.value
        wholes, parts = (op.results, op.operands) if stacks else (op.operands, op.results)
        node = self._node(op, shape_of(wholes[0]))
        if isinstance(op, tile.ReduceOp):
            node.reduced_dim, node.point_cost, wholes = axis, body_cost(op), op.inputs
        else:
            node.gathered_dim = axis
        dims = tuple(range(len(node.shape)))
        ports = [_Port(i, stacks, dims) for i in range(len(wholes))]
        ports += [_Port(i, not stacks, dims[:axis] + dims[axis + 1 :]) for i in range(len(parts))]
        self._add(op, node, ports)

    def _transfer(self, op: Op) -> None:
        value, buffer = (op.result, op.source) if op.results else (op.value, op.target)
        if space_of(buffer) == "tmem":
            layout, reason = transfer_layout(op), f"tensor memory moves it so at {place(op)}"
            turn = _RESULT if op.results else _OPERAND
            self._add(op, None, [self._fixed(turn, op, 0, bool(op.results), layout, reason)])
        elif shape_of(value):
            along = contiguous_dim(buffer)
            self.tiles[value].traffic.append(_traffic(along, op, buffer, frequency(op)))

    def _element(self, op: Op) -> None:
        node, reason = self.tiles[op.value], f"every thread uses one element at {place(op)}"
        layout = replicated(node.shape, node.threads)
        ports = [self._fixed(_WHOLE, op, len(op.operands) - 1, False, layout, reason)]
        self._add(op, None, ports + [_Port(0, True, fixed=ports[0].fixed)] * is_tile(op.result))

    _RULES = {  # noqa: RUF012
        tile.NameOp: _name,
        tile.ReshapeOp: _reshape,
        tile.GemmOp: _gemm,
        tile.ParallelOp: _parallel,
        tile.ReduceOp: _along_axis,
        tile.UnstackOp: _along_axis,
        tile.StackOp: _along_axis,
        tile.ReadOp: _transfer,
        tile.WriteOp: _transfer,
        tile.ExtractOp: _element,
        tile.InsertOp: _element,
    }


def _is_for_each_copy(loop: tile.ParallelOp, threads: int) -> bool:
    """Whether it only writes local buffers, of which each thread that its layout names has one."""
    if loop.results or layout_from(loop.layout).threads != threads:
        return False
    is_own = all(space_of(a.buffer) == "local" for a in accesses(loop) if a.writes)
    return is_own and not any(orders_memory(op) for op in walk(loop) if not op.regions)


def _traffic(dim: int, op: Op, buffer: ir.Value, times: float) -> Traffic:
    writes = not isinstance(op, tile.LoadOp | tile.ReadOp)
    return Traffic(dim, element_bytes(buffer), space_of(buffer) == "global", times, writes)


def _passes_on(op: Op) -> bool:
    if isinstance(op, tile.NameOp):
        return op.layout is None or _is_free(op.value)
    return isinstance(op, tile.SettleOp | tile.InsertOp)


def _carried_together(everything: list[Op]) -> list[list[ir.Value]]:
    groups: dict[ir.Value, list[ir.Value]] = {}
    for op in everything:
        tied = [[result] for result in op.results]
        tied += [[*carry.source_values, *carry.targets] for carry in carries(op)]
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
        and not isinstance(op, (*FREE, tile.NameOp, tile.RoleOp, tile.YieldOp))
    ]
    holding = [op for op in working if not isinstance(op, tile.ExtractOp)]
    for op in holding:
        if threads_of(op) != threads_of(holding[0]):
            message = "this uses a tile that another range of threads holds"
            raise KernelError(op.location, message, help="pass it through shared memory")
    return max(threads_of(op).count for op in working or touching)


def _connect(op: Op, node: Node | None, ports: list[_Port], conversions: Conversions) -> None:
    """Converts the operands and results of `op` that are held otherwise than it needs."""
    own = None if node is None else node.working_layout
    if own is not None and isinstance(op, tile.ParallelOp):
        op.attributes["layout"] = layout_attr(own)
    for port in ports:
        value = port.value(op)
        layout = port.fixed.layout if port.fixed else own.project(port.dims)  # type: ignore[union-attr]
        held, needed = value.type, tile_type(shape_of(value), element_of(value), layout)
        if held == needed:
            continue
        if not port.is_result:
            op.operands[port.number] = conversions.converted(value, layout, op)
            continue
        value.set_type(needed)
        with after(op):
            converted = tile.ConvertOp(held, value)
        value.replace_all_uses_except(converted.result, converted.operation)


def _explain(op: tile.NameOp, layout: Layout, reason: str) -> None:
    name = op.label.value
    copies = f", {layout.replication} copies of each element" if layout.replication > 1 else ""
    text = f"`{name}` has {layout.registers} elements a thread{copies}, because {reason}"
    remark(op, "layout", text, layout=NamedLayout(name, shape_of(op.result), layout))
