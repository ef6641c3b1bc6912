from dataclasses import field, replace

from tilewright_passes.records import entity, record


@record
class Pair:
    first: int
    second: int = 2
    note: str = field(default="", compare=False, repr=False)


@record
class Single:
    first: int


@entity
class Thing:
    first: int


def test_records_go_by_their_class_and_the_fields_that_compare():
    assert Pair(1) == Pair(1, 2, "noted") != Pair(1, 3)
    assert Single(1) == Single(1) != Thing(1)
    assert Pair(1) != (1, 2)
    assert len({Pair(1), Pair(1, note="noted"), Pair(3), Single(1), Single(1)}) == 3
    assert repr(replace(Pair(1), second=5, note="noted")) == "Pair(first=1, second=5)"


def test_an_entity_equals_only_itself():
    thing = Thing(1)
    assert len({thing, thing, Thing(1)}) == 2
    assert repr(thing) == "Thing(first=1)"
