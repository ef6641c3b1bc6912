"""Every pass, and the order in which they run."""

from __future__ import annotations

from mlir import ir

from .base import Pass, Step, run_steps
from .lower.to_threads import Lower
from .transform.acquire_tensor_memory import AcquireTensorMemory
from .transform.check_indices import CheckIndices
from .transform.check_instructions import CheckInstructions
from .transform.check_shares import CheckShares
from .transform.check_sizes import CheckSizes
from .transform.check_uniformity import CheckUniformity
from .transform.check_unset import CheckUnset
from .transform.combine_updates import CombineUpdates
from .transform.count_trips import CountTrips
from .transform.even_trips import EvenTrips
from .transform.expand_exchanges import ExpandExchanges
from .transform.expand_thread_copies import ExpandThreadCopies
from .transform.expand_tma_copies import ExpandTmaCopies
from .transform.fit_stages import FitStages
from .transform.form_roles import FormRoles
from .transform.forward_stores import ForwardStores
from .transform.fragment_views import FragmentViews
from .transform.infer_layouts import InferLayouts
from .transform.insert_barriers import InsertBarriers
from .transform.lift_fragments import LiftFragments
from .transform.localize_fragments import LocalizeFragments
from .transform.mask_lanes import MaskLanes
from .transform.multicast import Multicast
from .transform.order_tensor_memory import OrderTensorMemory
from .transform.overlap_mma import OverlapMma
from .transform.pair_products import PairProducts
from .transform.persist import Persist
from .transform.place_memory import PlaceMemory
from .transform.place_tensor_memory import PlaceTensorMemory
from .transform.prefetch_copies import PrefetchCopies
from .transform.promote import Promote
from .transform.reconverge import Reconverge
from .transform.repeat_in_roles import RepeatInRoles
from .transform.rotate_loops import RotateLoops
from .transform.schedule_products import ScheduleProducts
from .transform.select_copies import SelectCopies
from .transform.select_gemms import SelectGemms
from .transform.select_swizzles import SelectSwizzles
from .transform.settle import Settle
from .transform.simplify import Simplify
from .transform.slice_epilogues import SliceEpilogues
from .transform.specialize import Specialize
from .transform.specialize_products import SpecializeProducts
from .transform.spill_barriers import SpillBarriers
from .transform.split_conditions import SplitConditions
from .transform.split_masks import SplitMasks
from .transform.stage_fragments import StageFragments
from .transform.stage_pieces import StagePieces
from .transform.stage_writes import StageWrites
from .transform.stream_copies import StreamCopies
from .transform.take_turns import TakeTurns
from .transform.unroll import Unroll
from .transform.use_tensor_memory import UseTensorMemory
from .transform.walk_grid import WalkGrid
from .transform.widen_indices import WidenIndices

_TIDY = "canonicalize,cse"

_FROM_RINGS_ON: tuple[Step, ...] = (
    StreamCopies(),
    PrefetchCopies(),
    ExpandThreadCopies(),
    # The grid is planned on the loops as written, whose trip counts are still plain.
    Persist(),
    Multicast(),
    PairProducts(),
    # Loop rewrites come before the ring protocol, where peeling an iteration costs nothing.
    RotateLoops(),
    SplitMasks(),
    _TIDY,
    Simplify(),
    _TIDY,
    Simplify(),
    OverlapMma(),
    Simplify(),
    StageWrites(),
    SliceEpilogues(),
    WalkGrid(),
    _TIDY,
    # The next canonicalisation would join the branches that this cuts apart.
    Reconverge(),
    # Barriers are derived on bytes, so that they also order buffers that share memory.
    PlaceMemory(),
    InsertBarriers(),
    TakeTurns(),
    ExpandTmaCopies(),
    # Until here a tcgen05 product is one blocking op on values, which every pass understands.
    UseTensorMemory(),
    SliceEpilogues(),
    ScheduleProducts(),
    PlaceTensorMemory(),
    SpecializeProducts(),
    Specialize(),
    PlaceMemory(),
    AcquireTensorMemory(),
    OrderTensorMemory(),
    # Only now are all barriers known, and with them the ranges that get no id.
    SpillBarriers(),
    PlaceMemory(),
    Promote(),
    _TIDY,
)

STAGES: dict[str, tuple[Step, ...]] = {
    "values": (
        # Scalar variables come first, since roles and constant indices are found through them.
        Promote(fragments=False),
        WidenIndices(),
        # Upstream's canonicalisation would drop the loops that this rewrites.
        CountTrips(),
        _TIDY,
        CheckIndices(),
        Unroll(),
        _TIDY,
        SplitConditions(),
        FormRoles(),
        LocalizeFragments(),
        EvenTrips(),
        MaskLanes(),
        CheckUniformity(),
        CheckShares(),
        CheckInstructions(),
        CombineUpdates(),
        # Early, to refuse quickly, and again once layouts say what each thread holds.
        CheckSizes(),
        FragmentViews(),
        StagePieces(),
        StageFragments(),
        LiftFragments(),
        Settle(),
        Promote(),
        _TIDY,
        Simplify(),
        _TIDY,
        Simplify(),
        CheckUnset(),
        ForwardStores(),
        RepeatInRoles(),
    ),
    "scheduled": (
        SelectGemms(),
        InferLayouts(),
        CheckSizes(),
        ExpandExchanges(),
        SelectSwizzles(),
        SelectCopies(),
        FitStages(trial=_FROM_RINGS_ON),
        *_FROM_RINGS_ON,
    ),
    "threads": (Lower(),),
}

PASSES: dict[str, type[Pass]] = {
    step.name: type(step) for steps in STAGES.values() for step in steps if isinstance(step, Pass)
}


def run_stage(module: ir.Module, name: str) -> None:
    """Raises `KernelError` if a kernel is ill-formed."""
    with module.context:
        run_steps(module, STAGES[name])
