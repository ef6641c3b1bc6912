"""`driver.get_num_sms()`, by which TileLang's persistent kernels size their grids."""

from types import SimpleNamespace

from tilewright.runtime import machine
from tilewright.runtime.driver import device

__all__ = ["driver"]


def _get_num_sms(device_id: int | None = None) -> int:
    """Those of a GPU, by default the current one, or those of the simulator if there is none."""
    gpu = machine.default_device()
    return machine.choose(
        "auto", gpu if gpu is None or device_id is None else device(device_id)
    ).sm_count


driver = SimpleNamespace(get_num_sms=_get_num_sms)
