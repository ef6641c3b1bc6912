#include "CApi.h"

#include "Tile.h"
#include "mlir/CAPI/IR.h"
#include "mlir/CAPI/Registration.h"

using namespace mlir;

MLIR_DEFINE_CAPI_DIALECT_REGISTRATION(Tile, tile, tile::TileDialect)

bool tileVisitEffects(MlirOperation op, void (*visit)(void *, bool, MlirValue), void *data) {
  auto interface = dyn_cast<MemoryEffectOpInterface>(unwrap(op));
  if (!interface)
    return unwrap(op)->hasTrait<OpTrait::HasRecursiveMemoryEffects>();
  SmallVector<MemoryEffects::EffectInstance> effects;
  interface.getEffects(effects);
  for (auto &effect : effects)
    if (isa<MemoryEffects::Read, MemoryEffects::Write>(effect.getEffect()))
      visit(data, isa<MemoryEffects::Write>(effect.getEffect()), wrap(effect.getValue()));
  return true;
}

bool tileIsEffectFree(MlirOperation op) { return isMemoryEffectFree(unwrap(op)); }

bool tileIsRemovable(MlirOperation op) { return wouldOpBeTriviallyDead(unwrap(op)); }
