"""Single matrix products, and schedules that the author writes."""

import math

from .draft import Uniform
from .tiles import load, operand, window

OPERAND_TYPES = ("float16",) * 7 + ("bfloat16",) * 3
OPERAND_TYPES += ("int8", "int8", "uint8", "float8_e4m3fn", "float8_e5m2", "float32")


def sum_type(dtype):
    return "int32" if "int" in dtype else "float32"


def sizes(draft):
    rows = draft.size()
    if draft.is_round and draft.fits(64, 16) and (draft.is_tuned or draft.chance(0.7)):
        rows = 64 * (1 if draft.deviates(0.5) else max(len(draft.scope.threads) // 128, 1))
    columns = draft.size(rows)
    return rows, columns, draft.size(max(rows, columns))


def options(draft, transpose_a=False, transpose_b=False):
    policy = draft.choice(("Square", "Square", "FullRow", "FullRow", "FullCol"))
    flags = ["transpose_A=True"] * transpose_a + ["transpose_B=True"] * transpose_b
    return ", ".join([*flags, f"policy=T.GemmWarpPolicy.{policy}"])


def _factor(draft, shape, transposed, dtype, space):
    """A matrix for one side of a product, which may be a window of a larger buffer."""
    shape = shape[::-1] if transposed else shape
    if draft.chance(0.6) and (old := draft.pick(lambda b: (b.shape, b.dtype) == (shape, dtype))):
        return draft.read(old)
    if draft.chance(0.15) and draft.fits(2, *shape):
        larger = draft.choice(((2 * shape[0], shape[1]), (shape[0], 2 * shape[1])))
        return window(draft, draft.read(load(draft, larger, dtype, space)), shape)
    return draft.read(load(draft, shape, dtype, space))


def gemm(draft):
    (m, n, k), dtype = sizes(draft), draft.choice(OPERAND_TYPES)
    transpose_a, transpose_b = draft.chance(0.25), draft.chance(0.5)
    left = draft.chance(0.6) and draft.pick(
        lambda b: len(b.shape) == 2 and b.dtype in OPERAND_TYPES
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
    result = draft.pick(lambda b: (b.shape, b.dtype) == ((m, n), sum_type(dtype)))
    clear = draft.choice((False, False, f"{draft.uniform()} == 0"))
    if result is None or draft.chance(0.2):
        sums = "float16" if dtype == "float16" and draft.chance(0.1) else sum_type(dtype)
        result = draft.allocate((m, n), sums, draft.choice(("fragment",) * 9 + ("shared",)))
        if not (clear := draft.chance(0.5)):
            draft.emit(f"T.fill({result}, {draft.choice((0, 0, 1))})")
    keywords = options(draft, transpose_a, transpose_b)
    draft.emit(f"T.gemm({left}, {right}, {result}, clear_accum={clear}, {keywords})")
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
