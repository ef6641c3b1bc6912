// Buffers, views of them, and accesses that are complete when the op ends.

def Tile_AllocOp : Tile_Op<"alloc",
    [DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "A new, uninitialised buffer";
  let description = [{
    `layout` pins a fragment's layout. For shared memory, `swizzle` is the span in
    bytes: the last dimension is cut into panels that wide, each panel of the last
    two dimensions is stored whole, and the hardware's XOR pattern applies. Zero
    means row-major. `offset` is the place in the block's pool, in bytes for shared
    memory and in columns for tensor memory. The updates of a fragment that is a
    `reducer` communicate as seldom as they can.

    ```mlir
    %a = tile.alloc "a" {swizzle = 128} : !tile.shared<128x64xf16>
    ```
  }];
  let arguments = (ins StrAttr:$label, OptionalAttr<Tile_Layout>:$layout,
                       OptionalAttr<I64Attr>:$swizzle, OptionalAttr<I64Attr>:$offset,
                       UnitAttr:$reducer);
  let results = (outs Res<AnyTypeOf<[Tile_Shared, Tile_Fragment, Tile_Local, Tile_Tmem]>, "",
                          [MemAlloc]>:$result);
  let assemblyFormat = "$label attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_SliceOp : Tile_Op<"slice", [Pure]> {
  let summary = "A statically shaped window on a buffer";
  let description = [{
    The window starts at `indices`. Its dimensions run along the source dimensions
    `dims`, which increase. It may hang over the edge of a global buffer. Here and
    elsewhere an index is an `i32` unless written `%index : i64`.

    ```mlir
    %rows = tile.slice %q[%b, %row, %h, %c0] along [1, 3]
        : !tile.global<2x?x8x64xf16> -> !tile.global<128x64xf16>
    ```
  }];
  let arguments = (ins Tile_Buffer:$source, Variadic<Tile_Index>:$indices,
                       DenseI64ArrayAttr:$dims);
  let results = (outs Tile_Buffer:$result);
  let assemblyFormat = [{
    $source `` custom<Indices>($indices, type($indices)) `along` $dims attr-dict
    `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_ReinterpretOp : Tile_Op<"reinterpret", [Pure, AttrSizedOperandSegments]> {
  let summary = "The bytes of a whole row-major buffer with another shape or element type";
  let description = [{
    `sizes` gives the result's dynamic sizes, which only a global buffer may have.

    With `address`, the result is the global memory there. The source then only stands
    for all such memory, so that any two accesses to it count as possibly the same.
  }];
  let arguments = (ins Tile_Buffer:$source, Variadic<Tile_Index>:$sizes, Optional<I64>:$address);
  let results = (outs Tile_Buffer:$result);
  let assemblyFormat = [{
    $source (`sizes` `` custom<Indices>($sizes, type($sizes))^)? (`at` $address^)? attr-dict
    `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_AddressOp : Tile_Op<"address", [Pure]> {
  let summary = "The address of an element or a barrier, for instruction-level code";
  let description = [{
    A global address is an `i64`. Shared and tensor-memory addresses are `i32`. A
    shared buffer whose address is taken keeps its memory for the whole kernel, and
    is row-major unless its `swizzle` is set. The author orders accesses made
    through the address. One in a local buffer can only be passed to `tile.call`.
  }];
  let arguments = (ins AnyTypeOf<[Tile_Buffer, Tile_Barriers]>:$buffer,
                       Variadic<Tile_Index>:$indices);
  let results = (outs Tile_Index:$result);
  let assemblyFormat = [{
    $buffer `` custom<Indices>($indices, type($indices)) attr-dict
    `:` type($buffer) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_LoadOp : Tile_Op<"load", [Tile_ElementOf<"buffer", "result">]> {
  let summary = "Reads one element";
  let arguments = (ins Arg<Tile_Buffer, "", [MemRead]>:$buffer, Variadic<Tile_Index>:$indices);
  let results = (outs Tile_Scalar:$result);
  let assemblyFormat = [{
    $buffer `` custom<Indices>($indices, type($indices)) attr-dict `:` type($buffer)
  }];
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store", [Tile_ElementOf<"buffer", "value">]> {
  let summary = "Writes one element";
  let description = [{
    A store to a started reducer is a `contribution`: `counted` if a repeat would
    show, else `idempotent`.
  }];
  let arguments = (ins Tile_Scalar:$value, Arg<Tile_Buffer, "", [MemWrite]>:$buffer,
                       Variadic<Tile_Index>:$indices,
                       OptionalAttr<Tile_OneOf<["counted", "idempotent"]>>:$contribution);
  let assemblyFormat = [{
    $value `,` $buffer `` custom<Indices>($indices, type($indices)) attr-dict `:` type($buffer)
  }];
  let hasVerifier = 1;
}

def Tile_AtomicOp : Tile_Op<"atomic", [AttrSizedOperandSegments,
                                       Tile_ElementOf<"buffer", "result">]> {
  let summary = "Updates one element atomically and returns what it held";
  let description = [{
    `load` takes no value, `cas` takes the expected and the new value, and the other
    kinds take one. The scope is the device. `nibble` takes four bits and 0 or 1, and
    stores them in that half of a byte. It returns nothing of use, and a thread that
    stores both halves needs no atomic.

    ```mlir
    %old = tile.atomic "add" %count[%c0], %c1 : !tile.global<1xi32>, i32
    ```
  }];
  let arguments = (ins
      Tile_OneOf<["add", "max", "min", "umax", "umin", "and", "or", "xor", "exchange", "cas",
                  "load", "store", "nibble"]>:$kind,
      Arg<Tile_Buffer, "", [MemRead, MemWrite]>:$buffer, Variadic<Tile_Index>:$indices,
      Variadic<Tile_Scalar>:$values,
      OptionalAttr<Tile_OneOf<["acquire", "release", "acq_rel", "seq_cst"]>>:$order);
  let results = (outs Tile_Scalar:$result);
  let assemblyFormat = [{
    $kind $buffer `` custom<Indices>($indices, type($indices)) (`,` $values^)? attr-dict
    `:` type($buffer) (`,` type($values)^)?
  }];
  let hasVerifier = 1;
}

def Tile_CopyOp : Tile_Op<"copy"> {
  let summary = "Copies a buffer or window to another of the same shape and element type";
  let description = [{
    `via` names the instructions: `tma` (a tensor map), `bulk` (a plain bulk copy)
    or `threads`. `tile-select-copies` fills it in where it is absent.
    `evict` asks L2 to give up the global side's lines before or after others. Only
    TMA follows it.

    ```mlir
    tile.copy %window to %a : !tile.global<128x64xf16>, !tile.shared<128x64xf16>
    ```
  }];
  let arguments = (ins Arg<Tile_Buffer, "", [MemRead]>:$source,
                       Arg<Tile_Buffer, "", [MemWrite]>:$target,
                       OptionalAttr<Tile_OneOf<["tma", "bulk", "threads"]>>:$via,
                       Tile_Eviction:$evict);
  let assemblyFormat = [{
    $source `to` $target (`via` $via^)? attr-dict `:` type($source) `,` type($target)
  }];
  let hasVerifier = 1;
}

def Tile_ReadOp : Tile_Op<"read"> {
  let summary = "The contents of a buffer or window, as a tile";
  let arguments = (ins Arg<Tile_Buffer, "", [MemRead]>:$source);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_WriteOp : Tile_Op<"write"> {
  let summary = "Writes a tile to a buffer or window";
  let description = [{
    With `accumulate`, each element is added atomically instead. With `staging`, each
    warp sends its rows through its own part of that buffer with TMA; the buffer's
    shape is warps x slots x rows x columns. `via` is what the author asked of the
    copy that this was.
  }];
  let arguments = (ins Tile_Value:$value, Arg<Tile_Buffer, "", [MemWrite]>:$target,
                       Arg<Optional<Tile_Shared>, "", [MemRead, MemWrite]>:$staging,
                       UnitAttr:$accumulate,
                       OptionalAttr<Tile_OneOf<["tma", "bulk", "threads"]>>:$via);
  let assemblyFormat = [{
    $value `to` $target (`through` `(` $staging^ `:` qualified(type($staging)) `)`)? attr-dict
    `:` type($value) `,` type($target)
  }];
  let hasVerifier = 1;
}
