import pytest
from mlir import ir

from tilewright_ir import new_context, tile, types
from tilewright_ir.layout import Digit, Layout


@pytest.fixture(autouse=True)
def context():
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            yield


@pytest.mark.parametrize("space", types.SPACES)
def test_a_buffer_type_is_the_one_that_its_text_gives(space):
    made = types.buffer_type(space, [None, 4], types.scalar_type("bf16"))
    assert made == ir.Type.parse(f"!tile.{space}<?x4xbf16>")
    value = ir.Operation.create("builtin.unrealized_conversion_cast", [made]).result
    assert (types.space_of(value), types.sizes_of(value)) == (space, (None, 4))
    assert types.is_handle(value) and not types.is_barriers(value)


def test_a_buffer_holds_only_numbers():
    with pytest.raises(ValueError, match="signless integers or floats"):
        types.buffer_type("shared", [4], ir.IndexType.get())


def test_barriers_are_no_buffer():
    value = tile.AllocBarriersOp(types.barriers_type(2), "ready", [1, 1]).result
    assert value.type == ir.Type.parse("!tile.barriers<2>")
    assert types.is_barriers(value) and types.is_handle(value) and types.space_of(value) is None


@pytest.mark.parametrize("name", ["i1", "i64", "f8E4M3FN", "f8E5M2", "f16", "bf16", "f32", "f64"])
def test_a_scalar_has_the_name_that_mlir_prints(name):
    assert types.scalar_type(name) == ir.Type.parse(name)
    assert types.scalar_name(ir.Type.parse(name)) == name


def test_a_layout_survives_its_attribute():
    layout = Layout.of([Digit(2, 1, 1)], [Digit(4, 0, 1), Digit(8)])
    assert types.layout_attr(layout) == ir.Attribute.parse(f"#tile.layout<{layout}>")
    assert types.layout_from(types.layout_attr(layout)) == layout
    with pytest.raises(ValueError, match="no layout"):
        types.layout_from(ir.UnitAttr.get())
