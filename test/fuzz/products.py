"""Matrix products, alone and in the loops that kernels put them in."""

import math

from .draft import Uniform
from .tiles import load, operand, window

_OPERAND_TYPES = ("float16",) * 7 + ("bfloat16",) * 3
_OPERAND_TYPES += ("int8", "int8", "uint8", "float8_e4m3fn", "float8_e5m2", "float32")


def _sum_type(dtype):
    return "int32" if "int" in dtype else "float32"


def _sizes(draft):
    rows = draft.size()
    if draft.is_round and draft.fits(64, 16) and (draft.is_tuned or draft.chance(0.7)):
        rows = 64 * draft.choice((1, max(len(draft.scope.threads) // 128, 1)))
    columns = draft.size(rows)
    return rows, columns, draft.size(max(rows, columns))


def _options(draft, transpose_a=False, transpose_b=False):
    policy = draft.choice(("Square", "Square", "FullRow", "FullRow", "FullCol"))
    options = ["transpose_A=True"] * transpose_a + ["transpose_B=True"] * transpose_b
    return ", ".join([*options, f"policy=T.GemmWarpPolicy.{policy}"])


def _factor(draft, shape, transposed, dtype, space, along=None):
    """A matrix for one side of a product, which may be a window of a larger buffer."""
    shape = shape[::-1] if transposed else shape
    if along is not None:
        along = {1 - dim if transposed else dim: step for dim, step in along.items()}
    elif draft.chance(0.6) and (old := draft.pick(lambda b: (b.shape, b.dtype) == (shape, dtype))):
        return draft.read(old)
    elif draft.chance(0.15) and draft.fits(2, *shape):
        larger = draft.choice(((2 * shape[0], shape[1]), (shape[0], 2 * shape[1])))
        return window(draft, draft.read(load(draft, larger, dtype, space)), shape)
    return draft.read(load(draft, shape, dtype, space, along))


def gemm(draft):
    (m, n, k), dtype = _sizes(draft), draft.choice(_OPERAND_TYPES)
    transpose_a, transpose_b = draft.chance(0.25), draft.chance(0.5)
    left = draft.chance(0.6) and draft.pick(
        lambda b: len(b.shape) == 2 and b.dtype in _OPERAND_TYPES
    )
    if left:
        m, k = left.shape[::-1] if transpose_a else left.shape
        n, dtype = draft.size(max(m, k)), draft.read(left).dtype
        if dtype == "float32" and draft.chance(0.8):
            wide, left = left, draft.allocate(left.shape, dtype := "float16", "fragment")
            draft.emit(f"T.copy({wide}, {left})")
    else:
        space = draft.choice(("shared", "shared", "fragment"))
        left = _factor(draft, (m, k), transpose_a, dtype, space)
    space = draft.choice(("shared",) * 7 + ("fragment",))
    right = _factor(draft, (k, n), transpose_b, dtype, space)
    result = draft.pick(lambda b: (b.shape, b.dtype) == ((m, n), _sum_type(dtype)))
    clear = draft.choice((False, False, f"{draft.uniform()} == 0"))
    if result is None or draft.chance(0.2):
        sums = "float16" if dtype == "float16" and draft.chance(0.1) else _sum_type(dtype)
        result = draft.allocate((m, n), sums, draft.choice(("fragment",) * 9 + ("shared",)))
        if not (clear := draft.chance(0.5)):
            draft.emit(f"T.fill({result}, {draft.choice((0, 0, 1))})")
    options = _options(draft, transpose_a, transpose_b)
    draft.emit(f"T.gemm({left}, {right}, {result}, clear_accum={clear}, {options})")
    draft.wrote(result)


def _block_ids(draft):
    return Uniform("by", draft.grid[1]), Uniform("bx", draft.grid[0])


def gemm_loop(draft, loop, meddle):
    """`loop` opens a loop, and `meddle` may write other statements."""
    (m, n, k), dtype = _sizes(draft), draft.choice(_OPERAND_TYPES)
    transpose_a, transpose_b = draft.chance(0.2), draft.chance(0.5)
    result = draft.allocate((m, n), _sum_type(dtype), "fragment")
    draft.emit(f"T.clear({result})")
    draft.wrote(result)
    rows, columns = _block_ids(draft)
    with loop(draft, pipelined=True) as step:
        meddle(draft)
        space = draft.choice(("shared",) * 5 + ("fragment",))
        left = _factor(draft, (m, k), transpose_a, dtype, space, {0: rows, 1: step})
        right = _factor(draft, (k, n), transpose_b, dtype, "shared", {0: step, 1: columns})
        meddle(draft)
        draft.emit(
            f"T.gemm({left}, {right}, {result}, {_options(draft, transpose_a, transpose_b)})"
        )
        meddle(draft)
    draft.wrote(result)


def attention_loop(draft, loop, meddle):
    """Two chained products with a mask and a running maximum. A clamp stands for `exp`."""
    (m, n, d), dtype = _sizes(draft), draft.choice(("float16", "bfloat16"))
    rows, heads = _block_ids(draft)
    queries = _factor(
        draft, (m, d), False, dtype, draft.choice(("shared",) * 4 + ("fragment",)), {0: rows}
    )
    scores, result = (draft.allocate(shape, "float32", "fragment") for shape in ((m, n), (m, d)))
    most, before, total = (draft.allocate((m,), "float32", "fragment") for _ in range(3))
    weights = draft.allocate((m, n), dtype, draft.choice(("fragment",) * 4 + ("shared",)))
    for buffer, value in (result, 0), (total, 0), (most, -1000):
        draft.emit(f"T.fill({buffer}, {value})")
        draft.wrote(buffer)
    options = "policy=T.GemmWarpPolicy.FullRow" if draft.chance(0.7) else _options(draft)
    each = f"for i, j in T.Parallel({m}, {n}):"
    with loop(draft, pipelined=True) as step:
        keys = _factor(draft, (n, d), False, dtype, "shared", {0: step, 1: heads})
        visible = draft.choice(
            (
                f"by * {m} + i + {draft.choice((0, 0, n, 5))} >= {step} * {n} + j",
                f"{step} * {n} + j < {step.limit * n - draft.randrange(2 * n)}",
                f"{step} * {n} + j > by * {m} + i - {draft.randint(1, 2 * n)}",
            )
        )
        masks_first = draft.chance(0.5)
        mask = f'{scores}[i, j] = T.if_then_else({visible}, {{}}, -T.infinity("float32"))'
        if masks_first:
            with draft.under(each):
                draft.emit(mask.format(0))
        clear = f"clear_accum={not masks_first}"
        draft.emit(f"T.gemm({queries}, {keys}, {scores}, transpose_B=True, {clear}, {options})")
        if not masks_first and draft.chance(0.8):
            with draft.under(each):
                draft.emit(mask.format(f"{scores}[i, j]"))
        draft.emit(f"T.copy({most}, {before})")
        draft.emit(f"T.reduce_max({scores}, {most}, dim=1, clear=False)")
        with draft.under(each):
            draft.emit(f"{scores}[i, j] = T.max({scores}[i, j] - {most}[i] + 20, 0)")
        draft.wrote(scores)
        draft.emit(f"T.reduce_sum({scores}, {total}, dim=1, clear=False)")
        draft.emit(f"T.copy({scores}, {weights})")
        draft.read(scores)
        meddle(draft)
        with draft.under(f"for i, j in T.Parallel({m}, {d}):"):
            draft.emit(f"{result}[i, j] *= T.if_then_else({most}[i] > {before}[i], -1, 1)")
        values = (
            keys if draft.chance(0.2) else _factor(draft, (n, d), False, dtype, "shared", {0: step})
        )
        draft.emit(f"T.gemm({weights}, {values}, {result}, {options})")
        meddle(draft)
    draft.wrote(result)


def scheduled_loop(draft):
    """A producer and a consumer that the author orders with mbarriers."""
    if not draft.has_tma or draft.scope.depth or draft.threads % 128 or draft.threads < 256:
        return gemm(draft)
    n, k, stages = draft.choice((16, 32, 64)), draft.choice((16, 32, 64)), draft.randint(1, 3)
    step = Uniform(draft.name("k"), draft.randint(1, 4))
    full, empty = draft.name("full"), draft.name("empty")
    draft.preamble += [f"{name} = T.alloc_barrier([128] * {stages})" for name in (full, empty)]
    right = operand(
        draft,
        lambda b: (b.shape, b.dtype, b.space) == ((k, n), "float16", "shared"),
        shape=(k, n),
        dtype="float16",
        space="shared",
    )
    ring = draft.allocate((stages, 64, k), "float16", "shared", plain=True)
    result = draft.allocate((64, n), "float32", "fragment", plain=True)
    slot, lap = f"{step} % {stages}", f"{step} // {stages}"
    consumer, producer = draft.sample(range(draft.threads // 128), 2)
    with draft.under(f"with T.ws({consumer}):"):
        draft.emit(f"T.clear({result})")
    with draft.under(f"for {step} in T.serial({step.limit}):"):
        with draft.under(f"with T.ws({producer}):"):
            source = draft.source_window((64, k), "float16", {1: step}, regular=True)
            draft.emit(f"T.mbarrier_wait_parity({empty}[{slot}], {lap} % 2 ^ 1)")
            if draft.chance(0.6):
                draft.emit(f"T.tma_copy({source}, {ring}[{slot}, :, :], barrier={full}[{slot}])")
            else:
                draft.emit(f"T.copy({source}, {ring}[{slot}, :, :])")
            draft.emit(f"T.mbarrier_arrive({full}[{slot}])")
        with draft.under(f"with T.ws({consumer}):"):
            draft.emit(f"T.mbarrier_wait_parity({full}[{slot}], {lap} % 2)")
            if (
                draft.has_wgmma
                and not (right.pinned or right.space != "shared")
                and draft.chance(0.5)
            ):
                draft.emit(f"T.wgmma_gemm({ring}[{slot}, :, :], {right}, {result})")
                draft.emit("T.wait_wgmma(0)")
            else:
                draft.emit(f"T.gemm({ring}[{slot}, :, :], {right}, {result})")
            draft.emit(f"T.mbarrier_arrive({empty}[{slot}])")
    with draft.under(f"with T.ws({consumer}):"):
        draft.emit(f"T.copy({result}, {draft.result_window(result.shape, 'float32')})")


def handshake(draft):
    """Two roles, each of which waits for the other once it has written its buffer."""
    if draft.syncs_by_hand or draft.scope.depth or draft.threads < 64 or draft.threads % 32:
        return
    cut = 32 * draft.randrange(1, draft.threads // 32)
    sides = draft.sample([("tx <", cut), ("tx >=", draft.threads - cut)], 2)
    source = operand(draft, lambda b: b.space == "shared", space="shared")
    if source.space != "shared" or math.prod(source.shape) > 32 * min(cut, draft.threads - cut):
        return
    written = [draft.allocate(source.shape, source.dtype, "shared", plain=True) for _ in sides]
    done = draft.name("done")
    draft.preamble.append(f"{done} = T.alloc_barrier({[count for _, count in sides]})")
    with draft.under(f"if {sides[0][0]} {cut}:"):
        draft.emit(f"T.copy({draft.source_window(source.shape, source.dtype)}, {written[0]})")
        draft.emit(f"T.mbarrier_arrive({done}[0])")
        draft.emit(f"T.mbarrier_wait_parity({done}[1], 0)")
    with draft.under(f"if {sides[1][0]} {cut}:"):
        draft.emit(f"T.mbarrier_wait_parity({done}[0], 0)")
        draft.emit(f"T.copy({written[0]}, {draft.result_window(source.shape, source.dtype)})")
        draft.emit(f"T.copy({source}, {written[1]})")
        draft.emit(f"T.mbarrier_arrive({done}[1])")
    draft.wrote(written[1])


def async_load(draft):
    target = draft.allocate(draft.shape(), space="shared", plain=True)
    draft.emit(f"T.async_copy({draft.source_window(target.shape, target.dtype)}, {target})")
    draft.emit("T.ptx_wait_group(0)")
    draft.wrote(target)
