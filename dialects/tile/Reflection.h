// The dialect's types and attributes for the Python module, which sees only MLIR's C handles.

#ifndef TILE_REFLECTION_H
#define TILE_REFLECTION_H

#include "mlir-c/IR.h"

#include <string>
#include <vector>

/// In the order of `SPACES` in types.py.
enum TileSpace { TileNoSpace = -1, TileGlobal, TileShared, TileFragment, TileLocal, TileTmem };

MlirType tileBufferTypeGet(TileSpace space, const std::vector<int64_t> &shape, MlirType element);
TileSpace tileSpaceOf(MlirType type);
MlirType tileBarriersTypeGet(MlirContext context, int64_t count);

/// Zero for any type but `!tile.barriers`.
int64_t tileBarrierCount(MlirType type);

bool tileOwnsType(MlirType type);

/// The digits of the register and of the thread number, each as a size, a dimension and a stride.
using TileDigits = std::pair<std::vector<int64_t>, std::vector<int64_t>>;

MlirAttribute tileLayoutAttrGet(MlirContext context, const TileDigits &digits);

/// Returns false if `attribute` is no `#tile.layout`.
bool tileLayoutDigits(MlirAttribute attribute, TileDigits &digits);

/// One row of the table in attributes.py, which describes the fields.
struct TileAttributeRule {
  std::vector<std::string> places;
  std::string form;
  std::string description;
  int64_t least, most;
  std::vector<std::string> words;
};

void tileDeclareAttribute(const std::string &name, TileAttributeRule rule);

#endif
