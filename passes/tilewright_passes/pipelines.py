"""Every pass, and the order in which they run."""

from __future__ import annotations

from mlir import ir

from .base import Pass, Step, run_steps
from .lower.to_threads import Lower
from .transform.check.check_indices import CheckIndices
from .transform.check.check_instructions import CheckInstructions
from .transform.check.check_shares import CheckShares
from .transform.check.check_sizes import CheckSizes
from .transform.check.check_uniformity import CheckUniformity
from .transform.check.check_unset import CheckUnset
from .transform.control.count_ahead import CountAhead
from .transform.control.count_trips import CountTrips
from .transform.control.even_trips import EvenTrips
from .transform.control.form_extremes import FormExtremes
from .transform.control.form_roles import FormRoles
from .transform.control.inline_cuda import InlineCuda
from .transform.control.mask_lanes import MaskLanes
from .transform.control.promote import Promote
from .transform.control.raise_while import RaiseWhile
from .transform.control.reconverge import Reconverge
from .transform.control.repeat_in_roles import RepeatInRoles
from .transform.control.simplify import Simplify
from .transform.control.split_conditions import SplitConditions
from .transform.control.unroll import Unroll
from .transform.control.vectorize_loops import VectorizeLoops
from .transform.control.version_loops import VersionLoops
from .transform.control.widen_indices import WidenIndices
from .transform.fragments.absorb_loops import AbsorbLoops
from .transform.fragments.combine_updates import CombineUpdates
from .transform.fragments.forward_stores import ForwardStores
from .transform.fragments.forward_tiles import ForwardTiles
from .transform.fragments.fragment_views import FragmentViews
from .transform.fragments.lift_fragments import LiftFragments
from .transform.fragments.localize_fragments import LocalizeFragments
from .transform.fragments.settle import Settle
from .transform.fragments.share_flags import ShareFlags
from .transform.fragments.stage_fragments import StageFragments
from .transform.fragments.stage_pieces import StagePieces
from .transform.grid.lower_walk import LowerWalk
from .transform.grid.pair_products import PairProducts
from .transform.grid.pass_tickets import PassTickets
from .transform.grid.plan_walk import PlanWalk
from .transform.loads.form_fetches import FormFetches
from .transform.loads.hint_eviction import HintEviction
from .transform.loads.hoist_indices import HoistIndices
from .transform.loads.isolate_loads import IsolateLoads
from .transform.loads.prefetch_slots import PrefetchSlots
from .transform.loads.raise_copies import RaiseCopies
from .transform.loads.stage_loads import StageLoads
from .transform.memory.add_stages import AddStages
from .transform.memory.fit_stages import FitStages
from .transform.memory.insert_barriers import InsertBarriers
from .transform.memory.place_memory import PlaceBarriers, PlaceMemory
from .transform.memory.restart_blocks import RestartBlocks
from .transform.memory.share_rings import ShareRings
from .transform.memory.sink_buffers import SinkBuffers
from .transform.memory.spill_barriers import SpillBarriers
from .transform.schedule.expand_loops import ExpandLoops
from .transform.schedule.join_channels import JoinChannels
from .transform.schedule.lower_channels import LowerChannels
from .transform.schedule.schedule_loops import ScheduleLoops
from .transform.schedule.share_registers import ShareRegisters
from .transform.schedule.split_masks import SplitMasks
from .transform.schedule.split_roles import SplitRoles
from .transform.select.add_threads import AddThreads
from .transform.select.expand_exchanges import ExpandExchanges
from .transform.select.expand_fma import ExpandFma
from .transform.select.expand_thread_copies import ExpandThreadCopies
from .transform.select.expand_tma_copies import ExpandTmaCopies
from .transform.select.fold_partials import FoldPartials
from .transform.select.fuse_sums import FuseSums
from .transform.select.infer_layouts import InferLayouts
from .transform.select.select_copies import SelectCopies
from .transform.select.select_gemms import SelectGemms
from .transform.select.select_swizzles import SelectSwizzles
from .transform.select.stage_writes import StageWrites
from .transform.tensor_memory.acquire_tensor_memory import AcquireTensorMemory
from .transform.tensor_memory.connect_mma import ConnectMma
from .transform.tensor_memory.place_tensor_memory import PlaceTensorMemory
from .transform.tensor_memory.slice_epilogues import SliceEpilogues
from .transform.tensor_memory.use_tensor_memory import UseTensorMemory
from .transform.trace.mark_time import MarkTime

