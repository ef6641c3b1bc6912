"""Adds the barriers between ranges of threads that are the author's to write.

The compiler orders disjoint ranges only in a kernel where no role waits. Barriers everywhere would
hide the ones that it must derive, so they go only before ranges that share a buffer.
"""

import ast
import itertools
import re
from dataclasses import dataclass

_BUFFER = re.compile(r"\b(?:[sfv]|out)\d+\b")
_MBARRIER = re.compile(r"\b(?:full|done)\d+\b")
_VIEW = re.compile(r"(v\d+) = T\.reshape\((\w+)")


@dataclass(frozen=True)
class _Role:
    threads: frozenset
    buffers: frozenset
    path: tuple
    """The statement that starts each role from the outermost down to this one."""
    protocol: str | None
    """The mbarrier of the hand-written schedule that it belongs to."""


def _selected(node, threads):
    """Those of the threads that enter the statement's body."""
    if isinstance(node, ast.With):
        group = node.items[0].context_expr.args[0].value
        return frozenset(tx for tx in threads if tx // 128 == group)
    if isinstance(node, ast.If):
        test = compile(ast.Expression(node.test), "test", "eval")
        if test.co_names == ("tx",):
            return frozenset(tx for tx in threads if eval(test, {"tx": tx}))
    return threads


def _roles(node, threads, roots, path=(), protocol=None):
    if not (inside := _selected(node, threads)):
        return
    if inside != threads:
        names = _BUFFER.findall(ast.unparse(node))
        path = (*path, node)
        yield _Role(inside, frozenset(roots.get(name, name) for name in names), path, protocol)
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield from _roles(child, inside, roots, path, protocol)


def _all_roles(source):
    roots, starts = {}, {}
    for view, viewed in _VIEW.findall(source):
        roots[view] = roots.get(viewed, viewed)
    kernel = ast.parse(source).body[-1].body[0]
    everyone = frozenset(range(kernel.items[0].context_expr.keywords[0].value.value))
    for node in kernel.body:
        if not isinstance(node, ast.Assign) and (found := _MBARRIER.search(ast.unparse(node))):
            # A barrier inside a schedule could hold up the role that another waits for.
            start = starts.setdefault(found[0], node)
            yield from _roles(node, everyone, roots, (start,), found[0])
        else:
            yield from _roles(node, everyone, roots)


def with_ranges_ordered(source):
    if "mbarrier_wait" not in source:
        return source
    places = set()
    for role, other in itertools.permutations(_all_roles(source), 2):
        if role.protocol is not None and role.protocol == other.protocol:
            continue
        if role.threads.isdisjoint(other.threads) and role.buffers & other.buffers:
            places.add(next(node for node in role.path if node not in other.path))
    lines = source.split("\n")
    for node in sorted(places, key=lambda node: -node.lineno):
        lines.insert(node.lineno - 1, " " * node.col_offset + "T.sync_threads()")
    return "\n".join(lines)
