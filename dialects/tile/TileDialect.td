#ifndef TILE_DIALECT
#define TILE_DIALECT

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/BuiltinTypeInterfaces.td"
include "mlir/IR/OpBase.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::mlir::tile";
  let summary = "Block-level GPU programs over statically shaped tiles";
  let description = [{
    A `tile.kernel` is the program of one thread block. Scalars are per-thread
    values of `arith`, `math` and `scf`. Buffers are memory. Tiles are builtin
    `tensor` values that the threads of a range hold together in registers; their
    encoding, once inferred, is a `#tile.layout`.

    Every op runs on a static range of threads: that of the nearest `tile.role`,
    or else the whole kernel. Ops on whole tiles or buffers are collective, and
    need control flow that is uniform within that range.

    The [table of attributes](attributes.md) declares each `tile.*` attribute that
    a module, a kernel, an argument or a statement may carry. The verifier refuses
    any other, and any attribute without a prefix that its op does not declare.
  }];
  let hasOperationAttrVerify = 1;
  let hasConstantMaterializer = 1;
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

class Tile_BufferType<string name, string space, string text>
    : TypeDef<Tile_Dialect, name, [ShapedTypeInterface]> {
  let mnemonic = space;
  let summary = space # " buffer";
  let description = text;
  let parameters = (ins ArrayRefParameter<"int64_t">:$shape, "::mlir::Type":$elementType);
  let assemblyFormat = "`<` custom<Shape>($shape, $elementType) `>`";
  let extraClassDeclaration = [{
    bool hasRank() const { return true; }
    ::mlir::ShapedType cloneWith(std::optional<::llvm::ArrayRef<int64_t>> shape,
                                 ::mlir::Type elementType) const {
      return get(getContext(), shape.value_or(getShape()), elementType);
    }
  }];
}

def Tile_Global : Tile_BufferType<"Global", "global", [{
  A tensor in device memory, such as `!tile.global<?x64xf16>`. Reads outside it
  give its fill value and writes outside it are dropped.
}]>;
def Tile_Shared : Tile_BufferType<"Shared", "shared", [{
  A buffer in the block's shared memory.
}]>;
def Tile_Fragment : Tile_BufferType<"Fragment", "fragment", [{
  A mutable tile that a thread range holds in registers. `tile-promote` replaces
  fragments by tile values.
}]>;
def Tile_Local : Tile_BufferType<"Local", "local", [{
  A buffer of which each thread has its own.
}]>;
def Tile_Tmem : Tile_BufferType<"Tmem", "tmem", [{
  A buffer in Blackwell's tensor memory. Its last dimension runs along the columns, and
  the one before it across the lanes, in blocks of 128 rows or else of 64.
}]>;

def Tile_Barriers : TypeDef<Tile_Dialect, "Barriers"> {
  let mnemonic = "barriers";
  let summary = "array of mbarriers";
  let parameters = (ins "int64_t":$count);
  let assemblyFormat = "`<` $count `>`";
}

def Tile_Layout : AttrDef<Tile_Dialect, "Layout"> {
  let mnemonic = "layout";
  let summary = "Which register of which thread holds which element of a tile";
  let description = [{
    The register number and the thread number are each read as a mixed-radix
    number, least significant digit first. A digit `4: d1*2` has four values, and
    each step moves two elements along dimension 1. A digit `2: all` moves nowhere,
    so it replicates. Positions beyond the tile's shape are padding.

    ```mlir
    // The accumulator of one 64x16 wgmma.
    #tile.layout<registers = [2: d1*1, 2: d0*8, 2: d1*8],
                 threads = [4: d1*2, 8: d0*1, 4: d0*16]>
    ```
  }];
  // Each list holds (size, dimension, stride) for one digit after another.
  let parameters = (ins ArrayRefParameter<"int64_t">:$registers,
                        ArrayRefParameter<"int64_t">:$threads);
  let assemblyFormat = [{
    `<` `registers` `=` custom<Digits>($registers) `,` `threads` `=` custom<Digits>($threads) `>`
  }];
}

def Tile_Buffer : AnyTypeOf<[Tile_Global, Tile_Shared, Tile_Fragment, Tile_Local, Tile_Tmem],
                            "buffer", "::mlir::ShapedType">;
def Tile_Value : StaticShapeTensorOf<[AnySignlessInteger, AnyFloat]>;
def Tile_Scalar : AnyTypeOf<[AnySignlessInteger, AnyFloat], "scalar">;
def Tile_Index : AnyTypeOf<[I32, I64], "index">;

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;

class Tile_OneOf<list<string> words> : StringBasedAttr<
    Or<!foreach(word, words, CPred<
        "::llvm::isa<::mlir::StringAttr>($_self) && "
        "::llvm::cast<::mlir::StringAttr>($_self).getValue() == \"" # word # "\"">)>,
    "one of " # !interleave(words, ", ")> {
  // The Python builders then take a string.
  let baseAttr = StrAttr;
}

defvar Tile_Eviction = OptionalAttr<Tile_OneOf<["first", "normal", "last"]>>;

class Tile_ElementOf<string shaped, string scalar> : TypesMatchWith<
    scalar # " has the element type of " # shaped, shaped, scalar,
    "::llvm::cast<::mlir::ShapedType>($_self).getElementType()">;

#endif
