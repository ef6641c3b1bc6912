"""A pytest plugin that keeps the smallest case of each test, by the product of its sizes."""

import math


def pytest_addoption(parser):
    parser.addoption("--largest", type=float, default=math.inf, help="drop cases larger than this")


def size_of(value) -> int:
    if isinstance(value, tuple | list):
        return math.prod(map(size_of, value))
    return max(value, 1) if type(value) is int else 1


def pytest_collection_modifyitems(config, items):
    def size(item) -> int:
        return size_of(list(item.callspec.params.values())) if hasattr(item, "callspec") else 1

    cases = {}
    for item in items:
        if not item.get_closest_marker("skip"):
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    smallest = (min(each, key=size) for each in cases.values())
    items[:] = [item for item in smallest if size(item) <= config.getoption("largest")]
