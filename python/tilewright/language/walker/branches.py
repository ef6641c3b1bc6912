"""Blocks of statements, `if`, `with`, and the jumps out of them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from ...errors import CompileError
from ...source_errors import render
from ..arithmetic import logical_not, truth
from ..buffers import Buffer
from ..kernels import Kernel, ws
from ..loops import Loop
from ..places import here, refusal
from ..regions import Branch, Then, carried_out, is_at_hand, is_number, is_same
from ..scalars import Scalar
from ..trace import Scope, current
from .changes import entered
from .expressions import assign, evaluate, rule
from .frames import BREAK, JUMPS, RESULT, RETURN, SKIP, Frame, Slot, Unusable
from .source import assigned_names


def changeable(statements: Iterable[ast.AST]) -> list[str]:
    """The names that running these statements may rebind."""
    return [*sorted(frozenset().union(*map(assigned_names, statements))), *JUMPS, RESULT]


def run_block(statements: Sequence[ast.stmt], frame: Frame) -> None:
    for number, statement in enumerate(statements):
        if frame.jump(SKIP) is not False:
            rest = statements[number:]
            unless(SKIP, frame, changeable(rest), lambda rest=rest: run_block(rest, frame))  # type: ignore[misc]
            return
        frame.walk.step()
        evaluate(statement, frame)


def unless(jump: str, frame: Frame, names: list[str], body: Callable[[], None]) -> None:
    """Runs `body` in the threads that have not made this jump."""

    def stayed() -> None:
        frame.set_jumps(False, *JUMPS)
        body()

    branch(
        logical_not(frame.jump(jump)),
        frame,
        names,
        stayed,
        lambda: frame.set_jumps(True, jump, SKIP),
    )


def branch(
    test: bool | Scalar,
    frame: Frame,
    names: list[str],
    then: Callable[[], None],
    otherwise: Callable[[], None],
    has_else: bool = False,
) -> None:
    """Runs the side that `test` picks, or builds both and merges `names`."""
    if isinstance(test, bool):
        (then if test else otherwise)()
        return
    before, op = frame.snapshot(names), Branch(test)
    with op.then():
        then()
    first = frame.snapshot(names)
    frame.restore(before)
    with op.otherwise() if has_else else ExitStack():
        otherwise()
    _merge(op, frame, (first, frame.snapshot(names)))


def leaves(value: Any) -> list[Any]:
    """The parts of nested tuples."""
    return [leaf for item in value for leaf in leaves(item)] if type(value) is tuple else [value]


def rebuilt(like: Any, parts: list[Any]) -> Any:
    """The inverse of `leaves`, which uses up `parts`."""
    return tuple(rebuilt(item, parts) for item in like) if type(like) is tuple else parts.pop(0)


def are_numbers(*values: Any) -> bool:
    """Whether all are numbers, or tuples of numbers of one form."""
    forms = {repr(rebuilt(value, [0] * len(leaves(value)))) for value in values}
    return len(forms) == 1 and all(map(is_number, leaves(values)))


def _merge(op: Branch, frame: Frame, sides: Sequence[dict[str, Slot | None]]) -> None:
    guards = op.side(0).guards
    jumped = [(skip := side[SKIP]) is not None and skip.value is True for side in sides]
    pending: list[tuple[str, Any, tuple[Slot, ...]]] = []
    numbers: list[tuple[str, Any, Any]] = []
    for name in sides[0]:
        slots = [side[name] for side in sides]
        if slots[0] is slots[1]:
            continue
        # What a side that jumped left undefined, nothing will read.
        ignored = [
            (slot is None or isinstance(slot.value, Unusable)) and (left or name == RESULT)
            for slot, left in zip(slots, jumped, strict=True)
        ]
        present = tuple(
            s for s, skip in zip(slots, ignored, strict=True) if s is not None and not skip
        )
        values, is_complete = [slot.value for slot in present], len(present) + sum(ignored) == 2
        if not present:
            continue
        if len(values) == 2 and is_same(*values):
            frame.slots[name] = Slot(values[0], present)
        elif is_complete and are_numbers(*values):
            count, given = len(leaves(values[0])), iter(values)
            pairs = ([None] * count if skip else leaves(next(given)) for skip in ignored)
            numbers += [(name.lstrip("%"), yes, no) for yes, no in zip(*pairs, strict=True)]
            pending.append((name, values[0], present))
        elif hidden := _hidden_buffer(*present):
            frame.slots[name] = hidden
        else:
            frame.slots[name] = Slot(_unmerged(name, values, guards))
    merged = op.merged(numbers)
    for name, like, origins in pending:
        frame.slots[name] = Slot(rebuilt(like, merged), origins)


def _hidden_buffer(*slots: Slot) -> Slot | None:
    """A number that takes a buffer's name, and is used, has it only to the end of its region."""
    buffers = [slot for slot in slots if isinstance(slot.value, Buffer)]
    is_hidden = any(is_number(slot.value) and slot.was_read for slot in slots)
    return buffers[0] if buffers and is_hidden else None