_TIDY = "canonicalize,cse"

STAGES: dict[str, tuple[Step, ...]] = {
    "values": (
        # Scalar variables come first, since roles and constant indices are found through them.
        Promote(fragments=False),
        WidenIndices(),
        # Upstream's canonicalisation would drop the loops that this rewrites.
        CountTrips(),
        _TIDY,
        CheckIndices(),
        FormExtremes(),
        RaiseWhile(),
        Unroll(),
        _TIDY,
        InlineCuda(),
        SplitConditions(),
        FormRoles(),
        LocalizeFragments(),
        ShareFlags(),
        EvenTrips(),
        MaskLanes(),
        CheckUniformity(),
        CheckShares(),
        CheckInstructions(),
        AbsorbLoops(),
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
        CountAhead(),
        FuseSums(),
        _TIDY,
        Simplify(),
        CheckUnset(),
        ForwardStores(),
        ForwardTiles(),
        RepeatInRoles(),
    ),
    "scheduled": (
        AddThreads(),
        IsolateLoads(),
        StageLoads(),
        RaiseCopies(),
        SelectGemms(),
        InferLayouts(),
        ExpandFma(),
        FoldPartials(),
        CheckSizes(),
        ExpandExchanges(),
        SelectSwizzles(),
        SelectCopies(),
        FormFetches(),
        HintEviction(),
        SinkBuffers(),
        AddStages(),
        FitStages(),
        ShareRings(),
        ExpandThreadCopies(),
        VersionLoops(),
        ScheduleLoops(),
        # The grid is planned on the loops as written, whose trip counts are still plain.
        PlanWalk(),
        RestartBlocks(),
        PairProducts(),
        # Loop rewrites come before the ring protocol, where peeling an iteration costs nothing.
        ExpandLoops(),
        SplitMasks(),
        _TIDY,
        Simplify(),
        _TIDY,
        Simplify(),
        StageWrites(),
        SliceEpilogues(),
        LowerWalk(),
        _TIDY,
        # The next canonicalisation would join the branches that this cuts apart.
        Reconverge(),
        # Program order tells when a buffer is live only until the roles are split.
        PlaceMemory(),
        # Until here a tcgen05 product is one blocking op on values, which every pass understands.
        UseTensorMemory(),
        SliceEpilogues(),
        ConnectMma(),
        PlaceTensorMemory(),
        SplitRoles(),
        PassTickets(),
        AcquireTensorMemory(),
        # Barriers are derived on bytes and columns, so that they order buffers that share them.
        InsertBarriers(),
        ExpandTmaCopies(),
        PrefetchSlots(),
        JoinChannels(),
        LowerChannels(),
        HoistIndices(),
        # Only now are all barriers known, and with them the ranges that get no id.
        SpillBarriers(),
        LowerChannels(),
        PlaceBarriers(),
        Promote(),
        ShareRegisters(),
        _TIDY,
        VectorizeLoops(),
    ),
    "threads": (MarkTime(), Lower()),
}

PASSES: dict[str, type[Pass]] = {
    step.name: type(step) for steps in STAGES.values() for step in steps if isinstance(step, Pass)
}


def run_stage(module: ir.Module, name: str) -> None:
    """Raises `KernelError` if a kernel is ill-formed."""
    with module.context:
        run_steps(module, STAGES[name])
