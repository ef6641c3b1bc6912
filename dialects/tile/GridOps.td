// How the blocks that are launched walk the logical grid.

defvar Tile_Axis = OptionalAttr<ConfinedAttr<I64Attr, [IntMinValue<0>, IntMaxValue<2>]>>;
defvar Tile_Count = OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>;

def Tile_WalkOp : Tile_Op<"walk", [RecursiveMemoryEffects, NoRegionArguments,
                                   SingleBlockImplicitTerminator<"NextBlockOp">,
                                   HasParent<"KernelOp">]> {
  let summary = "Runs its region once for each block of the logical grid";
  let description = [{
    Inside, `tile.block_id` is the logical block. `policy` says which of the blocks that
    are launched takes it. Under all but the first, one wave of workers persists.

    | `policy` | Logical blocks go |
    |---|---|
    | `hardware` | Each to a block of its own, as SMs fall free. |
    | `static` | To the workers in turn. |
    | `longest_first` | In turn, each long one along `uneven_axis` together with a short one. |
    | `dynamic` | Each to the worker that is free first. |
    | `stream_k` | In turn, but the workers share the trips of those in a last, partial wave. |

    The first two axes are walked in panels `panel` blocks wide along `panel_axis`. With
    `backwards`, work grows along `uneven_axis`, so that is walked from its end. With
    `pair_axis`, a worker is a cluster of two, which takes neighbours along that axis. If
    the axis is odd, the last partner repeats the other's loads and changes nothing.

    ```mlir
    tile.walk "static" attributes {panel = 16, pair_axis = 0} {
      %x = tile.block_id 0
    }
    ```
  }];
  let arguments = (ins
      Tile_OneOf<["hardware", "static", "longest_first", "dynamic", "stream_k"]>:$policy,
      Tile_Count:$panel, Tile_Axis:$panel_axis, Tile_Axis:$pair_axis, Tile_Axis:$uneven_axis,
      UnitAttr:$backwards);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$policy attr-dict-with-keyword $region";
  let hasVerifier = 1;
}

def Tile_NextBlockOp : Tile_Op<"next_block", [Pure, Terminator, HasParent<"WalkOp">]> {
  let summary = "Ends a logical block";
  let assemblyFormat = "attr-dict";
}

def Tile_ShareOp : Tile_Op<"share", [Pure, HasParent<"WalkOp">]> {
  let summary = "In a stream-K walk, the trips of the logical block that fall to this worker";
  let description = [{
    They are `first` up to, not including, `last`, of `trips` in all, which is defined
    outside the walk. Adding one worker's sums to another's takes as long as `cost` trips.
    If `bound_by_loads`, a trip waits for memory, which a part of the SMs can keep busy.

    ```mlir
    %first, %last = tile.share %trips cost 6
    ```
  }];
  let arguments = (ins I32:$trips, ConfinedAttr<I64Attr, [IntPositive]>:$cost,
                       UnitAttr:$bound_by_loads);
  let results = (outs I32:$first, I32:$last);
  let assemblyFormat = "$trips `cost` $cost attr-dict";
  let hasVerifier = 1;
}

def Tile_CombineOp : Tile_Op<"combine", [HasParent<"WalkOp">]> {
  let summary = "In a stream-K walk, adds up what the workers of a logical block have summed";
  let description = [{
    The worker that arrives last gets the sums, added in the order of the trips, and
    `is_whole`. The others get nothing of use. None waits for another. The threads of a
    block agree through `cell`.

    ```mlir
    %is_whole, %sum = tile.combine %part through %cell
        : !tile.shared<1xi32>, tensor<128x256xf32> -> tensor<128x256xf32>
    ```
  }];
  let arguments = (ins Variadic<Tile_Value>:$parts,
                       Arg<Tile_Shared, "", [MemRead, MemWrite]>:$cell);
  let results = (outs I1:$is_whole, Variadic<Tile_Value>:$sums);
  let assemblyFormat = [{
    $parts `through` $cell attr-dict `:` qualified(type($cell)) `,` type($parts) `->` type($sums)
  }];
  let hasVerifier = 1;
}

def Tile_TicketOp : Tile_Op<"ticket"> {
  let summary = "Draws the next number from a counter that all workers share";
  let description = [{
    All threads of a block get the same number, in whichever role they ask for it. The
    counter starts at zero, and is zero again once `count` numbers have been drawn.
    Numbers pass from one role to the others through `slots`.

    ```mlir
    %number = tile.ticket %counter of %count through %slots
        : !tile.global<1xi32>, !tile.shared<2xi32>
    ```
  }];
  let arguments = (ins Arg<Tile_Global, "", [MemRead, MemWrite]>:$counter, I32:$count,
                       Arg<Tile_Shared, "", [MemRead, MemWrite]>:$slots);
  let results = (outs I32:$result);
  let assemblyFormat = [{
    $counter `of` $count `through` $slots attr-dict
    `:` qualified(type($counter)) `,` qualified(type($slots))
  }];
}

def Tile_WorkerIdOp : Tile_IdOp<"worker_id",
    "The index of this block or cluster among those launched"> {
  let description = [{
    A kernel that asks for it is persistent. It is launched with as many workers as the
    device holds at once, or as `workers` says, but no more than `per_block`, or else one,
    for each logical block.
  }];
  let arguments = (ins Tile_Count:$workers, Tile_Count:$per_block);
}
def Tile_WorkerCountOp : Tile_IdOp<"worker_count",
    "In a persistent kernel, how many blocks or clusters were launched">;
