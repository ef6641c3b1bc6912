"""Functions whose bodies are walked: macros, nested functions, and the function being built."""

from __future__ import annotations

import ast
import functools
import inspect
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tilewright_ir.diagnostics import Span

from ...errors import CompileError, Error
from ...source_errors import render
from ..buffers import Cell, Element
from ..places import Cursor, cursor, here, is_ours, line_span, refusal
from ..scalars import NotConstant
from ..specs import Ref
from . import loops, statements  # noqa: F401 (they register their rules)
from .branches import has_exited, run_block, thread_return
from .expressions import assign, evaluate, loaded, rule
from .frames import RESULT, RETURN, SKIP, Frame, Lessons, Restart, Slot, Unusable, Walk, walking
from .source import Source, source_of, surroundings

MAX_CALL_DEPTH = 48
MAX_WALKS = 64

_MISUSES = (TypeError, ValueError, AttributeError)


@contextmanager
def new_frame(source: Source, outer: Frame | Mapping[str, Any], walk: Walk) -> Iterator[Frame]:
    """A frame at the function's first line. Python's errors under it become ours."""
    calls = here() if cursor.get() else ()
    frame = Frame(walk, Cursor(source.file, source.lines, source.node, calls), outer)
    if walk.calls >= MAX_CALL_DEPTH:
        raise refusal(
            f"calls nest more than {MAX_CALL_DEPTH} deep",
            help="calls are inlined, so recursion must end on a compile-time condition",
        )
    walk.calls += 1
    tokens = cursor.set(frame.cursor), walking.set(walk)
    try:
        yield frame
    except (Error, Restart):
        raise
    except RecursionError:
        raise CompileError(render(frame.cursor.spans(), "this is nested too deeply")) from None
    except Exception as error:
        helpers, node = _helper_lines(error), frame.cursor.node
        text = f"{type(error).__name__}: {error}"
        if isinstance(error, AttributeError) and "Tilewright" in str(error):
            text = str(error)
        elif isinstance(node, ast.Call) and not helpers and isinstance(error, _MISUSES):
            text = f"`{ast.unparse(node.func)}` cannot take these arguments: {error}"
        raise CompileError(render(helpers + frame.cursor.spans(), text)) from error
    finally:
        walk.calls -= 1
        cursor.reset(tokens[0])
        walking.reset(tokens[1])


def _helper_lines(error: Exception) -> tuple[Span, ...]:
    """Where in plain Python code of the author's an error arose, innermost first."""
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    library = (inspect.getfile(inspect).removesuffix("inspect.py"), "<")
    own = [
        (file, line) for file, line in frames if not is_ours(file) and not file.startswith(library)
    ]
    return tuple(line_span(file, line) for file, line in reversed(own))


def run_body(node: ast.FunctionDef | ast.Lambda, frame: Frame) -> Any:
    if isinstance(node, ast.Lambda):
        return evaluate(node.body, frame)
    run_block(node.body, frame)
    if has_exited(frame):
        return thread_return(frame.jump(RETURN))
    result = frame.slots.get(RESULT, Slot(None)).value
    if isinstance(result, Unusable):
        raise result.error()
    if result is not None and frame.jump(SKIP) is not True:
        raise refusal("this function returns a value on only some paths")
    return result


