// What kernels written instruction by instruction need.

def Tile_PtxOp : Tile_OrderingOp<"ptx"> {
  let summary = "PTX that each thread runs as it is written";
  let description = [{
    In `text`, `$n` is a register: first the results, then the operands. `$$` is a
    dollar sign. The first `tied` results start as the first `tied` operands, and share
    their registers. `needs` names what the target must have. The compiler reads
    from the text what it touches and orders, and adds no barrier for it.

    ```mlir
    %time = tile.ptx "mov.u32 $0, %clock;"() : () -> i32
    ```
  }];
  let arguments = (ins StrAttr:$text, Variadic<Tile_Scalar>:$inputs,
                       DefaultValuedOptionalAttr<I64Attr, "0">:$tied,
                       OptionalAttr<Tile_OneOf<["tma", "wgmma", "tcgen05"]>>:$needs);
  let results = (outs Variadic<Tile_Scalar>:$outputs);
  let assemblyFormat = "$text `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs)";
  let hasVerifier = 1;
}

def Tile_TensorMapOp : Tile_Op<"tensor_map", [Pure]> {
  let summary = "The address of a tensor map of a whole argument, which the launch encodes";
  let description = [{
    `box` is ordered like the tensor's shape, and `swizzle` is a span in bytes.
  }];
  let arguments = (ins Tile_Global:$buffer, DenseI64ArrayAttr:$box, I64Attr:$swizzle);
  let results = (outs I64:$result);
  let assemblyFormat = [{
    $buffer `box` $box `swizzle` $swizzle attr-dict `:` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}
