"""A kernel that won a search, and is checked before it serves other arguments."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from tilewright.autotuner.examiner import Examiner
from tilewright.autotuner.method import Method
from tilewright.errors import LaunchError
from tilewright.language.sizes import symbols_in
from tilewright.program import Program
from tilewright.runtime import driver, machine
from tilewright.runtime.binding import Arguments, passed_params
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.placeholders import recording_of
from tilewright.runtime.recording import Place
from tilewright.runtime.routes import Router
from tilewright.tables import remember


class Origin(Protocol):
    """The call of a tuned function that gave a kernel."""

    @property
    def method(self) -> Method: ...

    @property
    def pins_scalars(self) -> bool:
        """Whether other scalars need another look."""

    def offers(self, kernel: Kernel, args: Sequence[Any]) -> bool:
        """Whether the kernel's configuration is among those for these arguments."""

    def replacement(self, kernel: Kernel, args: Sequence[Any]) -> TunedKernel:
        """The winner for arguments that this kernel does not suit."""


class Situation(NamedTuple):
    """All about a call but the contents and addresses of its arrays."""

    geometry: Hashable
    scalars: Hashable

    @staticmethod
    def of(arguments: Arguments) -> Situation:
        bound = arguments.bound
        gpu = machine.default_device() if bound.device is None else driver.device(bound.device)
        geometry = tuple(bound.geometries.values()), bound.grids, gpu and gpu.name
        return Situation(geometry, tuple(arguments.scalars.values()))


class TunedKernel(Kernel):
    """Every candidate is one, and acts as a plain kernel until it gets an origin."""

    origin: Origin | None = None

    def __init__(self, *recipe: Any) -> None:
        super().__init__(*recipe)
        self._verdicts: dict[Hashable, bool] = {}
        self._unproven: set[Hashable] = set()
        """The verdicts that rest on zeros or NaN. They hold until the next launch."""
        self._servers: dict[Situation, TunedKernel] = {}

    def adopt(self, origin: Origin) -> None:
        if self.origin is None:
            self.routes = Router(self.program.name)
        self.origin = origin

    def forget(self) -> None:
        """For when the reference has changed."""
        self.routes, self._verdicts, self._servers = Router(self.program.name), {}, {}

    def approve(self, examiner: Examiner) -> None:
        key = _checked_part(Situation.of(self.bind(examiner.arguments(self))), examiner.method)
        self._verdicts[key] = True
        (self._unproven.add if examiner.proves_little(self) else self._unproven.discard)(key)

    def passes(self, args: Sequence[Any], is_launch: bool = False) -> bool:
        """Whether it works for arguments like these, which it is tried on once."""
        assert self.origin
        method, arguments = self.origin.method, self.bind(args)
        if method.skip_check:
            return True
        key = _checked_part(Situation.of(arguments), method)
        verdict = self._verdicts.get(key)
        if verdict is None or (verdict and is_launch and key in self._unproven):
            if _is_capturing(arguments):
                if method.judge and not verdict:
                    raise LaunchError(
                        f"{self.program.name} has not been checked for these sizes and scalars, "
                        "and cannot be while a CUDA graph is captured; call it with them before"
                    )
                return True
            with closing(Examiner(method, args)) as examiner:
                if examiner.objection(self, rehearsals=0 if verdict else 1) is None:
                    self.approve(examiner)
                else:
                    self._verdicts[key] = False
        return self._verdicts[key]

    def server_for(self, args: Sequence[Any]) -> TunedKernel | None:
        """The kernel that has been found to suit these sizes and scalars, if any."""
        return self._servers.get(Situation.of(self.bind(args)))

    def _launch(self, args: tuple[Any, ...]) -> Any:
        if self.origin is None:
            return super()._launch(args)
        if recording_of(args):
            return self.perform(*args)
        situation = Situation.of(self.bind(args))
        if (server := self._servers.get(situation)) is None:
            suits = self.origin.offers(self, args) and self.passes(args, is_launch=True)
            server = self if suits else self.origin.replacement(self, args)
            if situation in server._unproven:
                return server.perform(*args)
            remember(self._servers, situation, server)
        free = () if self.origin.pins_scalars else free_places(self.program, range(len(args)))
        return self.routes.run(server.perform, args, {}, free=free, pins=True)


def free_places(program: Program, places: Iterable[Place]) -> list[Place]:
    """Of the places of its arguments, those on which no size or grid depends."""
    sizing, params = set(symbols_in(program.sizes)), passed_params(program)
    return [place for place, param in zip(places, params, strict=True) if param.name not in sizing]


def _checked_part(situation: Situation, method: Method) -> Hashable:
    """With nothing to compare, scalars count only through the sizes and grids that they give."""
    return situation if method.judge else situation.geometry


def _is_capturing(arguments: Arguments) -> bool:
    if not arguments.stream or arguments.bound.device is None:
        return False
    with driver.device(arguments.bound.device).current():
        return bool(int(driver.call("cuStreamIsCapturing", arguments.stream)))
