"""A compiled program, as its user holds and calls it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tilewright.errors import Error, LaunchError
from tilewright.program import Program
from tilewright.runtime import _launcher, calls, machine
from tilewright.runtime.binding import Arguments, as_result, bind, named, passed_params, used_names
from tilewright.runtime.driver import Device
from tilewright.runtime.frameworks import is_jax_tracer, torch_device
from tilewright.runtime.options import Options
from tilewright.runtime.placeholders import recording_of
from tilewright.runtime.poison import poisoning
from tilewright.runtime.ptxas import Resources
from tilewright.runtime.routes import Router
from tilewright.runtime.selection import Selector, usual_job
from tilewright.runtime.torch_state import is_in_dynamo, needs_pytorch, outside_dynamo, token_for
from tilewright.runtime.variant import Variant, supplier
from tilewright_ir.layout import Layout

if TYPE_CHECKING:
    from tilewright.autotuner import Tuning
    from tilewright.explain import Explanation
    from tilewright.profiler import Profiler, TensorSupplyType
    from tilewright.sim import Report
    from tilewright.timeline import Timeline

CHECK_OPTIONS = ("blocks", "step_limit", "progress")

StandIn = Callable[["Kernel", tuple[Any, ...]], Any]

observers: list[Callable[[Kernel], None]] = []
_stand_in: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)


class Kernel:
    """Call it with arrays and scalars. `tw.compile` and `tw.jit` make one.

    It is compiled at once for aligned arguments that do not overlap, and the methods that show
    code describe that variant. A call with other arguments compiles another when it comes.
    """

    # `tw.autotune` sets these on the winner.
    tuning: Tuning | None = None
    config: Mapping[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None

    def __init__(
        self, program: Program, target: str, options: Options, usual: Variant | None = None
    ) -> None:
        self.program = program
        self._usual = usual or supplier.get()(*usual_job(program, target, options))
        self._selector = Selector(program, target, self._usual)
        self.used = used_names(program, self._usual.kernels)
        """The names of what its code takes. None may be passed for any other tensor."""
        self.routes = Router(program.name)
        self.token = token_for(self)
        for observer in observers:
            observer(self)

    def __repr__(self) -> str:
        names = ", ".join(param.name for param in passed_params(self.program))
        return f"<Kernel {self.program.name}({names}) for {self.target}>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, token=token_for(self))

    def __call__(self, *args: Any) -> Any:
        if is_in_dynamo():
            from tilewright.runtime import torch_compile

            return torch_compile.call(self.token, args, {})
        if (result := self.routes.take(args, None, None)) is not NotImplemented:
            return result
        return self._call(args)

    @outside_dynamo
    def _call(self, args: tuple[Any, ...]) -> Any:
        if recording_of(args):
            return self._launch(args)
        if needs_pytorch((*args, like := self._like(args))):
            from tilewright.runtime import torch_calls

            return torch_calls.call(self, args, like)
        if any(map(is_jax_tracer, args)):
            from tilewright.runtime import jax_calls

            return jax_calls.call(self, args)
        return self._launch(args)

    def _launch(self, args: tuple[Any, ...]) -> Any:
        return self.routes.run(self.perform, args, {}, free=range(len(args)))

    def perform(self, *args: Any) -> Any:
        """Checks and makes a call, or records it if it is on placeholders. It takes no route."""
        if recording := recording_of(args):
            arguments = self.bind(list(map(recording.adopted, args)))
            made = calls.record(recording, self._selector, arguments)
        elif stand_in := _stand_in.get():
            return stand_in(self, args)
        else:
            with self.repeated(*args) as call:
                call.run()
            made = call.made
        arrays = named(self.program, args) | made
        return as_result([arrays[name] for name in self.program.returns])

    def with_signature(self, program: Program) -> Kernel:
        """A kernel with the same code, which takes or returns other tensors of the program."""
        twin = Kernel(program, self._selector.target, self._usual.job.options, self._usual)
        twin._selector.variants = self._selector.variants
        return twin

    @property
    def target(self) -> str:
        return self._usual.machine.target

    @property
    def resources(self) -> Resources:
        """Registers, spills, shared memory and the notes of `ptxas`."""
        return self._usual.resources

    @property
    def layouts(self) -> dict[str, Layout]:
        """The layout of each live fragment's last value."""
        return self._usual.layouts

    @property
    def written(self) -> frozenset[str]:
        """The names of the tensors that a call may write."""
        return self._selector.written

    @property
    def variants(self) -> list[Variant]:
        """Those compiled so far."""
        return list(self._selector.variants.values())

    def variant_for(self, *args: Any) -> Variant:
        """The variant that a call with these arguments runs."""
        return calls.variant_for(self._selector, self.bind(args))

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The PTX. There is no host code for TileLang's `kernel_only` to leave out."""
        return self._usual.ptx

    def get_host_source(self) -> NoReturn:
        raise Error(
            "Tilewright lacks TileLang's `get_host_source`: it generates none; "
            "`kernel.explain()` shows the launch and the copies that use tensor maps"
        )

    def export_ptx(self, path: str | Path) -> None:
        Path(path).write_text(self._usual.ptx, encoding="utf-8")

    def export(self, path: str | Path, targets: str | Sequence[str] | None = None) -> str:
        """Writes it as a library that tvm-ffi loads, with no Tilewright. See `tw.export`."""
        from tilewright.serving.exporting import export

        return export(path, self, targets=targets)

    def mlir(self, stage: str = "scheduled", locations: bool = False) -> str:
        """The IR after a stage: source, values, scheduled or threads. `tile-opt` reads it."""
        return self._usual.mlir(stage, locations)

    def explain(self, *args: Any) -> Explanation:
        """What the compiler chose and declined, for these arguments if any are given."""
        from tilewright.explain import Explanation

        return Explanation(self.program, self.variant_for(*args) if args else self._usual)

    def trace(self, *args: Any, **options: int) -> Timeline:
        """Runs a call, and records a timeline. `options` are `blocks`, `marks` and `warmups`."""
        from tilewright.timeline.recording import record

        return record(self, self._selector.target, args, options)

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        from tilewright.profiler import Profiler

        return Profiler(self, tensor_supply_type)

    def check(self, *args: Any, **options: Any) -> Report:
        """Simulates a call on copies. `options` are `blocks`, `step_limit` and `progress`."""
        if unknown := options.keys() - CHECK_OPTIONS:
            raise LaunchError(f"check has no option `{min(unknown)}`")
        return calls.check(self._selector, self.bind(args), **options)

    def repeated(
        self, *args: Any, poisoned: bool = False
    ) -> AbstractContextManager[calls.ReadyCall]:
        """Allocates and copies once for a call, whose `run()` then only launches.

        With `poisoned`, new tensors start with values that no check accepts.
        """
        arguments = self.bind(args)
        return calls.ready(self._selector, poisoning(arguments) if poisoned else arguments)

    def gpu_for(self, *args: Any) -> Device | None:
        """The GPU that a call with these arguments runs on, or None for the simulator."""
        return calls.executor(self._selector, self.bind(args))

    def bind(self, args: Sequence[Any]) -> Arguments:
        return bind(self.program, args, self.used, self._like(args))

    def _like(self, args: Sequence[Any]) -> Any:
        """For a call with no array, a tensor on the GPU if its outputs are to be PyTorch's."""
        if "torch" not in sys.modules or any(hasattr(arg, "__dlpack__") for arg in args):
            return None
        if machine.is_checking():
            torch = sys.modules["torch"]
            return torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu")
        device = torch_device() == "cuda" and machine.default_device()
        if device and machine.runs_on(self._usual.machine.target, device):
            return sys.modules["torch"].empty(0, device="cuda")
        return None


_launcher.call_by_routes(Kernel, False)


@contextmanager
def observing(observer: Callable[[Kernel], None]) -> Iterator[None]:
    """Shows `observer` each kernel that any thread makes meanwhile."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


@contextmanager
def intercepting(stand_in: StandIn) -> Iterator[None]:
    """Meanwhile this thread takes no routes, and `stand_in` makes each call of a kernel."""
    token, earlier = _stand_in.set(stand_in), _launcher.bypass(True)
    try:
        yield
    finally:
        _stand_in.reset(token)
        _launcher.bypass(earlier)