def _unmerged(name: str, values: list[Any], guards: frozenset[object]) -> Any:
    if unusable := [value for value in values if isinstance(value, Unusable)]:
        return unusable[0]
    if len(values) == 2:
        subject = "the result" if name == RESULT else f"`{name}`"
        reason = f"{subject} depends on a run-time condition, which can choose only between numbers"
        return Unusable(reason, "use it inside the branches", guards)
    if are_numbers(values[0]):
        reason = f"`{name}` is assigned on only one side of a run-time condition"
        return Unusable(reason, "give it a value before the `if`", guards)
    return values[0]


@rule(ast.If)
def _if(node: ast.If, frame: Frame) -> None:
    # A chain of `elif` on compile-time conditions needs no recursion.
    while True:
        frame.cursor.node = node.test
        test = truth(evaluate(node.test, frame))
        if test is not False or len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
            break
        node = node.orelse[0]
    sides = (lambda: run_block(node.body, frame), lambda: run_block(node.orelse, frame))
    names = [] if isinstance(test, bool) else changeable([node])
    branch(test, frame, names, *sides, has_else=bool(node.orelse))


@rule(ast.With)
def _with(node: ast.With, frame: Frame) -> None:
    _run_under(node.items, node, frame)


def _run_under(items: Sequence[ast.withitem], node: ast.With, frame: Frame) -> None:
    from .loops import run_loop

    if not items:
        run_block(node.body, frame)
        return
    item, names = items[0], changeable([node])
    frame.cursor.node = item.context_expr
    manager, before = evaluate(item.context_expr, frame), frame.snapshot(names)
    if isinstance(manager, Loop):
        run_loop(
            manager, node, item.optional_vars, lambda: _run_under(items[1:], node, frame), frame
        )
        return
    if isinstance(manager, Then):
        branch(manager.test, frame, names, lambda: _run_under(items[1:], node, frame), lambda: None)
        return
    if isinstance(manager, Kernel):
        frame.walk.before_kernel()
    with entered(frame.walk, manager) as value:
        if item.optional_vars is not None:
            assign(item.optional_vars, value, frame, rebind=True)
        _run_under(items[1:], node, frame)
    if isinstance(manager, ws) and manager.scope is not None:
        _leave_role(manager.scope, before, frame)
    elif isinstance(manager, Kernel) and (frame.jump(SKIP) is not True or has_exited(frame)):
        # A run-time `return` ends the thread, not the function that launches kernels.
        frame.set_jumps(False, *JUMPS)
        frame.slots.pop(RESULT, None)
    for name, slot in frame.snapshot(names).items():
        if slot is not None and not all(map(is_at_hand, leaves(slot.value))):
            reason = f"`{name}` was computed under a `with` that has ended"
            frame.slots[name] = Slot(Unusable(reason, "compute it again, or keep it in a buffer"))


def _leave_role(scope: Scope, before: dict[str, Slot | None], frame: Frame) -> None:
    """Numbers that the role's threads changed stay as they were in the others."""
    for name, old in before.items():
        new = frame.slots.get(name)
        if new is None or new is old or (old is not None and is_same(old.value, new.value)):
            continue
        if old is not None and is_number(old.value) and is_number(new.value):
            value = carried_out(name.lstrip("%"), old.value, [(scope, new.value)])
            frame.slots[name] = Slot(value, (old, new))


def _jump(frame: Frame, *names: str) -> None:
    frame.set_jumps(True, SKIP, *names)


class thread_return:
    """Ends the thread, also from inside a macro. It is a statement of its own."""

    def __init__(self, test: bool | Scalar = True) -> None:
        self._test, spans = test, here()

        def refuse() -> None:
            message = "this ends threads, so it must be called as a statement of its own"
            raise CompileError(render(spans, message))

        current().launch.finishers[self] = refuse

    def leave(self, frame: Frame) -> None:
        def jump() -> None:
            frame.slots[RESULT] = Slot(thread_return)
            _jump(frame, BREAK, RETURN)

        del current().launch.finishers[self]
        branch(self._test, frame, changeable([]), jump, lambda: None)


def has_exited(frame: Frame) -> bool:
    """Whether the threads that have left the function did so by `thread_return`."""
    return frame.slots.get(RESULT, Slot(None)).value is thread_return


@rule(ast.Break, ast.Continue)
def leave_iteration(node: ast.stmt, frame: Frame) -> None:
    if not frame.loops:
        raise refusal("this stands in no loop of its own function")
    _jump(frame, *([] if isinstance(node, ast.Continue) else [BREAK]))


@rule(ast.Return)
def _return(node: ast.Return, frame: Frame) -> None:
    frame.slots[RESULT] = Slot(None if node.value is None else evaluate(node.value, frame))
    _jump(frame, BREAK, RETURN)
