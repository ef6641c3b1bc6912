#ifndef TILE_OPS
#define TILE_OPS

include "TileDialect.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

include "StructureOps.td"
include "MemoryOps.td"
include "ValueOps.td"
include "AsyncOps.td"
include "ChannelOps.td"
include "FetchOps.td"
include "GridOps.td"
include "TensorMemoryOps.td"
include "InstructionOps.td"

#endif
