"""The simulator gives what the hardware gives."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from tilewright.runtime import driver

from .hardware import catalogue, encodings, scalar
from .hardware.operands import FLOATS, operand
from .kernels import kinds

RECORDED = json.loads(catalogue.RECORD.read_text())


def simulated(make):
    case = make()
    assert kinds(case.simulate()) == case.findings
    return case.outputs()


def measured(make):
    case = make()
    case.run_on_gpu()
    return case.outputs()


@pytest.mark.parametrize("name", catalogue.EXACT)
def test_results_have_the_bits_that_an_h200_gave(name):
    digests = catalogue.digests(name, simulated(catalogue.EXACT[name]))
    assert [key for key, value in digests.items() if value != RECORDED[key]] == []


@pytest.mark.parametrize("kind", encodings.KINDS)
def test_tensor_maps_have_the_bytes_that_the_driver_gave(kind):
    digests = catalogue.digests(f"encode {kind}", encodings.sweep(kind, encodings.simulated))
    assert digests == {key: RECORDED[key] for key in digests}


# The order of types, of state spaces and of layouts has a meaning.
ORDERED = re.compile(r"[subf]\d+(x2)?|[bt]f\d+(x2)?|e\dm\d(x2)?|pred|row|col|shared.*|global")


@pytest.mark.parametrize(
    "name",
    [
        *sorted(scalar.FAMILIES.keys() - {"approximate"}),
        *("multicast", "st.async", "cp.async", "atom.shared", "tensormap.replace"),
        *("tensor store, im2col.add", "wgmma f32.f16.f16 8 128 scale=-1 adds=0"),
        *("mma.sp.m16n8k64.s32.s4.u4.s32 0", "movmatrix.sync.aligned.m8n8.trans.b16"),
    ],
)
def test_modifiers_in_another_order(name):
    def reordered(opcode):
        first, *words = opcode[0].split(".")
        ordered = [word for word in words if ORDERED.fullmatch(word)]
        return ".".join([first, *ordered, *(word for word in words[::-1] if word not in ordered)])

    def make():
        case = catalogue.EXACT[name]()
        case.body = re.sub(r"(?<![.%\w])[a-z]\w*(\.[\w:]+)+", reordered, case.body)
        return case

    digests = catalogue.digests(name, simulated(make))
    assert [key for key, value in digests.items() if value != RECORDED[key]] == []


@pytest.fixture
def hopper():
    if driver.devices()[0].capability != (9, 0):
        pytest.skip("the kernels are for sm_90a")


@pytest.mark.gpu
@pytest.mark.parametrize("name", catalogue.EXACT)
def test_results_have_the_bits_that_this_gpu_gives(hopper, name):
    ours, theirs = simulated(catalogue.EXACT[name]), measured(catalogue.EXACT[name])
    for part, values in ours.items():
        np.testing.assert_array_equal(values.view(np.uint8), theirs[part].view(np.uint8), part)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", encodings.KINDS)
def test_tensor_maps_have_the_bytes_that_this_driver_gives(hopper, kind):
    for args in (encodings.arguments(kind, seed) for seed in range(10_000)):
        assert encodings.simulated(kind, args) == encodings.measured(kind, args), args


FUNCTIONS = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "div": np.divide,
}
# What the PTX ISA allows, given the first input, the true result and its unit in the last place.
BOUNDS = {
    "div.f32": lambda x, y, ulp: 2 * ulp,
    "rcp.f32": lambda x, y, ulp: ulp,
    "sqrt.f32": lambda x, y, ulp: 2**-23 * y,
    "rsqrt.f32": lambda x, y, ulp: 2**-22.9 * y,
    "sin.f32": lambda x, y, ulp: np.where(abs(x) <= 2 * np.pi, 2**-20.5, 2**-14.7),
    "cos.f32": lambda x, y, ulp: np.where(abs(x) <= 2 * np.pi, 2**-20.5, 2**-14.7),
    "lg2.f32": lambda x, y, ulp: 2**-22 * np.where((x > 0.5) & (x < 2), 1, y),
    # Its two units are counted from the correctly rounded result.
    "ex2.f32": lambda x, y, ulp: 2 * ulp + abs(y - y.astype(np.float32)),
    "tanh.f32": lambda x, y, ulp: 2**-11 * y,
    "tanh.f16": lambda x, y, ulp: 2**-10.987,
    "tanh.bf16": lambda x, y, ulp: 2**-8,
    # No subnormal result can keep a relative bound.
    "ex2.f16": lambda x, y, ulp: 2**-9.9 * y + 2**-24 * (y < 2**-14),
    "ex2.bf16": lambda x, y, ulp: 2**-7 * y,
    # The ISA gives none for these two. The first takes and gives 20 bits of mantissa.
    "rcp.f64": lambda x, y, ulp: 2**-19 * y,
    "rsqrt.f64": lambda x, y, ulp: 2**-51 * y,
}


def assert_within_bounds(outputs):
    """Holds each approximate instruction to the documented error from the true function."""
    faults = {}
    for opcode, (result, *sources) in scalar.forms("approximate"):
        name, element = opcode.partition(".")[0], result.removesuffix("x2")
        dtype, found = FLOATS[element], outputs[opcode]
        with np.errstate(all="ignore"):
            bits = (operand(t, slot).astype(found.dtype) for slot, t in enumerate(sources))
            inputs = [x.view(dtype).astype(np.float64) for x in bits]
            expected, found = FUNCTIONS[name](*inputs), found.view(dtype).astype(np.float64)
            size, info = abs(expected), ml_dtypes.finfo(dtype)
            ulp = np.ldexp(float(info.eps), np.frexp(size)[1] - 1)
            bound = BOUNDS[f"{name}.{element}"](inputs[0], size, ulp)
            # A result below float32's normal range may be flushed.
            bound = bound + 2.0**-126 * (size < 2.0**-126)
            is_right = (abs(found - expected) <= bound) | (np.isnan(found) & np.isnan(expected))
        most = 100 * np.pi if name in ("sin", "cos") else 2.0**100
        is_ordinary = np.all([(abs(x) < most) & (abs(x) > 2.0**-100) for x in inputs], axis=0)
        is_wrong = is_ordinary & ~(size > float(info.max)) & ~is_right
        if is_wrong.any():
            faults[opcode] = [x[is_wrong][0].item() for x in (*inputs, found, expected, bound)]
    assert not faults, str(faults)


def test_approximate_instructions_in_the_simulator():
    assert_within_bounds(simulated(catalogue.approximate))


@pytest.mark.gpu
def test_approximate_instructions_on_this_gpu(hopper):
    assert_within_bounds(measured(catalogue.approximate))
