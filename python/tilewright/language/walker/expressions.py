"""Expressions, and the targets that values are assigned to."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, TypeGuard

import numpy as np

from ..arithmetic import any_of, logical_not, truth
from ..buffers import Buffer, Cell, Element, Variable
from ..captures.attributes import attribute_code, descriptor
from ..captures.states import Items, attribute_state, is_container
from ..cuda import Address
from ..places import Node, refusal
from ..regions import choose, if_then_else, is_number
from ..scalars import Scalar, operand
from ..schedules import Barriers
from .changes import call_plain, is_plain, iterated, run_plain, runs_code
from .frames import Frame, Slot, check_entries
from .python_builtins import call

MAX_INTEGER_BITS = 65536

_RULES: dict[type, Callable[[Any, Frame], Any]] = {}

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: logical_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: _contains(items, item),
    ast.NotIn: lambda item, items: logical_not(_contains(items, item)),
}


def rule(*kinds: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def evaluate(node: Node, frame: Frame) -> Any:
    """Runs an expression or a statement. After an error the cursor stays where that arose."""
    cursor = frame.cursor
    outer, cursor.node = cursor.node, node
    if type(node) not in _RULES:
        raise unsupported(node)
    result = _RULES[type(node)](node, frame)
    cursor.node = outer
    return result


def unsupported(node: ast.AST) -> Exception:
    word = type(node).__name__.lower().removesuffix("def").removesuffix("star")
    word = {"importfrom": "import", "yieldfrom": "yield"}.get(word, word)
    word = "async" if word.startswith("async") else word
    return refusal(
        f"`{word}` is not supported in a kernel's source",
        help="do that in plain Python, outside the function or in a helper that it calls",
    )


def _is_variable(value: Any) -> TypeGuard[Cell]:
    return isinstance(value, Cell) and not isinstance(value, Address)


def loaded(value: Any) -> Any:
    """A variable gives the value that it has now."""
    return value.read() if _is_variable(value) else value


def _python(value: Any) -> Any:
    """A constant scalar as the Python number that it is."""
    return value.number if isinstance(value, Scalar) and value.number is not None else value


def _contains(items: Any, item: Any) -> Any:
    if isinstance(items, range) and items and isinstance(item, Scalar):
        low, high = sorted((items[0], items[-1]))
        return (item >= low) & (item <= high) & (item % abs(items.step) == low % abs(items.step))
    if isinstance(item, Scalar) and item.number is None:
        return any_of(*(item == other for other in items))
    if isinstance(items, list | tuple) and any(isinstance(other, Scalar) for other in items):
        return any_of(*(other == item for other in items))
    return _python(item) in items


def combined(kind: ast.AST, left: Any, right: Any, frame: Frame) -> Any:
    if isinstance(left, Buffer) or isinstance(right, Buffer):
        operand(left), operand(right)
    if isinstance(left, list | tuple | str) and isinstance(right, Scalar):
        right = right.known(f"a number that acts on a Python {type(left).__name__}")
    check_growth(kind, left, right)
    return frame.walk.made(_operate(kind, frame, left, right))


def _operate(kind: ast.AST, frame: Frame, *operands: Any) -> Any:
    active = [] if isinstance(kind, ast.Is | ast.IsNot) else filter(runs_code, operands)
    return run_plain(frame.walk, lambda: OPERATORS[type(kind)](*operands), *active)


def check_growth(kind: ast.AST, left: Any, right: Any) -> None:
    """Refuses an operation on Python values whose result would be too large to make."""
    for items, other in ((left, right), (right, left)):
        if isinstance(items, list | tuple | str) and isinstance(kind, ast.Add | ast.Mult):
            more = len(other) if isinstance(other, Sized) else 0
            check_entries(len(items) * other if isinstance(other, int) else len(items) + more)
    if type(left) is int and type(right) is int:
        growth: dict[type, int] = {ast.Pow: (abs(left).bit_length() - 1) * right, ast.LShift: right}
        if growth.get(type(kind), left.bit_length() + right.bit_length()) > MAX_INTEGER_BITS:
            raise refusal(f"this integer has more than {MAX_INTEGER_BITS} bits")


@rule(ast.Constant)
def _constant(node: ast.Constant, frame: Frame) -> Any:
    return node.value


@rule(ast.Name)
def _name(node: ast.Name, frame: Frame) -> Any:
    return loaded(frame.lookup(node.id))


@rule(ast.Attribute)
def _attribute(node: ast.Attribute, frame: Frame) -> Any:
    return loaded(get_attribute(evaluate(node.value, frame), node.attr, frame))


def get_attribute(owner: Any, name: str, frame: Frame) -> Any:
    if (code := attribute_code(owner, name)) is None:
        return getattr(owner, name)
    return run_plain(frame.walk, lambda: getattr(owner, name), code, owner)


@rule(ast.BinOp)
def _binary(node: ast.BinOp, frame: Frame) -> Any:
    # A long sum leans left, so walking that edge in a loop saves Python's stack.
    chain = [node]
    while isinstance(chain[-1].left, ast.BinOp):
        chain.append(chain[-1].left)
    value = evaluate(chain[-1].left, frame)
    for link in reversed(chain):
        frame.cursor.node = link
        value = combined(link.op, value, evaluate(link.right, frame), frame)
    return value


@rule(ast.UnaryOp)
def _unary(node: ast.UnaryOp, frame: Frame) -> Any:
    return _operate(node.op, frame, evaluate(node.operand, frame))


@rule(ast.BoolOp)
def _boolean(node: ast.BoolOp, frame: Frame) -> Any:
    value = evaluate(node.values[0], frame)
    for right in node.values[1:]:
        sides = [lambda right=right: evaluate(right, frame), lambda left=value: left]
        value = choose(truth(value), *(sides if isinstance(node.op, ast.And) else sides[::-1]))
    return value


@rule(ast.Compare)
def _compare(node: ast.Compare, frame: Frame) -> Any:
    def from_link(number: int, left: Any) -> Any:
        right = evaluate(node.comparators[number], frame)
        holds = _operate(node.ops[number], frame, left, right)
        if number + 1 == len(node.ops):
            return holds
        return choose(holds, lambda: from_link(number + 1, right), lambda: holds)

    return from_link(0, evaluate(node.left, frame))


def _lazily(test: ast.expr, yes: ast.expr, no: ast.expr, frame: Frame) -> Any:
    return choose(evaluate(test, frame), lambda: evaluate(yes, frame), lambda: evaluate(no, frame))


@rule(ast.IfExp)
def _conditional(node: ast.IfExp, frame: Frame) -> Any:
    return _lazily(node.test, node.body, node.orelse, frame)


def _items(nodes: Sequence[ast.expr], frame: Frame) -> list[Any]:
    items = []
    for node in nodes:
        is_many = isinstance(node, ast.Starred)
        value = evaluate(node.value if isinstance(node, ast.Starred) else node, frame)
        items += list(iterated(frame.walk, value)) if is_many else [value]
        check_entries(len(items))
    return items


@rule(ast.Tuple, ast.List, ast.Set)
def _display(node: ast.Tuple | ast.List | ast.Set, frame: Frame) -> Any:
    kind = {ast.Tuple: tuple, ast.List: list, ast.Set: set}[type(node)]
    return frame.walk.made(kind(_items(node.elts, frame)))


@rule(ast.Dict)
def _dict(node: ast.Dict, frame: Frame) -> Any:
    entries: dict[Any, Any] = {}
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            entries.update(evaluate(value, frame))
        else:
            name = _python(evaluate(key, frame))
            entries[name] = evaluate(value, frame)
    return frame.walk.made(entries)


@rule(ast.Slice)
def _slice(node: ast.Slice, frame: Frame) -> slice:
    parts = (node.lower, node.upper, node.step)
    return slice(*(None if part is None else evaluate(part, frame) for part in parts))


def subscripted(node: ast.Subscript, frame: Frame) -> tuple[Any, Any]:
    """The container and the key."""
    container, key = evaluate(node.value, frame), evaluate(node.slice, frame)
    if isinstance(container, Element) and isinstance(container.cell, Variable):
        container = container.cell
    elif isinstance(container, Scalar):
        raise refusal("this is one number, which cannot be indexed")
    elif isinstance(container, list | tuple | dict | np.ndarray) and isinstance(key, Scalar):
        what = f"the index of a Python {type(container).__name__}"
        key = key.known(what, "keep the values in a buffer, which run-time numbers can index")
    return container, key


@rule(ast.Subscript)
def _subscript(node: ast.Subscript, frame: Frame) -> Any:
    container, key = subscripted(node, frame)
    return loaded(get_item(container, key, frame))


def get_item(container: Any, key: Any, frame: Frame) -> Any:
    if runs_code(container):
        return run_plain(frame.walk, lambda: container[key], container)
    return (
        frame.walk.made(container[key])
        if type(key) is slice and type(container) is list
        else container[key]
    )


@rule(ast.Call)
def _call(node: ast.Call, frame: Frame) -> Any:
    function = evaluate(node.func, frame)
    has_three = len(node.args) == 3 and not any(isinstance(a, ast.Starred) for a in node.args)
    if function is if_then_else and has_three and not node.keywords:
        return _lazily(node.args[0], node.args[1], node.args[2], frame)
    arguments = _items(node.args, frame)
    keywords: dict[str, Any] = {}
    for keyword in node.keywords:
        value = evaluate(keyword.value, frame)
        keywords.update(value if keyword.arg is None else {keyword.arg: value})
    frame.walk.step()
    if is_plain(function):
        action = functools.partial(call, function, arguments, keywords)
        return call_plain(frame.walk, function, action, (*arguments, *keywords.values()))
    return call(function, arguments, keywords)


def _bindings(generators: Sequence[ast.comprehension], frame: Frame) -> Iterator[None]:
    if not generators:
        yield
        return
    first = generators[0]
    for item in iterated(frame.walk, evaluate(first.iter, frame)):
        frame.walk.step()
        assign(first.target, item, frame, rebind=True)
        if all(evaluate(test, frame) for test in first.ifs):
            yield from _bindings(generators[1:], frame)


@rule(ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
def _comprehension(node: Any, frame: Frame) -> Any:
    inner = Frame(frame.walk, frame.cursor, frame)
    rounds = _bindings(node.generators, inner)
    if isinstance(node, ast.DictComp):
        pairs = ((_python(evaluate(node.key, inner)), evaluate(node.value, inner)) for _ in rounds)
        return frame.walk.made(dict(pairs))
    items = [evaluate(node.elt, inner) for _ in rounds]
    if isinstance(node, ast.GeneratorExp):
        frame.walk.note_birth(iterator := iter(items))
        return iterator
    return frame.walk.made(set(items) if isinstance(node, ast.SetComp) else items)


@rule(ast.JoinedStr)
def _text(node: ast.JoinedStr, frame: Frame) -> str:
    return "".join(evaluate(part, frame) for part in node.values)


@rule(ast.FormattedValue)
def _field(node: ast.FormattedValue, frame: Frame) -> str:
    value = evaluate(node.value, frame)
    if isinstance(value, Scalar):
        value = value.known("a number in an f-string", "print run-time values with `T.print`")
    convert = {"s": str, "r": repr, "a": ascii}.get(chr(max(node.conversion, 0)))
    spec = "" if node.format_spec is None else evaluate(node.format_spec, frame)
    return format(convert(value) if convert else value, spec)


@rule(ast.NamedExpr)
def _walrus(node: ast.NamedExpr, frame: Frame) -> Any:
    raise refusal("`:=` is not supported in a kernel's source", help="assign in a statement")


def _stores(old: Any, new: Any) -> TypeGuard[Cell]:
    """Whether assigning `new` where `old` is held stores to a variable."""
    return _is_variable(old) and not (_is_variable(new) or isinstance(new, Buffer))


def assign(target: ast.expr, value: Any, frame: Frame, rebind: bool = False) -> None:
    """With `rebind`, a name that stood for a variable no longer does."""
    outer, frame.cursor.node = frame.cursor.node, target
    if isinstance(target, ast.Name):
        _assign_name(target, value, frame, rebind)
    elif isinstance(target, ast.Tuple | ast.List):
        for part, item in _unpacked(target.elts, value, frame):
            assign(part, item, frame, rebind)
    elif isinstance(target, ast.Subscript):
        set_item(*subscripted(target, frame), value, frame)
    elif isinstance(target, ast.Attribute):
        set_attribute(evaluate(target.value, frame), target.attr, value, frame)
    else:
        raise unsupported(target)
    frame.cursor.node = outer


def _assign_name(target: ast.Name, value: Any, frame: Frame, rebind: bool) -> None:
    slot = frame.slots.get(name := target.id)
    if slot is not None and not rebind and _stores(slot.value, value):
        slot.value.write(value)
        return
    hides = slot is not None and not rebind and isinstance(slot.value, Buffer) and is_number(value)
    if hides and not _is_computed_with(target, frame):
        raise refusal(
            f"`{name}` is a buffer, and this would make it a number",
            help=f"assign to `{name}[...]`, or use `T.fill`",
        )
    if isinstance(value, Variable) or (isinstance(value, Buffer) and value.is_whole):
        value.storage.name_as(name)
    elif isinstance(value, Barriers):
        value.name_as(name)
    frame.slots[name] = Slot(value)


def _is_computed_with(target: ast.Name, frame: Frame) -> bool:
    """Whether later arithmetic or a macro takes the name, so that no subscript was forgotten."""
    return any(
        isinstance(child, ast.Name) and child.id == target.id and child.lineno > target.lineno
        for node in ast.walk(frame.function)
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.Assign | ast.AugAssign)
        or (isinstance(node, ast.Call) and isinstance(node.func, ast.Name))
        for child in ast.iter_child_nodes(node)
        if isinstance(getattr(child, "ctx", None), ast.Load)
    )


def _unpacked(
    targets: Sequence[ast.expr], value: Any, frame: Frame
) -> Iterator[tuple[ast.expr, Any]]:
    # One block or loop index may be written as a tuple of one.
    items = [value] if isinstance(value, Scalar) else list(iterated(frame.walk, value))
    parts = list(targets)
    for number, part in enumerate(parts):
        if isinstance(part, ast.Starred) and len(items) >= len(parts) - 1:
            end = number + len(items) - len(parts) + 1
            items[number:end], parts[number] = [items[number:end]], part.value
    if len(items) != len(parts):
        raise refusal(f"this names {len(parts)} values, but gets {len(items)}")
    return zip(parts, items, strict=True)


def set_item(container: Any, key: Any, value: Any, frame: Frame) -> None:
    if isinstance(container, Buffer | Variable):
        container[key] = value
        return
    old = container.get(key) if isinstance(container, dict) else get_item(container, key, frame)
    if _stores(old, value):
        old.write(value)
    elif is_container(container):
        frame.walk.will_change(Items(container))
        container[key] = value
    else:
        run_plain(frame.walk, lambda: operator.setitem(container, key, value), container)


def set_attribute(owner: Any, name: str, value: Any, frame: Frame) -> None:
    if (code := descriptor(owner, name)) is not None:
        run_plain(frame.walk, lambda: setattr(owner, name, value), code, owner)
        return
    if _stores(old := getattr(owner, name, None), value):
        old.write(value)
        return
    frame.walk.will_change(attribute_state(owner, name))
    setattr(owner, name, value)
