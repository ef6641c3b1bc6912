// Verifiers of the ops that walk the grid.

#include "Tile.h"

using namespace mlir;
using namespace mlir::tile;

LogicalResult WalkOp::verify() {
  auto kernel = cast<KernelOp>((*this)->getParentOp());
  StringRef policy = getPolicy();
  if (!llvm::hasSingleElement(kernel.getOps<WalkOp>()))
    return emitOpError("must be the only walk of its kernel");
  if (!kernel.getOps<BlockIdOp>().empty())
    return emitOpError("must hold every `tile.block_id` of its kernel");
  if (getPanelAxis() && (!getPanel() || *getPanelAxis() > 1))
    return emitOpError("needs a `panel` for its `panel_axis`, which is 0 or 1");
  if (!getUnevenAxis() && (getBackwards() || policy == "longest_first"))
    return emitOpError("needs an `uneven_axis` to put the longest work first");
  if (getUnevenAxis() && (policy == "static" || policy == "stream_k"))
    return emitOpError("takes all blocks for equal under the policy ") << policy;
  if (!getPairAxis())
    return success();
  if (policy == "hardware" || policy == "dynamic")
    return emitOpError("cannot keep pairs together under the policy ") << policy;
  if (getPairAxis() == getUnevenAxis())
    return emitOpError("cannot pair blocks along the axis where their work differs");
  auto cluster = kernel->getAttrOfType<IntegerAttr>("tile.cluster");
  if (!cluster || cluster.getInt() != 2)
    return emitOpError("needs clusters of two blocks for its `pair_axis`");
  return success();
}

template <typename Op> static LogicalResult verifyStreamK(Op op) {
  auto walk = cast<WalkOp>(op->getParentOp());
  if (walk.getPolicy() != "stream_k" || !llvm::hasSingleElement(walk.template getOps<Op>()))
    return op.emitOpError("must be the only one of its kind in a walk with the policy stream_k");
  return success();
}

LogicalResult ShareOp::verify() {
  if (getTrips().getParentRegion() == (*this)->getParentRegion())
    return emitOpError("needs a number of trips that is defined outside the walk");
  return verifyStreamK(*this);
}

LogicalResult CombineOp::verify() {
  if (getParts().getTypes() != getSums().getTypes())
    return emitOpError("needs a sum of the type of each part");
  return verifyStreamK(*this);
}
