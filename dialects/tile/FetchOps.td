// Loads that may run ahead of the statements before them.

def Tile_FetchOp : Tile_Op<"fetch"> {
  let summary = "Copies a window to the next slot of a ring and returns that slot";
  let description = [{
    The ring is a shared buffer whose first dimension counts the slots. The copy may
    run any time after the slot was released, which is what lets a producer run ahead.
    `via`, `evict` and `multicast` are as for `tile.copy` and `tile.tma_load`.

    ```mlir
    %a = tile.fetch %window into %ring via "tma"
        : !tile.global<128x64xf16>, !tile.shared<4x128x64xf16> -> !tile.shared<128x64xf16>
    ```
  }];
  let arguments = (ins Arg<Tile_Global, "", [MemRead]>:$source,
                       Arg<Tile_Shared, "", [MemWrite]>:$ring,
                       Tile_OneOf<["tma", "bulk", "threads"]>:$via, UnitAttr:$multicast,
                       Tile_Eviction:$evict);
  let results = (outs Tile_Shared:$result);
  let assemblyFormat = [{
    $source `into` $ring `via` $via attr-dict
    `:` qualified(type($source)) `,` qualified(type($ring)) `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}
