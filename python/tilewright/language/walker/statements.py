"""Simple statements."""

from __future__ import annotations

import ast
import operator

from ..arithmetic import truth
from ..captures.libraries import is_ours
from ..captures.states import Items, is_container
from ..casts import cast
from ..debugging import device_assert
from ..dtypes import DType
from ..loops import Loop
from ..places import refusal
from ..regions import Region, is_number
from ..scalars import Scalar
from ..trace import in_kernel
from .branches import leave_iteration, thread_return
from .changes import run_plain
from .expressions import (
    OPERATORS,
    assign,
    check_growth,
    combined,
    evaluate,
    get_attribute,
    get_item,
    loaded,
    rule,
    set_attribute,
    set_item,
    subscripted,
)
from .frames import Frame, Slot, Unusable, conditional_scope


def loop_break() -> object:
    """`break`, as a statement of its own."""
    return loop_break


@rule(ast.Expr)
def _expression(node: ast.Expr, frame: Frame) -> None:
    value = evaluate(node.value, frame)
    if value is loop_break:
        leave_iteration(ast.Break(), frame)
    elif isinstance(value, thread_return):
        value.leave(frame)
    elif isinstance(value, Region):
        raise refusal(
            f"this does nothing unless a `{'for' if isinstance(value, Loop) else 'with'}` opens it"
        )


@rule(ast.Pass)
def _pass(node: ast.Pass, frame: Frame) -> None:
    return


@rule(ast.Assign)
def _assign(node: ast.Assign, frame: Frame) -> None:
    value = evaluate(node.value, frame)
    for target in node.targets:
        assign(target, value, frame)


@rule(ast.AugAssign)
def _update(node: ast.AugAssign, frame: Frame) -> None:
    def updated(old: object) -> object:
        change = evaluate(node.value, frame)
        in_place = f"__i{OPERATORS[type(node.op)].__name__.rstrip('_')}__"
        if is_container(old):
            frame.walk.will_change(Items(old))
            if isinstance(change, Scalar):
                change = change.known(f"a number that acts on a Python {type(old).__name__}")
            check_growth(node.op, old, change)
            return getattr(operator, in_place)(old, change)
        if not is_ours(old) and hasattr(type(old), in_place):
            return run_plain(
                frame.walk, lambda: getattr(operator, in_place)(old, change), old, change
            )
        return combined(node.op, loaded(old), change, frame)

    target = node.target
    if isinstance(target, ast.Subscript):
        container, key = subscripted(target, frame)
        set_item(container, key, updated(loaded(get_item(container, key, frame))), frame)
    elif isinstance(target, ast.Attribute):
        owner = evaluate(target.value, frame)
        set_attribute(
            owner, target.attr, updated(loaded(get_attribute(owner, target.attr, frame))), frame
        )
    else:
        assign(target, updated(evaluate(target, frame)), frame)


@rule(ast.AnnAssign)
def _annotated(node: ast.AnnAssign, frame: Frame) -> None:
    """With a value, an element type casts it. Without one, it declares a parameter."""
    annotation, target = evaluate(node.annotation, frame), node.target
    if node.value is not None:
        value = evaluate(node.value, frame)
        casts = isinstance(annotation, DType) and is_number(value)
        assign(target, cast(value, annotation) if casts else value, frame)
    elif frame.is_entry and frame.walk.declare and (name := ast.unparse(target)) in frame.slots:
        frame.slots[name] = Slot(frame.walk.declare(name, frame.slots[name].value, annotation))


@rule(ast.Assert)
def _assert(node: ast.Assert, frame: Frame) -> None:
    test = truth(evaluate(node.test, frame))
    if test is True:
        return
    if test is not False and not in_kernel():
        if frame.walk.awaits_sizes():
            return
        test.known("an assertion outside a kernel", "move it under `with T.Kernel(...)`")
    message = ast.unparse(node.test) if node.msg is None else str(evaluate(node.msg, frame))
    marks_a_path = isinstance(node.test, ast.Constant) and conditional_scope() is not None
    if test is False and not marks_a_path:
        raise refusal(f"assertion failed: {message}")
    device_assert(test, message)


@rule(ast.Raise)
def _raise(node: ast.Raise, frame: Frame) -> None:
    error = None if node.exc is None else evaluate(node.exc, frame)
    kind = error if isinstance(error, type) else type(error)
    text = f"{kind.__name__}: {error}" if isinstance(error, Exception) else kind.__name__
    if (scope := conditional_scope()) is not None:
        advice = "under a run-time condition, use `assert`"
        raise Unusable(f"this raises {text}", advice, scope.guards).error()
    raise refusal(f"this raises {text}")


@rule(ast.Delete)
def _delete(node: ast.Delete, frame: Frame) -> None:
    for target in node.targets:
        if not isinstance(target, ast.Name):
            raise refusal("`del` can remove only names in a kernel's source")
        frame.slots[target.id] = Slot(Unusable(f"`{target.id}` was deleted"))
