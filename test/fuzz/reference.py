"""What a generated kernel means: its own source, run with a `T` made of NumPy.

Every value is a whole number held in a float64, so any order of summation gives the same result and
outputs compare with `==`. A parallel loop runs once, on arrays of indices, and thread-level code
runs once, on the array of thread ids. It shares no code with the compiler.
"""

import ast
import functools
import inspect
import itertools
import re
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np

VARYING_NAMES = {"tx", "i", "j", "l"}
"""A condition that mentions one of these can differ between threads or iterations."""
UNWRITTEN = 6
"""What outputs hold before the kernel runs."""
EXACT = 2**20
"""Sums up to this are exact in float32, with room for the products in an expression."""
_EXACT_IN_FP8_PRODUCTS = 2**11
_REDUCTIONS = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "bitor": np.bitwise_or,
    "bitand": np.bitwise_and,
    "bitxor": np.bitwise_xor,
}
_UPDATES = ("T.atomic", "T.reducer_update", "T.update")
_EXTREMES = {"T.max({}, ": "maximum", "T.min({}, ": "minimum", "T.if_then_else({} < ": "maximum"}


class IllFormed(Exception):
    """The kernel has no single right result."""


def require(condition, what):
    if not np.all(condition):
        raise IllFormed(what)


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def rounded(values, dtype):
    values = np.asarray(values, np.float64)
    if "int" in dtype:
        limits = np.iinfo(dtype)
        require((values >= max(limits.min, -EXACT)) & (values <= min(limits.max, EXACT)), "range")
        return values
    most = min(float(ml_dtypes.finfo(numpy_type(dtype)).max), EXACT)
    require((abs(values) <= most) | (np.isinf(values) & (dtype == "float32")), "range")
    return values.astype(numpy_type(dtype)).astype(np.float64)


class Buffer:
    def __init__(self, language, data, dtype, space):
        self.language, self.data, self.dtype, self.space = language, data, dtype, space
        self.fill = 0

    @property
    def shape(self):
        return self.data.shape

    def at(self, key):
        """An element in each active thread or iteration, or else a window."""
        key = key if isinstance(key, tuple) else (key,)
        if self.space == "local":
            key = (self.language.thread_ids, *key)
        if not any(isinstance(index, slice) for index in key):
            return Place(self, key, self.language.active)
        spans = [
            np.arange(index.start or 0, size if index.stop is None else index.stop)
            for index, size in zip(key, self.shape, strict=True)
            if isinstance(index, slice)
        ]
        axes = iter(np.ix_(*spans))
        return Place(self, [next(axes) if isinstance(i, slice) else i for i in key], None)

    def __getitem__(self, key):
        place = self.at(key)
        if place.active is None:
            return place
        return place.read().astype(np.int64) if self.space == "indices" else place.read()

    def __setitem__(self, key, values):
        self.at(key).write(values)


@dataclass
class Place:
    buffer: Buffer
    indices: list
    active: object
    """None for a window, which the threads of a range access together."""

    @property
    def shape(self):
        return np.broadcast(*self.indices).shape

    def _located(self, *others):
        given = [np.asarray(index).astype(np.int64) for index in self.indices]
        arrays = np.broadcast_arrays(*given, *others)
        indices, inside = arrays[: len(given)], True
        for index, size in zip(indices, self.buffer.shape, strict=True):
            inside = inside & (index >= 0) & (index < size)
        if self.buffer.space not in ("global", "indices"):
            require(inside | ~np.asarray(self.active is None or self.active), "out of range")
        return indices, inside, arrays[len(given) :]

    def read(self):
        indices, inside, _ = self._located()
        found = self.buffer.data[tuple(np.where(inside, index, 0) for index in indices)]
        found = np.where(inside, found, self.buffer.fill)
        require(~(np.isnan(found) & (self.active is None or self.active)), "unwritten")
        return np.nan_to_num(found, posinf=np.inf, neginf=-np.inf)

    def _chosen(self, values):
        if self.active is None and np.ndim(values):
            values = np.reshape(values, self.shape)
        indices, inside, (values, active) = self._located(
            values, self.active is None or self.active
        )
        return tuple(index[inside & active] for index in indices), values[inside & active]

    def write(self, values):
        indices, values = self._chosen(values)
        self.buffer.data[indices] = values = rounded(values, self.buffer.dtype)
        require(self.buffer.data[indices] == values, "two values for one element")

    def update(self, function, values):
        indices, values = self._chosen(values)
        data, dtype = self.buffer.data, self.buffer.dtype
        require(~np.isnan(data[indices]), "unwritten")
        if "float16" in dtype:
            require((abs(values) <= 8) & (abs(data[indices]) <= 128), "inexact")
        function.at(data, indices, rounded(values, dtype))
        require(rounded(data[indices], dtype) == data[indices], "inexact")