class Macro:
    """A function that is inlined where it is called, with run-time `if`, `for` and `while`."""

    def __init__(
        self,
        source: Source,
        signature: inspect.Signature,
        outer: Callable[[], Frame | Mapping[str, Any]],
    ) -> None:
        self._source, self.__signature__, self._outer = source, signature, outer
        self.__name__ = getattr(source.node, "name", "<lambda>")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The defaults of a Python function can be reassigned.
        function = vars(self).get("__wrapped__")
        signature = self.__signature__ if function is None else inspect.signature(function)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise refusal(f"`{self.__name__}` cannot take these arguments: {error}") from None
        bound.apply_defaults()
        values = {name: self._passed(name, value) for name, value in bound.arguments.items()}
        walk = walking.get() or Walk(Lessons(), is_only=True)
        with new_frame(self._source, self._outer(), walk) as frame:
            frame.slots.update((name, Slot(value)) for name, value in values.items())
            result = run_body(self._source.node, frame)
            if walk.is_only and walk.lessons.are_new:
                raise refusal(
                    "under a `T.Builder`, a loop cannot change the type of a variable",
                    help="give it its type before the loop, as in `total = T.float32(0)`",
                )
        return result

    def _passed(self, name: str, value: Any) -> Any:
        annotation = self.__signature__.parameters[name].annotation
        if annotation is not Ref and not str(annotation).partition("[")[0].endswith(".Ref"):
            return loaded(value)
        place = value.cell if isinstance(value, Element) else value
        if not isinstance(place, Cell):
            raise refusal(
                f"`{name}` of `{self.__name__}` is a `T.Ref`, so it needs a variable or an element"
            )
        return place


def macro(function: Callable[..., Any]) -> Macro:
    """Makes a function usable in kernels: each call is inlined."""
    outer = functools.partial(surroundings, function)
    made = Macro(source_of(function), inspect.signature(function), outer)
    functools.update_wrapper(made, function)
    return made


def _signature(arguments: ast.arguments, frame: Frame) -> inspect.Signature:
    kinds = inspect.Parameter

    def parameter(arg: ast.arg, kind: Any, default: ast.expr | None = None) -> inspect.Parameter:
        value = kinds.empty if default is None else evaluate(default, frame)
        annotation = kinds.empty if arg.annotation is None else ast.unparse(arg.annotation)
        return kinds(arg.arg, kind, default=value, annotation=annotation)

    positional = [(arg, kinds.POSITIONAL_ONLY) for arg in arguments.posonlyargs]
    positional += [(arg, kinds.POSITIONAL_OR_KEYWORD) for arg in arguments.args]  # type: ignore[misc]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = [parameter(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
    found += [parameter(arguments.vararg, kinds.VAR_POSITIONAL)] if arguments.vararg else []
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    found += [parameter(arg, kinds.KEYWORD_ONLY, default) for arg, default in keywords]
    found += [parameter(arguments.kwarg, kinds.VAR_KEYWORD)] if arguments.kwarg else []
    return inspect.Signature(found)


@rule(ast.Lambda)
def _closure(node: ast.FunctionDef | ast.Lambda, frame: Frame) -> Macro:
    source = Source(frame.cursor.file, tuple(frame.cursor.lines), node)
    return Macro(source, _signature(node.args, frame), lambda: frame)


@rule(ast.FunctionDef)
def _definition(node: ast.FunctionDef, frame: Frame) -> None:
    function: Any = _closure(node, frame)
    for expression in reversed(node.decorator_list):
        decorator = evaluate(expression, frame)
        function = function if decorator is macro else decorator(function)
    assign(ast.copy_location(ast.Name(node.name, ast.Store()), node), function, frame, rebind=True)


def until_settled(walk_once: Callable[[Lessons], Any]) -> Any:
    """Walks a function until a walk learns nothing, and gives that walk's result."""
    lessons = Lessons()
    for _ in range(MAX_WALKS):
        lessons.are_new = False
        try:
            result = walk_once(lessons)
        except (CompileError, Restart) as error:
            loops = error.sources - lessons.unrolled if isinstance(error, NotConstant) else ()
            if not lessons.are_new and not loops:
                raise
            if not lessons.are_new:
                lessons.unrolled.update(loops)
                lessons.carried, lessons.breaking = {}, set()
        else:
            if not lessons.are_new:
                return result
        if lessons.drawn:
            raise CompileError(lessons.drawn[0])
        while lessons.changes:
            lessons.changes.popitem()[1].restore()
    raise refusal(
        f"the variables of this function's loops have not settled after {MAX_WALKS} attempts",
        help="hold them in `T.alloc_var`",
    )
