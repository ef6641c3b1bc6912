// Blackwell's tensor cores and their memory.
//
// `tile.read` and `tile.write` move tiles between tensor memory and the registers of whole
// warpgroups. They and the ops below carry their own `tcgen05` fences, so any barrier orders them.

def Tile_TensorMmaOp : Tile_Op<"tensor_mma", [AttrSizedOperandSegments]> {
  let summary = "Starts `d += a @ b` on the tensor cores, with `d` in tensor memory";
  let description = [{
    One thread of the range issues it, and a later `tile.tensor_commit` tells when it
    is done. If `blocking`, it is complete when the op ends instead, which
    `tile-connect-mma` brings about. If `keep` is false, `d` is overwritten.
    float32 operands are truncated.

    With `pair`, the even block of a pair issues it for both. Each block has its own
    rows of `a` and `d`, and half of the columns of `b`.

    With `scales`, each run of `scale_blocks` elements along K, of `a` and of `b`, is
    multiplied by one byte of its scales, and `from` is the position along K that they
    are counted from. Scaled `i8` operands hold two e2m1 numbers each.

    ```mlir
    tile.tensor_mma %a, %b into %d if %later {transpose_b}
        : !tile.shared<128x64xf16>, !tile.shared<256x64xf16>, !tile.tmem<128x256xf32>
    ```
  }];
  let arguments = (ins Arg<AnyTypeOf<[Tile_Shared, Tile_Tmem]>, "", [MemRead]>:$a,
                       Arg<Tile_Shared, "", [MemRead]>:$b,
                       Arg<Tile_Tmem, "", [MemRead, MemWrite]>:$d, I1:$keep,
                       Arg<Variadic<Tile_Tmem>, "", [MemRead]>:$scales, Optional<I32>:$scale_start,
                       UnitAttr:$transpose_a, UnitAttr:$transpose_b,
                       UnitAttr:$unsigned_a, UnitAttr:$unsigned_b,
                       UnitAttr:$pair, UnitAttr:$blocking,
                       OptionalAttr<DenseI64ArrayAttr>:$scale_blocks);
  let assemblyFormat = [{
    $a `,` $b `into` $d `if` $keep
    (`scales` `(` $scales^ `:` qualified(type($scales)) `)`)? (`from` $scale_start^)? attr-dict
    `:` type($a) `,` qualified(type($b)) `,` qualified(type($d))
  }];
  let hasVerifier = 1;
}

def Tile_TensorCopyOp : Tile_Op<"tensor_copy"> {
  let summary = "Starts a copy of block scales to tensor memory";
  let description = [{
    Each 128 words of the source are 32 rows of 4 columns, and every quarter of the
    lanes gets all of them. Later products of the same range see the result. With
    `pair`, each block of the pair copies its own.
  }];
  let arguments = (ins Arg<Tile_Shared, "", [MemRead]>:$source,
                       Arg<Tile_Tmem, "", [MemWrite]>:$target, UnitAttr:$pair);
  let assemblyFormat = [{
    $source `to` $target attr-dict `:` qualified(type($source)) `,` qualified(type($target))
  }];
  let hasVerifier = 1;
}

def Tile_TensorCommitOp : Tile_OrderingOp<"tensor_commit"> {
  let summary = "Arrives once on an mbarrier when the range's products so far are done";
  let description = [{
    With `everywhere`, it arrives on the barrier of each block of the cluster. `pair` must
    be as on the products.
  }];
  let arguments = (ins Tile_Barriers:$barriers, I32:$index, UnitAttr:$everywhere, UnitAttr:$pair);
  let assemblyFormat = "$barriers `[` $index `]` attr-dict `:` qualified(type($barriers))";
}

def Tile_TensorAcquireOp : Tile_OrderingOp<"tensor_acquire"> {
  let summary = "Takes columns of the SM's tensor memory, and gives their address";
  let description = [{
    The whole block runs it. The hardware reports the address through `mailbox`.

    ```mlir
    %base = tile.tensor_acquire 256 through %mailbox : !tile.shared<1xi32>
    %acc = tile.tensor_view "acc" %base offset 128 : !tile.tmem<128x128xf32>
    tile.tensor_free 256 at %base
    ```
  }];
  let arguments = (ins I64Attr:$columns, Tile_Shared:$mailbox, UnitAttr:$pair);
  let results = (outs I32:$result);
  let assemblyFormat = "$columns `through` $mailbox attr-dict `:` qualified(type($mailbox))";
  let hasVerifier = 1;
}

def Tile_TensorViewOp : Tile_Op<"tensor_view", [Pure]> {
  let summary = "A buffer that starts `offset` columns into what the block has acquired";
  let arguments = (ins StrAttr:$label, I32:$base, I64Attr:$offset);
  let results = (outs Tile_Tmem:$result);
  let assemblyFormat = "$label $base `offset` $offset attr-dict `:` qualified(type($result))";
}

def Tile_TensorFreeOp : Tile_OrderingOp<"tensor_free"> {
  let summary = "Gives the columns back once the whole block, or pair, has got here";
  let arguments = (ins I64Attr:$columns, I32:$base, UnitAttr:$pair);
  let assemblyFormat = "$columns `at` $base attr-dict";
}
