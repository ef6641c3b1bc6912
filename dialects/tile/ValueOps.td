// Ops on tiles held in registers.

def Tile_UndefOp : Tile_Op<"undef", [Pure]> {
  let summary = "A tile or scalar that nothing has written";
  let description = [{
    `label` names the author's buffer whose first contents it is.
  }];
  let arguments = (ins OptionalAttr<StrAttr>:$label);
  let results = (outs AnyTypeOf<[Tile_Value, Tile_Scalar]>:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Tile_SplatOp : Tile_Op<"splat", [Pure, Tile_ElementOf<"result", "value">]> {
  let summary = "A tile with one value everywhere";
  let arguments = (ins Tile_Scalar:$value);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$value attr-dict `:` type($result)";
}

def Tile_NameOp : Tile_Op<"name", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "Marks a tile as a value of the named fragment";
  let description = [{
    It carries the fragment's name, and its pinned `layout` if any, to layout
    inference, which removes it.
  }];
  let arguments = (ins Tile_Value:$value, StrAttr:$label, OptionalAttr<Tile_Layout>:$layout);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$value $label attr-dict `:` type($result)";
}

def Tile_ConvertOp : Tile_Op<"convert", [Pure]> {
  let summary = "The same tile in another layout";
  let description = [{
    After `tile-expand-exchanges`, each element keeps its warp.
  }];
  let arguments = (ins Tile_Value:$value);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$value attr-dict `:` type($value) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_ReshapeOp : Tile_Op<"reshape", [Pure, AllElementTypesMatch<["value", "result"]>,
                                         AllElementCountsMatch<["value", "result"]>]> {
  let summary = "The elements of a tile in row-major order, under another shape";
  let description = [{
    After `tile-expand-exchanges`, each element keeps its thread and register.
  }];
  let arguments = (ins Tile_Value:$value);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$value attr-dict `:` type($value) `->` type($result)";
}

def Tile_UnstackOp : Tile_Op<"unstack", [Pure]> {
  let summary = "One tile for each position along an axis, which they lack";
  let description = [{
    Once tiles have layouts, a thread holds all positions along the axis or none.

    ```mlir
    %even, %odd = tile.unstack %pairs axis 1 : tensor<64x2xf32> -> tensor<64xf32>, tensor<64xf32>
    ```
  }];
  let arguments = (ins Tile_Value:$value, I64Attr:$axis);
  let results = (outs Variadic<Tile_Value>:$parts);
  let assemblyFormat = "$value `axis` $axis attr-dict `:` type($value) `->` type($parts)";
  let hasVerifier = 1;
}

def Tile_StackOp : Tile_Op<"stack", [Pure]> {
  let summary = "The inverse of `tile.unstack`";
  let arguments = (ins Variadic<Tile_Value>:$parts, I64Attr:$axis);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$parts `axis` $axis attr-dict `:` type($parts) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_ExtractOp : Tile_Op<"extract", [Pure, Tile_ElementOf<"value", "result">]> {
  let summary = "One element of a tile, in every thread";
  let arguments = (ins Tile_Value:$value, DenseI64ArrayAttr:$position);
  let results = (outs Tile_Scalar:$result);
  let assemblyFormat = "$value `` $position attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def Tile_InsertOp : Tile_Op<"insert", [Pure, AllTypesMatch<["value", "result"]>,
                                       Tile_ElementOf<"value", "element">]> {
  let summary = "A tile with one element replaced by a uniform scalar";
  let arguments = (ins Tile_Scalar:$element, Tile_Value:$value, DenseI64ArrayAttr:$position);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$element `,` $value `` $position attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def Tile_ParallelOp : Tile_Op<"parallel", [RecursiveMemoryEffects,
                                           SingleBlockImplicitTerminator<"YieldOp">]> {
  let summary = "Independent iterations, shared out among the threads";
  let description = [{
    The body is scalar code and takes effect once for each point of `shape`. It gets
    the point's coordinates and one element of each input tile, and yields one
    element of each result. An input may ignore loop dimensions; a result may ignore
    only those of size one. A tile dimension of size one may be indexed by `0`.

    `maps` holds, for each input and then each result, the loop dimension of every
    tile dimension, or -1. `layout` says which thread runs which iteration.

    ```mlir
    %sum = tile.parallel (%i, %j) in [64, 32]
        ins(%x = %tile[%i, %j] : tensor<64x32xf32>, %b = %bias[%j] : tensor<32xf32>)
        outs([%i, %j] : tensor<64x32xf32>) {
      %y = arith.addf %x, %b : f32
      tile.yield %y : f32
    }
    ```
  }];
  let arguments = (ins Variadic<Tile_Value>:$inputs, DenseI64ArrayAttr:$shape,
                       TypedArrayAttrBase<DenseI64ArrayAttr, "dimension maps">:$maps,
                       OptionalAttr<Tile_Layout>:$layout);
  let results = (outs Variadic<Tile_Value>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

def Tile_ReduceOp : Tile_Op<"reduce", [RecursiveMemoryEffects, SameVariadicOperandSize,
                                       SingleBlockImplicitTerminator<"YieldOp">]> {
  let summary = "Combines the elements of tiles along one axis";
  let description = [{
    The region combines two tuples of elements, one element per input, and must be
    associative and commutative. `identities` stand in for padding. The results
    lack the axis; if they keep it, they hold one partial result for each thread
    along it, or for each group of threads that shuffles can reach.

    ```mlir
    %max = tile.reduce %scores from %low axis 1 : tensor<64x32xf32> from f32 -> tensor<64xf32> {
    ^bb0(%a: f32, %b: f32):
      %c = arith.maxnumf %a, %b : f32
      tile.yield %c : f32
    }
    ```
  }];
  let arguments = (ins Variadic<Tile_Value>:$inputs, Variadic<Tile_Scalar>:$identities,
                       I64Attr:$axis);
  let results = (outs Variadic<Tile_Value>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $inputs `from` $identities `axis` $axis `:` type($inputs) `from` type($identities)
    `->` type($outputs) $region attr-dict
  }];
  let hasVerifier = 1;
}

def Tile_GemmOp : Tile_Op<"gemm", [AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
    OptionalTypesMatchWith<"the accumulator has the result's type", "result", "acc", "$_self">]> {
  let summary = "`acc + a @ b`";
  let description = [{
    `a` and `b` are tiles or buffers. Without `acc`, or if `keep` is false, the
    product stands alone. `tf32` lets float32 operands be truncated. `policy` says how
    warps share the result: by `rows`, by `columns` or as `square` as they can.
    `via` names the instruction; `tile-select-gemms` fills it in. With `pair`, `b` is
    half of the columns, and the other block of a pair has the rest.

    If `in_flight`, the op only starts the product, as one wgmma group. Its operands
    stay in use until a `tile.mma_wait` retires it. Until then the result may only
    be the accumulator of another such op; other uses take it from `tile.settle`.

    ```mlir
    %d = tile.gemm %a, %b into %c {transpose_b}
        : !tile.shared<64x32xf16>, !tile.shared<128x32xf16> -> tensor<64x128xf32>
    ```
  }];
  let arguments = (ins AnyTypeOf<[Tile_Value, Tile_Buffer]>:$a,
                       AnyTypeOf<[Tile_Value, Tile_Buffer]>:$b,
                       Optional<Tile_Value>:$acc, Optional<I1>:$keep,
                       UnitAttr:$transpose_a, UnitAttr:$transpose_b,
                       UnitAttr:$unsigned_a, UnitAttr:$unsigned_b, UnitAttr:$tf32,
                       UnitAttr:$in_flight, UnitAttr:$pair,
                       OptionalAttr<Tile_OneOf<["square", "rows", "columns"]>>:$policy,
                       OptionalAttr<Tile_OneOf<["tcgen05", "wgmma", "mma", "fma"]>>:$via);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = [{
    $a `,` $b (`into` $acc^)? (`if` $keep^)? (`via` $via^)? attr-dict
    `:` type($a) `,` type($b) `->` type($result)
  }];
  let hasVerifier = 1;
}
