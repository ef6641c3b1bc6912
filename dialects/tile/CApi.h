// What the Python module needs from the dialect. MLIR is built without RTTI and nanobind
// needs it, so the two meet in C.

#ifndef TILE_CAPI_H
#define TILE_CAPI_H

#include "mlir-c/IR.h"

extern "C" {
MLIR_DECLARE_CAPI_DIALECT_REGISTRATION(Tile, tile);

/// Reports each read and write that `op` itself declares; the value is null for an effect on
/// no particular buffer. Returns false if its effects are unknown.
bool tileVisitEffects(MlirOperation op, void (*visit)(void *, bool writes, MlirValue), void *data);

/// Whether `op`, regions included, touches no memory.
bool tileIsEffectFree(MlirOperation op);

/// Whether `op` could be erased if nothing used its results.
bool tileIsRemovable(MlirOperation op);
}

#endif
