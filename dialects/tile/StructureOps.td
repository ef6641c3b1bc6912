// Kernels, thread ranges and the scalars that describe them.

def Tile_KernelOp : Tile_Op<"kernel", [IsolatedFromAbove, NoTerminator, SingleBlock, Symbol]> {
  let summary = "The program of one thread block";
  let description = [{
    `grid` is the logical grid, with `?` for sizes known only at launch. Arguments
    are global buffers and scalars. What a launch knows about them, and how
    the kernel is launched, stands in [attributes](attributes.md).

    ```mlir
    tile.kernel @scale(%x: !tile.global<?xf32> {tile.aligned}, %by: f32) threads(128) grid(?) {
    }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, I64Attr:$threads, DenseI64ArrayAttr:$grid,
                       DictArrayAttr:$arg_attrs);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

def Tile_RoleOp : Tile_Op<"role", [RecursiveMemoryEffects, NoRegionArguments,
                                   SingleBlockImplicitTerminator<"YieldOp">]> {
  let summary = "Runs a region on a range of the block's threads";
  let description = [{
    Threads `first` up to, not including, `last` run the region; the rest skip it.
    The results are defined on those threads alone.

    ```mlir
    %acc = tile.role 0 to 128 -> tensor<64x64xf32> { ... }
    ```
  }];
  let arguments = (ins I64Attr:$first, I64Attr:$last);
  let results = (outs Variadic<AnyType>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$first `to` $last (`->` type($outputs)^)? $region attr-dict";
  let hasVerifier = 1;
}

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator,
    ParentOneOf<["RoleOp", "ParallelOp", "ReduceOp", "FetchOp"]>]> {
  let summary = "Ends a region of this dialect";
  let arguments = (ins Variadic<AnyType>:$values);
  let builders = [OpBuilder<(ins), [{ /* No operands. */ }]>];
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

class Tile_GridOp<string mnemonic, string text> : Tile_Op<mnemonic, [Pure]> {
  let summary = text;
  let arguments = (ins ConfinedAttr<I64Attr, [IntMinValue<0>, IntMaxValue<2>]>:$axis);
  let results = (outs I32:$result);
  let assemblyFormat = "$axis attr-dict";
}

def Tile_BlockIdOp : Tile_GridOp<"block_id", "The block's index in the logical grid">;
def Tile_GridSizeOp : Tile_GridOp<"grid_size", "The size of the logical grid">;

class Tile_IdOp<string mnemonic, string text> : Tile_Op<mnemonic, [Pure]> {
  let summary = text;
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_ThreadIdOp : Tile_IdOp<"thread_id", "The thread's index in the block">;
def Tile_ClusterRankOp : Tile_IdOp<"cluster_rank", "The block's index in its cluster">;

def Tile_FloorModOp : Tile_Op<"floormod", [Pure, SameOperandsAndResultType]> {
  let summary = "The remainder of `arith.floordivsi`, as Python's `%`";
  let arguments = (ins AnySignlessInteger:$lhs, AnySignlessInteger:$rhs);
  let results = (outs AnySignlessInteger:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($result)";
  let hasFolder = 1;
}

def Tile_WarpReduceOp : Tile_Op<"warp_reduce", [MemoryEffects<[MemWrite]>,
                                                AllTypesMatch<["value", "result"]>]> {
  let summary = "Combines a scalar over some lanes of a warp, and gives each the result";
  let description = [{
    `mask` has a bit for each lane that runs the op. The effect keeps it where those
    lanes meet.

    ```mlir
    %sum = tile.warp_reduce "add" %x in %mask : f32
    ```
  }];
  let arguments = (ins Tile_OneOf<["add", "max", "min", "umax", "umin", "and", "or"]>:$kind,
                       AnyTypeOf<[I32, I64, F32, F64]>:$value, I32:$mask);
  let results = (outs AnyTypeOf<[I32, I64, F32, F64]>:$result);
  let assemblyFormat = "$kind $value `in` $mask attr-dict `:` type($value)";
}

def Tile_PrintOp : Tile_Op<"print", [MemoryEffects<[MemWrite]>]> {
  let summary = "`printf` from each thread that runs it";
  let arguments = (ins StrAttr:$format, Variadic<AnyTypeOf<[I32, I64, F64]>>:$values);
  let assemblyFormat = "$format (`,` $values^ `:` type($values))? attr-dict";
}

def Tile_AssertOp : Tile_Op<"assert", [MemoryEffects<[MemWrite]>]> {
  let summary = "Stops the kernel with a message unless a condition holds";
  let arguments = (ins I1:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict";
}
