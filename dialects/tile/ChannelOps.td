// Slots that pass between those who fill them and those who use them.

def Tile_ChannelOp : Tile_Op<"channel",
    [DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "A ring of slots that pass from a producer to consumers and back";
  let description = [{
    The producer acquires a slot, fills it and commits it. Consumers await it, use it and
    release it. Each side takes the slots in order, and all start out free. Every range of
    threads that commits, or releases, does so for every slot. Both sides may be the same
    threads.

    The first dimension of `payload` counts the slots. Without one, the channel orders
    whatever its two sides do.

    | `scope` | The two sides |
    |---|---|
    | none | Are in one block. |
    | `cluster` | Each block's producer fills a slot in every block, so all must have released it. |
    | `pair` | The even block's tensor cores are one side, for both blocks of a pair. |
    | `turns` | Are `depth` warpgroups in rotation, which only await and release. The first starts. |

    ```mlir
    %a = tile.channel "a" depth 4 of %ring : !tile.shared<4x128x64xf16>
    %free = tile.acquire %a
    tile.tma_load %window to %slot signal %a[%free] : ..., !tile.channel
    tile.commit %a[%free] {by = "one"}
    %full = tile.await %a
    tile.release %a : !tile.channel
    ```
  }];
  let arguments = (ins StrAttr:$label, ConfinedAttr<I64Attr, [IntPositive]>:$depth,
                       Optional<AnyTypeOf<[Tile_Shared, Tile_Tmem]>>:$payload,
                       OptionalAttr<Tile_OneOf<["cluster", "pair", "turns"]>>:$scope);
  let results = (outs Res<Tile_Channel, "", [MemAlloc]>:$result);
  let assemblyFormat = "$label `depth` $depth (`of` $payload^ `:` type($payload))? attr-dict";
  let hasVerifier = 1;
}

// These ops count as writes of the payload, or without one as ordering all memory.
class Tile_ChannelUseOp<string mnemonic>
    : Tile_Op<mnemonic, [DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let hasVerifier = 1;
}

class Tile_TakeSlotOp<string mnemonic, string text> : Tile_ChannelUseOp<mnemonic> {
  let summary = text;
  let arguments = (ins Tile_Channel:$channel);
  let results = (outs I32:$result);
  let assemblyFormat = "$channel attr-dict";
}

def Tile_AcquireOp : Tile_TakeSlotOp<"acquire",
                                     "Waits until the next slot is free, and gives its number">;

def Tile_CommitOp : Tile_ChannelUseOp<"commit"> {
  let summary = "Passes an acquired slot to the consumers";
  let description = [{
    They get it once the TMA loads that signal it have landed, and what `by` names is done:

    | `by` | Covers |
    |---|---|
    | none | What all threads of the range have done so far. |
    | `copies` | That, and their `cp.async` copies. |
    | `one` | What the thread that starts TMA loads has done. Only its warp waits to acquire. |
    | `mma` | The range's tcgen05 MMAs so far. Only the warp that issues them waits to acquire. |
  }];
  let arguments = (ins Tile_Channel:$channel, I32:$index,
                       OptionalAttr<Tile_OneOf<["copies", "one", "mma"]>>:$by);
  let assemblyFormat = "$channel `[` $index `]` attr-dict";
}

def Tile_AwaitOp : Tile_TakeSlotOp<"await",
                                   "Waits until the next slot is committed, and gives its number">;

def Tile_ReleaseOp : Tile_ChannelUseOp<"release"> {
  let summary = "Gives back the oldest slot that is still held";
  let description = [{
    `ring` is a channel, or the ring of a `tile.fetch` that has none yet. `by` is as for
    `tile.commit`.
  }];
  let arguments = (ins AnyTypeOf<[Tile_Shared, Tile_Channel]>:$ring,
                       OptionalAttr<Tile_OneOf<["mma"]>>:$by);
  let assemblyFormat = "$ring attr-dict `:` type($ring)";
}

def Tile_DrainOp : Tile_ChannelUseOp<"drain"> {
  let summary = "Lets the producer wait until every slot that it has committed is released";
  let description = [{
    The payload's bytes are then free for another use. It takes no slot, so it may run any
    number of times. `ring` is as for `tile.release`.
  }];
  let arguments = (ins AnyTypeOf<[Tile_Shared, Tile_Channel]>:$ring);
  let assemblyFormat = "$ring attr-dict `:` type($ring)";
}
