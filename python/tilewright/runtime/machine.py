"""Chooses what to compile for and where to run, from the request, the environment and the GPUs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError, LaunchError
from tilewright.runtime import driver
from tilewright.runtime.driver import Device
from tilewright_ir.targets import ARCHITECTURES, DEFAULT_TARGET, SMALL_CARD, TARGETS, Target

_AUTOMATIC = ("auto", "cuda")
_PORTABLE_TARGET = "sm_80"
_PORTABLE_CAPABILITY = (8, 0)

_planned = ContextVar("planned", default="")


@dataclass(frozen=True)
class Machine:
    card: Target
    """The target, within the limits of the card that was named and of the GPU that runs it."""
    architecture: str
    """What `ptxas` assembles for. It is the GPU's own where the target is the portable one."""
    sm_count: int
    capability: tuple[int, int]
    """That of the GPU, or else of the card that was named."""

    @property
    def target(self) -> str:
        return self.card.name

    @property
    def simulated_name(self) -> str:
        return f"Tilewright's simulator of {self.architecture}"


def forced_backend() -> str | None:
    backend = os.environ.get("TILEWRIGHT_BACKEND") or None
    if backend not in (None, "cuda", "sim"):
        raise LaunchError(f"TILEWRIGHT_BACKEND is {backend!r}, and must be cuda or sim")
    return backend


def is_checking() -> bool:
    """Whether `tilewright check` runs this program, which then believes that it has a GPU."""
    return os.environ.get("TILEWRIGHT_COMMAND") == "check"


def default_device() -> Device | None:
    """The GPU that host arrays would be copied to."""
    return None if forced_backend() == "sim" or _planned.get() else driver.default_device()


@contextmanager
def planning_for(target: str) -> Iterator[None]:
    """Meanwhile, this thread compiles everything for that target, as if there were no GPU."""
    token = _planned.set(target)
    try:
        yield
    finally:
        _planned.reset(token)


def runs_on(target: str, device: Device) -> bool:
    if target == _PORTABLE_TARGET:
        return device.capability >= _PORTABLE_CAPABILITY
    return target == f"{device.architecture}a"


def target_named(target: object) -> Any:
    """The architecture that one of TileLang's CUDA targets names. `choose` judges any other."""
    if isinstance(target, Mapping) and target.get("kind") == "cuda":
        target = target.get("arch", "auto")
    return _architecture_named(target) or target or "auto"


def choose(requested: str, device: Device | None) -> Machine:
    source, target = "the target", _planned.get() or requested
    if target in _AUTOMATIC:
        source, target = "TILEWRIGHT_TARGET", os.environ.get("TILEWRIGHT_TARGET") or "auto"
    if target in _AUTOMATIC:
        fitting = [name for name in TARGETS if device and runs_on(name, device)]
        target = fitting[-1] if fitting else DEFAULT_TARGET
    if (named := _architecture_named(target)) is None:
        raise CompileError(
            f"{source} is {target!r}, and must be auto, {', '.join(TARGETS)}, "
            "or the architecture of a card from Ampere on, such as sm_89"
        )
    return _machine(named, device, _simulated_sms())


@functools.cache
def _machine(named: str, device: Device | None, sm_count: int | None) -> Machine:
    card = ARCHITECTURES.get(named, SMALL_CARD)
    is_portable = card.name == _PORTABLE_TARGET
    if device is None or not runs_on(card.name, device):
        architecture = named if is_portable and named in ARCHITECTURES else card.name
        return Machine(card, architecture, sm_count or card.typical_sms, divmod(int(named[3:]), 10))
    present = ARCHITECTURES.get(device.architecture, SMALL_CARD)
    card = card.within(present.limits | {"shared_bytes": device.shared_bytes})
    architecture = device.architecture if is_portable else card.name
    return Machine(card, architecture, sm_count or device.sm_count, device.capability)


def _architecture_named(target: object) -> str | None:
    found = re.fullmatch(r"(?:cuda -arch=)?sm_(\d+)[af]?", str(target))
    return f"sm_{found[1]}" if found and int(found[1]) >= 80 else None


def _simulated_sms() -> int | None:
    text = os.environ.get("TILEWRIGHT_SIM_SMS")
    if text and not (text.isdecimal() and int(text)):
        raise CompileError(f"TILEWRIGHT_SIM_SMS is {text!r}, and must be a positive integer")
    return int(text) if text else None