def _place(operand):
    if isinstance(operand, Place):
        return operand
    return Place(operand, list(np.indices(operand.shape, sparse=True)), None)


def _read(operand):
    return _place(operand).read() if isinstance(operand, Buffer | Place) else operand


@dataclass
class Parameter:
    shape: tuple
    dtype: str
    strides: tuple | None = None


class Language:
    """Stands for `tilewright.language`."""

    int32 = int
    Tensor = Parameter
    GemmWarpPolicy = mock.Mock()
    unroll = vectorized = range
    max, min, exp2 = np.maximum, np.minimum, np.exp2
    clamp = staticmethod(np.clip)
    ptx = mock.Mock(asm=lambda text, results: 0)
    if_then_else = staticmethod(np.where)

    def __init__(self, namespace):
        self.namespace, self.block, self.grid = namespace, None, None
        self.active = self.thread_ids = None

    def __getattr__(self, name):
        if name.startswith("reduce_"):
            return lambda *args, **kwargs: self._reduce(name[len("reduce_") :], *args, **kwargs)
        if name.startswith("atomic_"):
            function = {"add": np.add, **_REDUCTIONS}[name[len("atomic_") :]]
            return functools.partial(self._atomic, function)
        raise AttributeError(name)

    def _atomic(self, function, target, values, memory_order=None):
        """Only a single thread may use what it gives."""
        old = _read(target)
        _place(target).update(function, _read(values))
        return old

    def atomic_store(self, target, value, memory_order):
        target.write(value)

    def atomic_load(self, source, memory_order):
        """Blocks run in order, so a flag that is not set by now never will be."""
        require((value := source.read()) != UNWRITTEN, "waits for ever")
        return value

    def _ignore(self, *args, **kwargs):
        """Layouts and schedules change speed, never meaning."""

    Fragment = annotate_layout = use_swizzle = annotate_min_blocks_per_sm = _ignore
    sync_threads = mbarrier_arrive = mbarrier_wait_parity = _ignore
    ptx_wait_group = wait_wgmma = _ignore

    def prim_func(self, function):
        return function

    def dynamic(self, name):
        return self.namespace["SIZES"][name]

    def StridedTensor(self, shape, strides, dtype):
        return Parameter(shape, dtype, strides)

    @contextmanager
    def Kernel(self, *grid, threads):
        self.grid, self.thread_ids, self.active = grid, np.arange(threads), np.ones(threads, bool)
        yield self.block

    def get_thread_binding(self):
        return self.thread_ids

    def alloc_shared(self, shape, dtype):
        return Buffer(self, np.full(shape, np.nan), dtype, "block")

    alloc_fragment = alloc_shared

    def alloc_local(self, shape, dtype):
        return Buffer(self, np.full((len(self.thread_ids), *shape), np.nan), dtype, "local")

    def alloc_reducer(self, shape, dtype, kind):
        reducer = self.alloc_shared(shape, dtype)
        reducer.function = _REDUCTIONS[kind]
        return reducer

    def reducer_update(self, target, values):
        target.update(target.buffer.function, values)

    def alloc_var(self, dtype, init):
        return init

    def alloc_barrier(self, counts):
        return counts

    def reshape(self, buffer, shape):
        return Buffer(self, buffer.data.reshape(shape), buffer.dtype, buffer.space)

    def annotate_safe_value(self, values):
        for buffer, value in values.items():
            buffer.fill = value

    @contextmanager
    def _with_active(self, active):
        outer, self.active = self.active, active
        yield
        self.active = outer

    def branch(self, condition):
        if np.any(active := self.active & condition):
            with self._with_active(active):
                yield

    def serial(self, *bounds):
        return self._serial_by_thread(*bounds) if any(map(np.ndim, bounds)) else range(*bounds)

    def _serial_by_thread(self, first, stop=None, step=1):
        counter, stop = (0 * first, first) if stop is None else (first, stop)
        while np.any(active := self.active & (counter < stop)):
            with self._with_active(active):
                yield counter
            counter = counter + step

    def update(self, target, name, values):
        target.update(getattr(np, name), values)

    def ws(self, group):
        return self._with_active(self.active & (self.thread_ids // 128 == group))

    def Parallel(self, *shape, loop_layout=None):
        indices = np.indices(shape, sparse=True)
        with self._with_active(np.ones(shape, bool)):
            yield indices if len(shape) > 1 else indices[0]

    def Pipelined(self, *bounds, num_stages):
        return range(*bounds)

    def Persistent(self, domain, wave_size, index):
        """Which worker gets a point changes no result."""
        return list(itertools.product(*map(range, domain)))[index::wave_size]

    def ceildiv(self, a, b):
        return -(-a // b)

    def infinity(self, dtype):
        return np.inf

    def cast(self, values, dtype):
        require(np.isfinite(values) | (dtype == "float32"), "range")
        values = rounded(values, dtype)
        return values.astype(np.int64)[()] if "int" in dtype else values

    def shfl_xor(self, values, mask):
        return np.broadcast_to(values, self.thread_ids.shape)[self.thread_ids ^ mask]

    def warp_reduce_sum(self, values):
        warps = self.thread_ids // 32
        return np.bincount(warps, np.where(self.active, values, 0))[warps]

    def copy(self, source, target, **hints):
        _place(target).write(_read(source))

    tma_copy = async_copy = finalize_reducer = copy

    def fill(self, target, value):
        _place(target).write(value)

    reducer_init = fill

    def clear(self, target):
        self.fill(target, 0)

    def transpose(self, source, target):
        _place(target).write(_read(source).T)

    def gemm(self, a, b, c, transpose_A=False, transpose_B=False, clear_accum=False, policy=None):
        left, right, old = _read(a), _read(b), 0 if clear_accum else _read(c)
        left, right = left.T if transpose_A else left, right.T if transpose_B else right
        dtype = _place(a).buffer.dtype
        most = _EXACT_IN_FP8_PRODUCTS if "float8" in dtype else EXACT
        require(abs(left) @ abs(right) + np.where(np.isinf(old), 0, abs(old)) <= most, "inexact")
        _place(c).write(left @ right + old)

    wgmma_gemm = gemm

    def _reduce(self, kind, source, target, dim, clear=True):
        values = _read(source)
        if kind.startswith("arg"):
            return _place(target).write(getattr(np, kind)(values, dim))
        function = _REDUCTIONS[kind.removeprefix("abs")]
        number = np.int64 if kind.startswith("bit") else np.float64
        require(function is not np.add or abs(values).sum(dim) <= EXACT, "inexact")
        total = function.reduce((abs(values) if "abs" in kind else values).astype(number), dim)
        if not clear:
            total = function(total, _read(target).reshape(np.shape(total)).astype(number))
        _place(target).write(total)

    def cumsum(self, source, target, dim, reverse):
        values = np.flip(_read(source), dim) if reverse else _read(source)
        require(abs(values).sum(dim) <= EXACT, "inexact")
        _place(target).write(np.flip(values.cumsum(dim), dim) if reverse else values.cumsum(dim))


class _Wrapping(ast.NodeTransformer):
    """Gives each operator the result that it has in int32."""

    def visit_BinOp(self, node):
        operation = ast.unparse(self.generic_visit(node))
        return ast.parse(f"(({operation}) + 2**31) % 2**32 - 2**31", mode="eval").body


class _ForArrays(ast.NodeTransformer):
    """Rewrites what Python would not do on arrays: branches, and elements as destinations."""

    def visit_Import(self, node):
        return None

    def visit_Assign(self, node):
        if re.fullmatch(r"h\d+", ast.unparse(node.targets[0])):
            node.value = _Wrapping().visit(node.value)
        place, call = ast.unparse(node.targets[0]), node.value
        for start, name in _EXTREMES.items():
            if "[" in place and ast.unparse(call).startswith(start.format(place)):
                return self._update(place, name, call.args[1])
        return self.generic_visit(node)

    def visit_AugAssign(self, node):
        name = {ast.Add: "add", ast.Sub: "subtract"}.get(type(node.op))
        if not (name and isinstance(node.target, ast.Subscript)):
            return self.generic_visit(node)
        return self._update(ast.unparse(node.target), name, node.value)

    def _update(self, place, name, value):
        """Every iteration's update takes effect, where an assignment of arrays would keep one."""
        return self.visit(ast.parse(f"T.update({place}, {name!r}, {ast.unparse(value)})").body[0])

    def visit_If(self, node):
        self.generic_visit(node)
        names = {name.id for name in ast.walk(node.test) if isinstance(name, ast.Name)}
        if not names & VARYING_NAMES:
            return node
        loops, test = [], ast.unparse(node.test)
        for condition, body in (test, node.body), (f"~({test})", node.orelse):
            if body:
                loops.append(ast.parse(f"for _ in T.branch({condition}): pass").body[0])
                loops[-1].body = body
        return loops

    def visit_Call(self, node):
        self.generic_visit(node)
        if ast.unparse(node.func).startswith(_UPDATES) and isinstance(
            target := node.args[0], ast.Subscript
        ):
            key = ast.Subscript(ast.Name("KEY", ast.Load()), target.slice, ast.Load())
            node.args[0] = ast.Call(ast.Attribute(target.value, "at", ast.Load()), [key], [])
        return node


@dataclass
class Outcome:
    settings: dict
    """The upper-case names that the source defines."""
    parameters: dict
    before: dict
    after: dict


def _initial(name, parameter, ranges):
    if name in ranges:
        rng = np.random.default_rng(int(name.removeprefix("ids")))
        return rng.integers(*ranges[name], parameter.shape).astype(float)
    if not name.startswith("x"):
        return np.full(parameter.shape, float(UNWRITTEN))
    least = 0 if parameter.dtype.startswith("u") else -3
    return np.random.default_rng(int(name[1:])).integers(least, 4, parameter.shape).astype(float)


@functools.lru_cache(maxsize=4)
def interpret(source):
    """Runs `main`. Tensors named `x...` start as small integers, and others as `UNWRITTEN`.

    Those in `RANGES` hold integers from there, which may serve as indices.
    """
    namespace = {"tw": mock.Mock(), "KEY": np.s_}
    namespace["T"] = language = Language(namespace)
    tree = ast.fix_missing_locations(_ForArrays().visit(ast.parse(source)))
    exec(compile(tree, "reference", "exec"), namespace)
    main, ranges = namespace["main"], namespace.get("RANGES", {})
    parameters = {name: p.annotation for name, p in inspect.signature(main).parameters.items()}
    before = {
        name: namespace["SIZES"][name] if parameter is int else _initial(name, parameter, ranges)
        for name, parameter in parameters.items()
    }

    def space(name):
        return "indices" if name in ranges else "global"

    arguments = {
        name: value
        if parameters[name] is int
        else Buffer(language, value.copy(), parameters[name].dtype, space(name))
        for name, value in before.items()
    }
    language.block = (0, 0)
    with np.errstate(invalid="ignore"):
        main(**arguments)
        for block in list(itertools.product(*map(range, language.grid[::-1])))[1:]:
            language.block = block[::-1]
            main(**arguments)
    after = {name: value.data for name, value in arguments.items() if isinstance(value, Buffer)}
    settings = {name: value for name, value in namespace.items() if name.isupper()}
    return Outcome(settings, parameters, before, after)
