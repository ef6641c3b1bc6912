// What kernels written instruction by instruction need.

def Tile_PtxOp : Tile_OrderingOp<"ptx"> {
  let summary = "PTX that each thread runs as it is written";
  let description = [{
    In `text`, `$n` is a register: first the results, then the operands. `$$` is a
    dollar sign. The first `tied` results start as the first `tied` operands, and share
    their registers. `needs` names what the target must have. The compiler reads
    from the text what it touches and orders. It adds no barrier for it, except that
    with `ordered` its accesses to shared memory count as a statement's.

    ```mlir
    %time = tile.ptx "mov.u32 $0, %clock;"() : () -> i32
    ```
  }];
  let arguments = (ins StrAttr:$text, Variadic<Tile_Scalar>:$inputs,
                       DefaultValuedOptionalAttr<I64Attr, "0">:$tied,
                       OptionalAttr<Tile_OneOf<["tma", "wgmma", "tcgen05"]>>:$needs,
                       UnitAttr:$ordered);
  let results = (outs Variadic<Tile_Scalar>:$outputs);
  let assemblyFormat = "$text `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs)";
  let hasVerifier = 1;
}

def Tile_TensorMapOp : Tile_Op<"tensor_map", [Pure]> {
  let summary = "The address of a tensor map of a whole argument, which the launch encodes";
  let description = [{
    `box` is ordered like the tensor's shape, and `swizzle` is a span in bytes. With `dims`,
    the map has those dimensions of the tensor, where -1 adds one of size 1.
  }];
  let arguments = (ins Tile_Global:$buffer, DenseI64ArrayAttr:$box, I64Attr:$swizzle,
                       OptionalAttr<DenseI64ArrayAttr>:$dims);
  let results = (outs I64:$result);
  let assemblyFormat = [{
    $buffer `box` $box `swizzle` $swizzle attr-dict `:` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Tile_CudaSourceOp : Tile_OrderingOp<"cuda_source"> {
  let summary = "CUDA C++ that the kernel's calls can use";
  let arguments = (ins StrAttr:$text);
  let assemblyFormat = "$text attr-dict";
}

def Tile_CallOp : Tile_OrderingOp<"call"> {
  let summary = "Calls a function of CUDA C++ in each thread";
  let description = [{
    `types` spells in C++ the type of each operand, and then that of the result. A pointer
    is the result of a `tile.address`, and so is a reference, which ends in `&`. A string
    literal in its place stands for an argument with no operand. `block` gives the extents
    that `threadIdx` counts in. `tile-inline-cuda` replaces it.

    ```mlir
    %y = tile.call "__umulhi"(%a, %b) ["unsigned", "unsigned", "unsigned"] : (i32, i32) -> i32
    ```
  }];
  let arguments = (ins StrAttr:$callee, Variadic<Tile_Scalar>:$inputs, StrArrayAttr:$types,
                       OptionalAttr<DenseI64ArrayAttr>:$block);
  let results = (outs Optional<Tile_Scalar>:$result);
  let assemblyFormat = [{
    $callee `(` $inputs `)` $types attr-dict `:` functional-type($inputs, $result)
  }];
  let hasVerifier = 1;
}
