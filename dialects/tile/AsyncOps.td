// Work that completes later, and the ops that order it.

def Tile_Channel : TypeDef<Tile_Dialect, "Channel"> {
  let mnemonic = "channel";
  let summary = "channel";
  let description = [{
    The result of a `tile.channel`. Control flow never carries it.
  }];
}

// Upstream passes must neither drop these ops nor move memory accesses across them.
class Tile_OrderingOp<string mnemonic, list<Trait> traits = []>
    : Tile_Op<mnemonic, !listconcat(traits, [MemoryEffects<[MemRead, MemWrite]>])>;

def Tile_SyncOp : Tile_OrderingOp<"sync"> {
  let summary = "A barrier for the current thread range";
  let description = [{
    With `id`, it is that named barrier instead, for `count` threads; and with
    `no_wait` the threads only arrive.
  }];
  let arguments = (ins Optional<I32>:$id, OptionalAttr<I64Attr>:$count, UnitAttr:$no_wait);
  let assemblyFormat = "(`id` $id^)? attr-dict";
}

def Tile_ClusterSyncOp : Tile_OrderingOp<"cluster_sync"> {
  let summary = "A barrier for every thread of the cluster";
  let assemblyFormat = "attr-dict";
}

def Tile_ProxyFenceOp : Tile_OrderingOp<"proxy_fence"> {
  let summary = "Orders this thread's ordinary accesses before later TMA and MMA accesses";
  let arguments = (ins UnitAttr:$with_global);
  let assemblyFormat = "attr-dict";
}

def Tile_SetRegistersOp : Tile_OrderingOp<"set_registers"> {
  let summary = "Lowers or raises the registers of each thread of the current warpgroups";
  let arguments = (ins I64Attr:$count, UnitAttr:$increase);
  let assemblyFormat = "$count attr-dict";
  let hasVerifier = 1;
}

def Tile_AllocBarriersOp : Tile_Op<"alloc_barriers",
    [DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "mbarriers, initialised when the kernel starts";
  let description = [{
    ```mlir
    %ready = tile.alloc_barriers "ready" arrivals [128, 128] : !tile.barriers<2>
    ```
  }];
  let arguments = (ins StrAttr:$label, DenseI64ArrayAttr:$arrivals, OptionalAttr<I64Attr>:$offset);
  let results = (outs Res<Tile_Barriers, "", [MemAlloc]>:$result);
  let assemblyFormat = "$label `arrivals` $arrivals attr-dict `:` qualified(type($result))";
  let hasVerifier = 1;
}

def Tile_ArriveOp : Tile_OrderingOp<"arrive", [AttrSizedOperandSegments]> {
  let summary = "Arrives on an mbarrier";
  let description = [{
    Each thread arrives, unless `once_per` says that one does for its `warp` or for
    the whole `range`. It first expects `bytes` more bytes. With `block`, the barrier
    is that of the cluster's block of that rank, and with `everywhere` that of each
    block. With `after_copies`, the arrival happens when the thread's
    `tile.async_copy` work is done.
  }];
  let arguments = (ins Tile_Barriers:$barriers, I32:$index, Optional<I32>:$bytes,
                       Optional<I32>:$block, OptionalAttr<Tile_OneOf<["warp", "range"]>>:$once_per,
                       UnitAttr:$everywhere, UnitAttr:$after_copies);
  let assemblyFormat = [{
    $barriers `[` $index `]` (`expecting` $bytes^)? (`in` $block^)? attr-dict
    `:` qualified(type($barriers))
  }];
}

def Tile_WaitOp : Tile_OrderingOp<"wait"> {
  let summary = "Waits until an mbarrier's phase of this parity is complete";
  let arguments = (ins Tile_Barriers:$barriers, I32:$index, I32:$parity);
  let assemblyFormat = [{
    $barriers `[` $index `]` `parity` $parity attr-dict `:` qualified(type($barriers))
  }];
}

def Tile_TmaLoadOp : Tile_Op<"tma_load"> {
  let summary = "Starts a TMA copy to shared memory";
  let description = [{
    One thread of the range tells the barrier to expect the bytes and starts the
    copy; with `arrive` it also arrives. With `multicast`, every block of the cluster
    runs the same copy, and each fetches a share for all. With `pair`, the barrier is
    that of the even block of a pair, whose products read the target in both.
    `evict` is as for `tile.copy`. Here and on `tile.tma_store`, `tile.bulk` selects a
    plain bulk copy in place of a tensor map. In place of a barrier it may signal an
    acquired slot of a channel.
  }];
  let arguments = (ins Arg<Tile_Global, "", [MemRead]>:$source,
                       Arg<Tile_Shared, "", [MemWrite]>:$target,
                       AnyTypeOf<[Tile_Barriers, Tile_Channel]>:$barriers, I32:$index,
                       UnitAttr:$arrive, UnitAttr:$multicast, UnitAttr:$pair,
                       Tile_Eviction:$evict);
  let assemblyFormat = [{
    $source `to` $target `signal` $barriers `[` $index `]` attr-dict
    `:` qualified(type($source)) `,` qualified(type($target)) `,` type($barriers)
  }];
  let hasVerifier = 1;
}

def Tile_TmaStoreOp : Tile_Op<"tma_store"> {
  let summary = "Starts a TMA copy to global memory, as one bulk group of one thread";
  let arguments = (ins Arg<Tile_Shared, "", [MemRead]>:$source,
                       Arg<Tile_Global, "", [MemWrite]>:$target, Tile_Eviction:$evict);
  let assemblyFormat = [{
    $source `to` $target attr-dict `:` qualified(type($source)) `,` qualified(type($target))
  }];
  let hasVerifier = 1;
}

def Tile_AsyncCopyOp : Tile_Op<"async_copy"> {
  let summary = "Starts a copy to shared memory by all threads, as one `cp.async` group";
  let description = [{
    Where alignment rules out `cp.async`, the copy is done at once and the group is empty.
    `layout` says which thread copies each element, and so may read it after its own wait.
  }];
  let arguments = (ins Arg<Tile_Global, "", [MemRead]>:$source,
                       Arg<Tile_Shared, "", [MemWrite]>:$target,
                       OptionalAttr<Tile_Layout>:$layout);
  let assemblyFormat = [{
    $source `to` $target attr-dict `:` qualified(type($source)) `,` qualified(type($target))
  }];
  let hasVerifier = 1;
}

class Tile_GroupWaitOp<string mnemonic, string groups, dag more = (ins)>
    : Tile_OrderingOp<mnemonic> {
  let summary = "Waits until at most `pending` " # groups # " are unfinished";
  let arguments = !con((ins ConfinedAttr<I64Attr, [IntNonNegative]>:$pending), more);
  let assemblyFormat = "$pending attr-dict";
}

def Tile_MmaWaitOp : Tile_GroupWaitOp<"mma_wait", "wgmma groups">;
def Tile_AsyncWaitOp : Tile_GroupWaitOp<"async_wait", "`cp.async` groups">;
def Tile_StoreWaitOp : Tile_GroupWaitOp<"store_wait", "bulk groups", (ins UnitAttr:$source_only)> {
  let description = [{
    With `source_only`, a group counts as finished once it has read shared memory.
  }];
}

def Tile_SettleOp : Tile_OrderingOp<"settle", [AllTypesMatch<["value", "result"]>]> {
  let summary = "The result of an in-flight `tile.gemm`, after the wait that retired it";
  let description = [{
    It emits no instruction. It keeps later reads of the registers below the wait.
  }];
  let arguments = (ins Tile_Value:$value);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$value attr-dict `:` type($result)";
}
