// Loads that may run ahead of the statements before them.

def Tile_FetchOp : Tile_Op<"fetch", [RecursiveMemoryEffects,
                                     SingleBlockImplicitTerminator<"YieldOp">]> {
  let summary = "Fills the next slot of a ring and returns that slot";
  let description = [{
    The ring is a shared buffer whose first dimension counts the slots. The region
    gets the slot and fills it from global memory that does not change, with copies
    and parallel loops that write no element twice. It takes only scalars and global
    buffers from outside, and does not depend on which threads run it. So it may run
    any time after the slot was released, which is what lets a producer run ahead.
    `multicast` is as for `tile.tma_load`, and `evict` holds for all that it loads.

    ```mlir
    %a = tile.fetch %ring : !tile.shared<4x128x64xf16> -> !tile.shared<128x64xf16> {
    ^bb0(%slot: !tile.shared<128x64xf16>):
      tile.copy %window to %slot via "tma" : !tile.global<128x64xf16>, !tile.shared<128x64xf16>
    }
    ```
  }];
  let arguments = (ins Arg<Tile_Shared, "", [MemWrite]>:$ring, UnitAttr:$multicast,
                       Tile_Eviction:$evict);
  let results = (outs Tile_Shared:$result);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $ring attr-dict `:` qualified(type($ring)) `->` qualified(type($result)) $region
  }];
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

def Tile_AsyncMoveOp : Tile_Op<"async_move", [AttrSizedOperandSegments,
                                              AllElementTypesMatch<["source", "target"]>]> {
  let summary = "Starts to copy one element to shared memory";
  let description = [{
    Where `mask` is false, the target gets zero. Neighbouring points of a `tile.parallel`
    make one `cp.async`; where alignment rules that out, the copy is done at once. A
    `tile.arrive` with `after_copies` follows its progress.

    ```mlir
    tile.async_move %x[%row, %j] to %slot[%i, %j] if %live
        : !tile.global<?x64xf16>, !tile.shared<128x64xf16>
    ```
  }];
  let arguments = (ins Arg<Tile_Global, "", [MemRead]>:$source,
                       Variadic<Tile_Index>:$source_indices,
                       Arg<Tile_Shared, "", [MemWrite]>:$target,
                       Variadic<Tile_Index>:$target_indices, Optional<I1>:$mask,
                       Tile_Eviction:$evict);
  let assemblyFormat = [{
    $source `` custom<Indices>($source_indices, type($source_indices)) `to`
    $target `` custom<Indices>($target_indices, type($target_indices)) (`if` $mask^)? attr-dict
    `:` qualified(type($source)) `,` qualified(type($target))
  }];
  let hasVerifier = 1;
}

def Tile_PipelinedOp : Tile_Op<"pipelined", [Pure]> {
  let summary = "The condition of a pipelined `scf.while`, unchanged";
  let description = [{
    Upstream's patterns drop the attributes of an `scf.while`. This op keeps the
    loop's stages until `tile-isolate-loads` turns it into `tile.stages`.
  }];
  let arguments = (ins I1:$condition, ConfinedAttr<I64Attr, [IntPositive]>:$stages);
  let results = (outs I1:$result);
  let assemblyFormat = "$condition `stages` $stages attr-dict";
}
