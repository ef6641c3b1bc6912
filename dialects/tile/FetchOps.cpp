// Verifiers of the ops that load ahead.

#include "Tile.h"

using namespace mlir;
using namespace mlir::tile;

LogicalResult FetchOp::verify() {
  ShapedType ring = getRing().getType();
  if (ring.getRank() == 0 || ring.clone(ring.getShape().drop_front()) != getType())
    return emitOpError("must return one slot of its ring");
  if (getRegion().getArgumentTypes() != getOperation()->getResultTypes())
    return emitOpError("needs the slot as its one block argument");
  return success();
}

LogicalResult FetchOp::verifyRegions() {
  if (getBody()->getTerminator()->getNumOperands())
    return emitOpError("must yield nothing");
  WalkResult found = getRegion().walk([&](Operation *op) {
    for (Value value : op->getOperands()) {
      Type type = value.getType();
      if (isa<ShapedType>(type) && !isa<GlobalType>(type) &&
          !getRegion().isAncestor(value.getParentRegion())) {
        emitOpError("may take only scalars and global buffers from outside, not ") << type;
        return WalkResult::interrupt();
      }
    }
    return WalkResult::advance();
  });
  return failure(found.wasInterrupted());
}

LogicalResult AsyncMoveOp::verify() {
  if (int64_t(getSourceIndices().size()) != getSource().getType().getRank() ||
      int64_t(getTargetIndices().size()) != getTarget().getType().getRank())
    return emitOpError("needs one index for each dimension of its buffers");
  return success();
}
