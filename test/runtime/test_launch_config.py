"""The driver's description of a launch, which can be built with no GPU."""

from types import SimpleNamespace

import pytest
from cuda.bindings import driver as api

from tilewright.runtime import driver, gpu

IDS = api.CUlaunchAttributeID


@pytest.mark.parametrize(
    "flag, expected",
    [
        (None, []),
        (gpu._COOPERATIVE, [IDS.CU_LAUNCH_ATTRIBUTE_COOPERATIVE]),
        (gpu._STARTS_EARLY, [IDS.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION]),
    ],
)
def test_a_launch_has_its_attribute(monkeypatch, flag, expected):
    monkeypatch.setattr(driver, "api", lambda: api)
    config = gpu._config((2, 3, 4), SimpleNamespace(threads=128, shared_bytes=64), flag)
    assert (config.gridDimZ, config.blockDimX, config.sharedMemBytes) == (4, 128, 64)
    assert [attribute.id for attribute in config.attrs] == expected
    assert [getattr(each.value, flag[1]) for each in config.attrs] == [1] * len(expected)
